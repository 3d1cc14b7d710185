"""Writes the lines of a script that hold actual against expected, with the bounds that the verdict used."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.judge.agreement import MANY_RUNS, arithmetic_of, within_tolerance
from nnrepro.judge.compare import Expectation
from nnrepro.judge.references import Expected, Measured
from nnrepro.reports.bundle.literals import array_literal, dtype_literal
from nnrepro.reports.bundle.reported import Reported
from nnrepro.reports.bundle.script import MISMATCH
from nnrepro.runners.reference.values import gap, typical_size

DATA_FILE = "data.npz"
_FEW = 12
"""Up to so many bounds are shorter as numbers than as a formula."""
_CLEARLY = 3.0
"""A formula may stand in for the bounds if the error is past it by this factor too."""


@dataclass
class Arrays:
    """The arrays that a script needs. Those too long for its text go into a file beside it."""

    variable: str
    stored: dict[str, Array] = field(default_factory=dict)

    def spelt(self, array: Array) -> str:
        if literal := array_literal(array):
            return literal
        key = f"array{len(self.stored)}"
        self.stored[key] = array
        view = f".view({dtype_literal(array)})" if array.dtype.isbuiltin == 2 else ""
        return f'{self.variable}["{key}"]{view}'


def are_plain(arrays: Iterable[Array]) -> bool:
    """Return whether every compiler's binding passes these dtypes as they are."""
    return all(array.dtype.kind in "bif" and array.dtype.isbuiltin == 1 for array in arrays)


def measured(reported: Reported, expected: Expected) -> Measured:
    return expected.measure(arithmetic_of(reported.compiler), MANY_RUNS, asks_all=True)


def around(centre: Array, wanted: Expectation, reported: Reported) -> Expectation:
    """Return the same expectation, centred on the array that the script holds."""
    given = within_tolerance(centre, reported.settings)
    if given and is_float(centre):
        return given
    truth = Expectation.near(centre, 0, 0).truth
    if truth.dtype.kind in "OUT" or truth.shape != wanted.truth.shape:
        return Expectation(truth, wanted.dtype, np.zeros(truth.shape))
    bound = wanted.bound + (gap(truth, wanted.truth) if is_float(centre) else 0)
    if wanted.may_overflow is not None:
        bound = np.where(wanted.may_overflow, np.inf, bound)
    return replace(wanted, truth=truth, bound=np.asarray(bound))


def _rounded_up(numbers: Array | np.float64) -> Array:
    """Keep two digits."""
    with np.errstate(all="ignore"):
        unit = 10 ** (np.floor(np.log10(numbers)) - 1)
        rounded = np.where((numbers > 0) & np.isfinite(numbers), np.ceil(numbers / unit - 1e-9) * unit, numbers)
    return np.array([float(f"{number:.2g}") for number in rounded.ravel()]).reshape(numbers.shape)


def _bound_text(wanted: Expectation, centre: str, excess: float, arrays: Arrays) -> str:
    """Return an expression for the bounds: a formula that covers them all if that is close enough, or the numbers."""
    bound = wanted.bound
    if not bound.any():
        return "0"
    if is_float(wanted.truth) and np.isfinite(bound).all() and np.isfinite(wanted.truth).all():
        size = np.abs(wanted.truth)
        is_large = size >= (typical_size(size) or np.inf)
        relative = float(_rounded_up(np.max(bound[is_large] / size[is_large], initial=0)))
        absolute = float(_rounded_up(np.max(bound - relative * size, initial=0)))
        looser = np.max((absolute + relative * size)[bound > 0] / bound[bound > 0])
        if looser * _CLEARLY < excess or (looser < 1.2 and bound.size > _FEW):
            return f"{absolute:g} + {relative:g} * np.abs({centre})"
    return arrays.spelt(_rounded_up(bound) if bound.size <= 1000 else bound)


def comparison(reported: Reported, expectations: Sequence[Expectation] | None, arrays: Arrays) -> tuple[str, str]:
    """Return the lines that define the bounds, and those that compare the lists `actual` and `expected`.

    They count from the end, because mutated inputs may come first. With no `expectations`, values are not compared.
    """
    lines = [f'assert len(actual) == len(expected), f"{MISMATCH}: {{len(actual)}} outputs, expected {{len(expected)}}"']
    if expectations is None:
        return "", lines[0]
    wrong = f'f"{MISMATCH}: {{got!r}}, not {{want!r}}"'
    if any(wanted.truth.dtype.kind in "OUT" for wanted in expectations):
        lines += ["for got, want in zip(actual, expected):", f"    assert got.tolist() == want.tolist(), {wrong}"]
        return "", "\n".join(lines)
    same_type = f"    assert (got.shape, got.dtype) == (want.shape, want.dtype), {wrong}"
    if not any(wanted.bound.any() for wanted in expectations):
        equal = f'    np.testing.assert_array_equal(got, want, err_msg="{MISMATCH}")'
        return "", "\n".join([*lines, "for got, want in zip(actual, expected):", same_type, equal])

    difference = reported.verdict.difference if reported.verdict else None
    excess = difference.excess if difference else np.inf
    wide = "complex" if any(wanted.truth.dtype.kind == "c" for wanted in expectations) else "float"
    bounds = []
    for position, wanted in enumerate(expectations, -len(expectations)):
        bounds.append(_bound_text(wanted, f"expected[{position}].astype({wide})", excess, arrays))
    limits = [float(f"{wanted.average_limit + 0.005:.2f}") if wanted.is_smooth else 1 for wanted in expectations]
    pairs = "".join(f"\n    ({bound}, {limit})," for bound, limit in zip(bounds, limits, strict=True))
    definition = f"limits = [  # how far rounding can move each element, and the share of that on average{pairs}\n]"
    lines += [
        "for got, want, (bound, share) in zip(actual, expected, limits[-len(actual) :]):",
        same_type,
        '    with np.errstate(all="ignore"):',
        f"        error = np.nan_to_num(np.abs(got.astype({wide}) - want.astype({wide})) / bound, nan=np.inf)",
        "    error = np.where((got == want) | (got != got) & (want != want) | (bound == np.inf), 0, error)",
        f"    assert (error <= 1).all() and np.sum(error**2) <= share**2 * error.size, {wrong}",
    ]
    return definition, "\n".join(lines)


def precision_note(reported: Reported, found: Measured) -> str:
    """Return why a difference in values is not rounding, and whether the references dispute it."""
    verdict = reported.verdict
    if not (verdict and verdict.difference):
        return ""
    sentences = []
    if verdict.difference.kind == "values" and np.isfinite(verdict.difference.excess):
        times = f"{verdict.difference.excess:,.{int(verdict.difference.excess < 10)}f} times"
        if not reported.settings.has_tolerance:
            sentences.append(
                f"This is not rounding: the error is {times} the most that {found.precision} arithmetic explains."
            )
        else:
            sentences.append(f"The error is {times} the tolerance that the reporter chose.")
    for dispute in found.disputes[:1]:
        trusted = " and ".join(dispute["trusted"])
        sentences.append(
            f"The references dispute this result: the expected values are those of {trusted}, "
            f"and {dispute['dissenting']} gives others."
        )
    return " ".join(sentences)
