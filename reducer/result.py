"""What a reduction found, and its `result.json`."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from nnrepro.corpus.formats import require_version, validation_message
from nnrepro.errors import InputError
from nnrepro.verdict import Outcome, Stage

FORMAT = 1
FILE = "result.json"
StopReason = Literal["minimal", "budget", "interrupted", "running", "narrowed", "side find"]


class Reduction(BaseModel):
    """One reduced bug. `result.json` holds the same, but for `folder` and `code`."""

    format: int = FORMAT
    folder: Path = Field(exclude=True)
    code: str = Field("", exclude=True, repr=False)
    """The fragment's text."""
    ops_before: int
    ops_after: int
    bytes: int
    checks: int
    explain_checks: int = 0
    seconds: float
    outcome: Outcome
    stage: Stage
    signature: str
    message: str
    stop_reason: StopReason
    original_weights: bool
    """Whether any of the user's values remain."""
    verified: bool = False
    """Whether the written files failed the same way when checked again."""
    failure_rate: tuple[int, int] | None = None
    """For a flaky failure: failures, and runs."""
    compiler: str | None = None
    release: str | None = None
    check: str | None = None
    conditions: list[str] = []
    incidental: list[str] = Field([], repr=False)
    origins: list[str] = []
    notes: list[str] = []
    history: list[tuple[float, int, int]] = Field([], repr=False)
    """Seconds, ops and tensor elements after each step."""
    log: str = Field("", repr=False)


def read_result(folder: Path) -> Reduction:
    path = folder / FILE
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        require_version(path, data, FORMAT)
        return Reduction.model_validate({**data, "folder": folder})
    except ValidationError as error:
        raise InputError(validation_message(path, error, Reduction)) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}); reduce the model again") from error
