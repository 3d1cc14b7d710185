"""The entry format: a folder with `entry.toml` and a model."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from nnrepro import limits
from nnrepro.corpus.formats import require_version, validation_message
from nnrepro.errors import InputError, unknown
from nnrepro.runners.registry import canonical
from nnrepro.settings import Settings, parse_size
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Verdict

if TYPE_CHECKING:
    from nnrepro.fragment import Fragment

FORMAT = 1
FILE = "entry.toml"
MODEL_FILES = ("model.py", "model.onnxtxt", "model.onnx")
BUILT_IN = Path(__file__).parent


def public_release(release: str) -> str:
    """Without a local part, such as torch's `+cpu`. A release that is no version counts as 0."""
    try:
        return Version(release).public
    except InvalidVersion:
        return "0"


def is_stand_in(release: str) -> bool:
    """A test double of an SDK ends its release this way. What it gives is no evidence on the real one."""
    return release.endswith("+standin")


def _compiler(text: str) -> str:
    try:
        return canonical(text)
    except InputError as error:
        raise ValueError(error) from error


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Failure(_Table):
    compiler: str
    releases: str = "*"
    outcome: Outcome
    signature: list[str] = []
    evidence: Literal["measured", "reported", "stand-in"]
    measured_on: list[str] = []
    flaky: bool = False
    hardware: str | None = None
    twin: bool = False
    """It is the twin that fails."""
    note: str | None = None

    _known_options = field_validator("compiler")(_compiler)

    @field_validator("signature", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("releases")
    @classmethod
    def _a_range(cls, value: str) -> str:
        try:
            SpecifierSet("" if value == "*" else value)
        except InvalidSpecifier:
            raise ValueError(f"{value!r} is not a range; write it like '>=1.2,<1.5', or '*'") from None
        return value

    @model_validator(mode="after")
    def _a_failure(self) -> Self:
        if not self.outcome.is_failure:
            raise ValueError(f"the outcome '{self.outcome}' is not a failure; remove this record")
        if self.evidence == "measured" and not self.signature:
            raise ValueError("a measured failure needs the key 'signature'; `nnrepro check` prints it")
        return self

    @classmethod
    def measured(cls, compiler: str, release: str, verdict: Verdict, **more: Any) -> Self:
        signature, is_real = [str(verdict.signature)], not is_stand_in(release)
        return cls(
            compiler=compiler,
            outcome=verdict.outcome,
            signature=signature,
            evidence="measured" if is_real else "stand-in",
            measured_on=[public_release(release)] if is_real else [],
            **more,
        )

    def covers(self, release: str) -> bool:
        if self.evidence == "stand-in":
            return is_stand_in(release)
        return self.releases == "*" or SpecifierSet(self.releases).contains(public_release(release), prereleases=True)


class Record(_Table):
    """The contents of `entry.toml`."""

    format: int = FORMAT
    title: str
    tags: list[str] = []
    source: str | None = None
    """The report's link. An entry without one was found by this project."""
    notes: str | None = None
    conditions: list[str] = []
    twin: str | None = None
    original_weights: bool = False
    settings: dict[Literal["timeout", "memory", "rtol", "atol"], Any] = {}
    passes: dict[str, list[str]] = {}
    """For each compiler, the releases on which the model was measured to pass."""
    failures: list[Failure] = Field([])

    @field_validator("passes")
    @classmethod
    def _known_options(cls, value: dict[str, list[str]]) -> dict[str, list[str]]:
        return {_compiler(compiler): releases for compiler, releases in value.items()}

    @field_validator("settings")
    @classmethod
    def _limits(cls, value: dict[str, Any]) -> dict[str, Any]:
        try:
            given = {**value, "memory": parse_size(value.get("memory"))}
            return Settings(**given).chosen()
        except (InputError, TypeError) as error:
            raise ValueError(
                str(error).removeprefix("--") if isinstance(error, InputError) else "its values must be numbers"
            ) from error


@dataclass(frozen=True)
class Entry:
    folder: Path
    record: Record
    model: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def settings(self) -> Settings:
        return Settings(**{str(key): value for key, value in self.record.settings.items()})

    def file(self, twin: bool = False) -> Path:
        return self.folder / self.record.twin if twin and self.record.twin else self.model

    def kind(self, twin: bool = False) -> str:
        return "torch" if self.file(twin).suffix == ".py" else "onnx"

    def fragment(self, twin: bool = False) -> "Fragment":
        from nnrepro.loading import load_file

        return load_file(self.file(twin))


def load_entry(folder: Path) -> Entry:
    path = folder / FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {FILE}; give an entry's folder, or one that `nnrepro reduce` wrote")
    limits.require_size(path, path.stat().st_size, limits.ENTRY_BYTES, "keep logs and data in other files")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if any(line.count(".") > limits.TOML_DOTS for line in text.split("\n")):
            raise RecursionError  # dotted keys nest too, and cost the parser the square of their length
        data = tomllib.loads(text)
        require_version(path, data, FORMAT)
        record = Record.model_validate(data)
    except ValidationError as error:
        raise InputError(validation_message(path, error, Record)) from error
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be an entry; fix it") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {one_line(error)}; fix it") from error
    model = next((folder / name for name in MODEL_FILES if (folder / name).is_file()), None)
    if model is None:
        raise InputError(f"{folder} has no model; add a model.py or a model.onnxtxt")
    if record.twin and not (Path(record.twin).name == record.twin and (folder / record.twin).is_file()):
        raise InputError(f"{path}: twin: there is no file {record.twin!r} in this folder; add it or remove the key")
    return Entry(folder, record, model)


def entry_folders(corpus: Path) -> Iterator[Path]:
    """A folder with a model but no `entry.toml` counts, so that it is reported and not passed over."""
    for folder in sorted(corpus.iterdir()):
        if not folder.name.startswith((".", "_")) and any((folder / name).is_file() for name in (FILE, *MODEL_FILES)):
            yield folder


def require_corpus(corpus: Path) -> Path:
    if not corpus.is_dir():
        raise InputError(f"--corpus {corpus}: no such folder; give the folder that holds the entries")
    return corpus


def find_entry(name: str, corpora: Sequence[Path]) -> Entry:
    folders = {
        folder.name: folder for corpus in (BUILT_IN, *corpora) for folder in entry_folders(require_corpus(corpus))
    }
    if name not in folders:
        raise unknown("file or entry", name, folders)
    return load_entry(folders[name])


def failure_table(failure: Failure) -> dict[str, Any]:
    table = failure.model_dump(mode="json", exclude_defaults=True)
    table = {"compiler": failure.compiler, "releases": failure.releases, **table}
    return {**table, "signature": failure.signature[0]} if len(failure.signature) == 1 else table


def entry_text(record: Record) -> str:
    data = {"format": record.format, **record.model_dump(mode="json", exclude_defaults=True)}
    if record.notes and "\n" in record.notes:
        data["notes"] = tomlkit.string(record.notes, multiline=True)
    if record.conditions:
        data["conditions"] = tomlkit.array().multiline(True)
        data["conditions"].extend(record.conditions)
    if record.failures:
        data["failures"] = [failure_table(failure) for failure in record.failures]
    return tomlkit.dumps(data)
