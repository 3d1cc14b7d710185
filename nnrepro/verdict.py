"""What one check of one model on one compiler found."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Outcome(StrEnum):
    PASS = "pass"
    COMPILED = "compiled"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    MISMATCH = "mismatch"
    FALLBACK = "fallback"
    UNSUPPORTED = "unsupported"
    INVALID = "invalid"

    @property
    def is_failure(self) -> bool:
        """Whether the compiler is at fault; `invalid` is the model's fault."""
        return self not in (Outcome.PASS, Outcome.COMPILED, Outcome.INVALID)


class Stage(StrEnum):
    IMPORT = "import"
    COMPILE = "compile"
    RUN = "run"
    COMPARE = "compare"


@dataclass(frozen=True)
class Signature:
    """What stays the same about a failure while the model around it changes."""

    outcome: Outcome
    stage: Stage
    kind: str = ""
    """The exception type, signal or exit status."""
    message: str = ""
    """With names, numbers, addresses and paths masked."""
    frame: str = ""
    """The innermost compiler frame. It moves between releases, so `str()` leaves it out."""
    operators: tuple[str, ...] = ()
    """For `unsupported`: what the compiler refused."""

    def __str__(self) -> str:
        parts = (f"{self.outcome} at {self.stage}", self.kind, ", ".join(self.operators) or self.message)
        return ": ".join(part for part in parts if part)


@dataclass(frozen=True)
class Difference:
    """How a mismatching output differs from the reference."""

    kind: str
    """structure, shape, dtype, values or non-finite."""
    excess: float = float("inf")
    """The worst error as a multiple of the tolerance."""
    output: int = 0
    reference_is_finite: bool = True


@dataclass(frozen=True)
class Verdict:
    signature: Signature
    message: str = ""
    """The compiler's own words, or how the outputs differ."""
    log: str = field(default="", repr=False)
    timings: dict[str, float] = field(default_factory=dict, repr=False)
    """Seconds by stage, and for the reference."""
    difference: Difference | None = field(default=None, repr=False)
    amplified_rounding: bool = field(default=False, repr=False)
    """The outputs differ visibly, but by no more than rounding alone moves them."""
    disputed: bool = field(default=False, repr=False)
    """A mismatch that only one of the two ONNX references sees."""

    @property
    def outcome(self) -> Outcome:
        return self.signature.outcome

    @property
    def stage(self) -> Stage:
        return self.signature.stage

    def to_json(self) -> dict[str, Any]:
        return {
            "outcome": str(self.outcome),
            "stage": str(self.stage),
            "signature": str(self.signature),
            "frame": self.signature.frame,
            "operators": list(self.signature.operators),
            "message": self.message,
            "timings": {stage: round(seconds, 4) for stage, seconds in self.timings.items()},
            "log": self.log,
        }


def invalid(reason: object) -> Verdict:
    return Verdict(Signature(Outcome.INVALID, Stage.IMPORT), str(reason))
