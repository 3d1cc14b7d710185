"""Reads the folders that `nnrepro capture` writes."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from nnrepro.core.errors import InputError
from nnrepro.core.text import one_line
from nnrepro.runners.worker.capture.recording import FILE, FORMAT

LARGEST_FILE = 1 << 20
FileName = Annotated[str, Field(pattern=r"^\w[\w.]*$")]


class Capture(BaseModel):
    """Holds what nnrepro's own process needs of `capture.json`. The rest is for `replay`."""

    format: int
    model: FileName
    calls: list[FileName]
    seen: int
    """The script made this many calls."""
    tool: str
    """This is the function that the script called, at `place`."""
    place: str
    time: float
    python: str
    compiler: str
    options: dict[str, Any]
    grad: bool = False
    backward: bool = False
    ended: str = ""
    """It is not empty if the process ended inside the compiler."""
    raised: str = ""
    notes: list[str] = []

    @property
    def caveats(self) -> list[str]:
        """Say how a check of this folder differs from what the script did."""
        real = [name for name in self.calls if not name.startswith("made_up")]
        found = list(self.notes)
        if len(real) < self.seen:
            found.append(f"{len(real)} of its {self.seen} calls are saved; capture --calls N saves more")
        if real != self.calls:
            found.append("the last call is made up, at other sizes, because the export declares dynamic dimensions")
        if not self.calls:
            found.append("the script never ran it, so its inputs are generated")
        return found


def read_capture(folder: Path) -> Capture:
    path = folder / FILE
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} is larger than 1 MiB, so no capture wrote it; capture again")
    try:
        capture = Capture.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        reason = one_line(" ".join([*map(str, first["loc"]), first["msg"]]), 200)
        raise InputError(f"{path} is damaged ({reason}); capture again") from None
    if capture.format != FORMAT:
        raise InputError(f"{path} has format {capture.format}, but this nnrepro reads {FORMAT}; upgrade it")
    for name in (capture.model, *capture.calls):
        if not (folder / name).is_file():
            raise InputError(f"{folder} lacks {name}; copy the whole folder, or capture again")
    return capture
