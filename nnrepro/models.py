"""The MODEL argument: a file, `file.py:function`, an entry's name, or an entry's folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nnrepro.errors import InputError
from nnrepro.settings import Settings

if TYPE_CHECKING:
    from nnrepro.corpus.entry import Entry


@dataclass(frozen=True)
class Located:
    path: Path
    function: str | None = None
    entry: "Entry | None" = None

    @property
    def kind(self) -> str:
        return "onnx" if self.path.suffix.lower().startswith(".onnx") else "torch"

    @property
    def settings(self) -> Settings:
        return self.entry.settings if self.entry else Settings()


def locate(model: str, corpora: Sequence[Path] = (), twin: bool = False) -> Located:
    path = Path(model).expanduser()
    file, _, function = str(path).rpartition(":")
    if not path.exists() and file.lower().endswith(".py"):
        return Located(Path(file), function)
    if path.is_file() and path.name != "entry.toml":
        return Located(path)
    if not path.exists() and (len(path.parts) > 1 or path.suffix[1:2].isalpha()):
        raise InputError(f"{model}: no such file; check the path")
    from nnrepro.corpus.entry import find_entry, load_entry

    entry = load_entry(path.parent if path.is_file() else path) if path.exists() else find_entry(model, corpora)
    if twin and not entry.record.twin:
        raise InputError(f"{entry.name} has no twin; drop --twin")
    return Located(entry.file(twin), entry=entry)
