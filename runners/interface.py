"""What a runner provides, and how it reports what an exception cannot say.

This module and the runners are loaded in the compiler's own environment: Python 3.8 or later, with
NumPy and without nnrepro. A runner imports its compiler inside its functions.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Sequence, TypeVar

QUANTISED = "quantised"
"""The `precision` of a compiler that turns a floating-point model into an 8-bit one."""


class Unsupported(Exception):
    """The compiler says cleanly that it lacks these operators."""

    def __init__(self, *operators: str) -> None:
        super().__init__(", ".join(operators))
        self.operators = operators


class Fallback(Exception):
    """The compiler left the graph, or part of it, to the host."""


class NotApplicable(Exception):
    """The model never reached the compiler, so there is no verdict."""


class Unavailable(Exception):
    """The compiler cannot work here with these options, whatever the model."""


@dataclass(frozen=True)
class Runner:
    """One compiler.

    `compile_onnx(path, inputs, **options)` returns a function from the dict of inputs to the list of
    outputs. `compile_torch(module, inputs, **options)` returns a function that is called like the
    module, with positional tensors. Either returns `None` if it compiled but has no device to run on.
    """

    name: str
    distribution: str
    """The package whose version is the compiler's release."""
    install: str
    """How a user gets it."""
    compile_onnx: Callable[..., Any] | None = None
    compile_torch: Callable[..., Any] | None = None
    prepare: Callable[[str], None] = lambda kind: None
    """Imports what "onnx" or "torch" models need. It runs before the worker forks: start no threads."""
    requirements: Callable[[str], Sequence[str]] = lambda release: ()
    """What has to be installed beside a given release, past what its own metadata asks for."""
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Each option's values, the default first. A lone string default takes any text."""
    refusals: Sequence[str] = ()
    """Patterns for errors that mean `unsupported`. The first group lists the operators."""
    keeps_structure: bool = False
    """Compiled PyTorch models return nested outputs and write to their inputs, as eager does."""
    takes_torchscript: bool = False
    precision: str | Callable[[Mapping[str, Any]], str] = "float64"
    """The finest floating-point type that the compiler computes in, or `QUANTISED`; or a function of the options."""
    needs: Sequence[str] = ()
    """Other distributions, without which the compiler does not count as installed."""
    modules: Sequence[str] = ()
    """Such as "tvm.relay": without them, the distribution is another compiler or a placeholder."""
    on_pypi: bool = True
    """Whether `name==release` may install it. Under a name that its makers do not publish, anyone could."""
    reason_in_log: Mapping[str, str] = field(default_factory=dict)
    """Where exceptions carry only a code: for the stage "compile" or "run", a pattern for the line that says why."""
    runs_on_host: bool = False
    """What runs is a model of the compiled program, not the program. It can mismatch, but at best it is `compiled`."""
    tried: bool = True
    """Whether the runner has been run on the real SDK."""


Helper = TypeVar("Helper", bound=Callable[..., Any])


def plainly(short: Callable[..., Any]) -> Callable[[Helper], Helper]:
    """Marks a helper that only carries tensors or serves the harness. It changes nothing in a check.

    A repro script shows the lambda `short` in its place, unless the model has unusual dtypes.
    """
    return lambda helper: helper


def _ignore(name: str) -> None:
    pass


on_stage: Callable[[str], None] = _ignore


def stage(name: str) -> None:
    """Mark the start of "compile" or "run". A check starts in "import"."""
    on_stage(name)
