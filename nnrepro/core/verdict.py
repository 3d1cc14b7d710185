"""What one check of one model on one compiler found."""

import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

LOGGED = "logged error"
"""The `Signature.kind` of an error that the compiler only wrote to its log."""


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
    INCONCLUSIVE = "inconclusive"
    LOSSY = "lossy"

    @property
    def is_failure(self) -> bool:
        """Tell whether the compiler is at fault; `invalid` is the model's fault, and `lossy` the precision's."""
        return self not in (Outcome.PASS, Outcome.COMPILED, Outcome.INVALID, Outcome.INCONCLUSIVE, Outcome.LOSSY)

    @property
    def is_a_problem(self) -> bool:
        """Tell whether a valid model does not work on the compiler, whoever is at fault."""
        return self.is_failure or self is Outcome.LOSSY

    @property
    def may_hide_a_defect(self) -> bool:
        """Tell whether a result that is far from the truth was found to be within what rounding explains."""
        return self in (Outcome.INCONCLUSIVE, Outcome.LOSSY)


class Stage(StrEnum):
    IMPORT = "import"
    COMPILE = "compile"
    RUN = "run"
    COMPARE = "compare"


@dataclass(frozen=True)
class Signature:
    """A signature is what stays the same about a failure while the model around it changes."""

    outcome: Outcome
    stage: Stage
    kind: str = ""
    """This is the exception's type, the signal or the exit status."""
    message: str = ""
    """Names, numbers, addresses and paths are masked in it."""
    frame: str = ""
    """This is the compiler's innermost frame. It moves between releases, so `str()` leaves it out."""
    operators: tuple[str, ...] = ()
    """The compiler refused these, if the outcome is `unsupported`."""

    def __str__(self) -> str:
        parts = (f"{self.outcome} at {self.stage}", self.kind, ", ".join(self.operators) or self.message)
        return ": ".join(part for part in parts if part)


@dataclass(frozen=True)
class Difference:
    """Describes how a mismatching output differs from the reference."""

    kind: str
    """It is one of structure, shape, dtype, values or non-finite."""
    excess: float = float("inf")
    """This is the worst error, as a multiple of the tolerance."""
    output: int = 0
    reference_is_finite: bool = True
    """Whether every tensor that the model computes is finite, the inner ones included."""
    is_the_references_too: bool = False
    """Whether one of the references has the same fault, so that a quick look at that one would miss it."""
    is_suspicion: bool = False
    """The values are far off, but whether rounding explains that was not measured. Only a search asks for this."""
    gradient: str = ""
    """If it is a gradient that differs, this says whose: "input 0", or the name of a parameter."""
    is_bias: bool = False
    """Only the mean errors show it: every element is within its bound."""
    relative: float | None = None
    """For wrong floats: the worst error, as a fraction of the largest value that was expected or given."""


@dataclass(frozen=True)
class Agreement:
    """How near one float output is to the truth."""

    output: str
    position: int
    """Which of the model's outputs it is."""
    cosine: float
    snr_db: float
    max_error: float
    top1: float | None = None
    """For an output that looks like scores: the share of its rows in which the right class is the highest."""

    def __str__(self) -> str:
        top1 = "" if self.top1 is None else f", top-1 {self.top1:.0%}"
        figures = f"cosine {self.cosine:.6f}, SNR {self.snr_db:.1f} dB, worst error {self.max_error:.3g}"
        return f"{self.output}: {figures}{top1}"


@dataclass(frozen=True)
class Place:
    """The op at which a model loses the most accuracy."""

    op: str
    node: str
    """The user's name for the op, if it has one."""
    tensor: str
    """The user's name for the tensor that is stored too coarsely: the op's result, or a weight or input of it."""
    cause: str
    """docs/verdicts.md lists them: "shared scale", "clipped range", "float16 overflow" and so on."""
    reason: str
    """The cause as a sentence, with its numbers."""
    alone: float
    """What `Loss.fraction` would be if nothing else were rounded."""

    def __str__(self) -> str:
        return f"{self.op} ({self.node or self.tensor})" if self.node or self.tensor else self.op


