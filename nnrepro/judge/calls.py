"""Says whether a compiler can take a case's calls, before it is given them."""

import inspect
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.core.errors import InputError, NoVerdict
from nnrepro.core.fragment import OnnxFragment
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.references import Expected
from nnrepro.runners.interface import QUANTISED


def _is_told(compiler: Compiler, fact: str) -> bool:
    function = compiler.runner.compile_torch
    return function is not None and fact in inspect.signature(function).parameters


def require_gradients(compiler: Compiler) -> None:
    if not _is_told(compiler, "backward"):
        raise NoVerdict(f"{compiler.name} gives no gradients; drop --backward, or choose inductor or torchscript")


def require_calibration(inputs: Iterable[Array], compiler: Compiler) -> None:
    if compiler.precision == QUANTISED and any(is_float(array) and not np.isfinite(array).all() for array in inputs):
        raise NoVerdict(f"{compiler} quantises, and inputs that hold NaN or an infinity give no scale")


def _sizes_differ(compiler: Compiler) -> NoVerdict:
    return NoVerdict(f"{compiler.name} compiles for fixed sizes, and the calls differ in size; check one at a time")


def require_sizes(fragment: OnnxFragment, compiler: Compiler) -> None:
    differs = (
        array.shape != call[name].shape for call in fragment.later_inputs for name, array in fragment.inputs.items()
    )
    if compiler.runner.fixes_shapes and any(differs):
        raise _sizes_differ(compiler)


def for_compiler(expected: Expected, compiler: Compiler) -> Expected:
    """Return what is expected of this compiler. Raises `NoVerdict` if it cannot take all the calls."""
    given, calls = expected.torch["given"], [expected, *expected.later]
    require_calibration(expected.torch["before"], compiler)
    if compiler.runner.compiles_python(dict(compiler.options)):
        if not given["has_python_state"]:
            return expected
        first, *later = (replace(call, random="") for call in calls)  # it makes each call once, as the reference did
        return replace(first, later=later)
    if expected.torch["training"] and not given["backward"]:
        raise InputError(expected.torch["training"])  # an exporter would change the mode, or freeze the statistics
    if reason := expected.torch["unlike"]:
        raise NoVerdict(f"{reason}, which only a compiler that recompiles can take; check the calls one at a time")
    if not given["dynamic_axes"] or _is_told(compiler, "dynamic_axes"):
        return expected
    if len({tuple(array.shape for array in call.torch["before"]) for call in calls}) > 1:
        raise _sizes_differ(compiler)
    dropped = [*expected.torch["dropped"], f"other sizes of the dynamic dimensions, since {compiler.name} fixes them"]
    return replace(expected, torch=expected.torch | {"dropped": dropped})