@dataclass(frozen=True)
class Loss:
    """Describes an output that is far from the truth, although no defect was found."""

    output: str
    part: int | None
    """If one operand of a last concatenation is the furthest off, this is its position."""
    fraction: float
    """The root mean square error, over the root mean square of the truth."""
    place: Place | None = None


def json_of(record: Any) -> dict[str, Any]:
    """Return a dataclass as a dict. JSON has no inf or NaN, so such a figure becomes null."""

    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in pairs}

    return asdict(record, dict_factory=finite)


@dataclass(frozen=True)
class Verdict:
    signature: Signature
    message: str = ""
    """It gives the compiler's own words, or says how the outputs differ."""
    log: str = field(default="", repr=False)
    timings: dict[str, float] = field(default_factory=dict, repr=False)
    """Each stage, and the reference, took this many seconds."""
    difference: Difference | None = field(default=None, repr=False)
    amplified_rounding: bool = field(default=False, repr=False)
    """The outputs differ visibly, but by no more than rounding alone moves them."""
    disputed: bool = field(default=False, repr=False)
    """One of the ONNX references computes what the compiler does, so this mismatch may be no bug."""
    resolution: float | None = None
    """For a pass: the smallest error that it would have seen, as a fraction of an output's typical size."""
    is_coarse: bool = field(default=False, repr=False)
    """The resolution is far coarser than the precision allows, so the model is worth checking in pieces."""
    is_of_a_piece: bool = field(default=False, repr=False)
    """The wrong values were seen in a piece of the model."""
    simulator: str = ""
    """The simulator or software device on which the compiled model ran, if it was no real one."""
    trace: str = field(default="", repr=False)
    """For `blame`: what the runner reported of the compiler's passes."""
    call: int = 1
    """This is the call that failed, counted from 1."""
    needs_options: dict[str, Any] = field(default_factory=dict, repr=False)
    """The failure lies behind a fallback, and showed in a second run with these options of the compiler."""
    needs_grad: bool = field(default=False, repr=False)
    """The failure showed only in a second run, with autograd on."""
    left_to_host: str = field(default="", repr=False)
    """The runner's message on operators that were left to the CPU, whatever the outcome."""
    nodes_on_host: str = field(default="", repr=False)
    """Which nodes those are, and the compiler's reasons."""
    notes: tuple[str, ...] = ()
    """What was changed or assumed: dimensions fixed, inputs generated, an approximation allowed."""
    agreement: tuple[Agreement, ...] = field(default=(), repr=False)
    """If the model ran, this has a row for each float output. Of several calls, it has the worst."""
    loss: Loss | None = field(default=None, repr=False)
    """It is set for `lossy`, and for a `fallback` that is lossy as well."""
    arithmetic: dict[str, Any] = field(default_factory=dict, repr=False)
    """For a mismatch: what the runner reported of its precision and its quantisation."""
    outputs: tuple[Any, ...] = field(default=(), repr=False, compare=False)
    """What the compiler gave in the first call. Only a check with `Look.VALUES` keeps it."""

    @property
    def outcome(self) -> Outcome:
        return self.signature.outcome

    @property
    def stage(self) -> Stage:
        return self.signature.stage

    @property
    def is_suspicion(self) -> bool:
        return self.difference is not None and self.difference.is_suspicion

    def to_json(self) -> dict[str, Any]:
        return {
            "outcome": str(self.outcome),
            "stage": str(self.stage),
            "signature": str(self.signature),
            "frame": self.signature.frame,
            "operators": list(self.signature.operators),
            "message": self.message,
            "notes": list(self.notes),
            "agreement": [json_of(row) for row in self.agreement],
            "loss": self.loss and json_of(self.loss),
            "resolution": self.resolution,
            "disputed": self.disputed,
            "simulator": self.simulator,
            "call": self.call,
            "timings": {stage: round(seconds, 4) for stage, seconds in self.timings.items()},
            "log": self.log,
        }


def invalid(reason: object) -> Verdict:
    return Verdict(Signature(Outcome.INVALID, Stage.IMPORT), str(reason))
