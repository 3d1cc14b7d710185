"""The lines of a script that hold actual against expected, with the tolerance that was measured."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nnrepro.compare import FLOORS, Array, coarsest, is_float, tolerance
from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.script import MISMATCH
from nnrepro.runners.agreement import FIRST_SEEDS, MORE_SEEDS, TIE_SEEDS
from nnrepro.runners.references import Expected

Arrays = Callable[[dict[str, Any]], list[Array]]
"""Picks what is compared from one run of the reference."""


def are_plain(arrays: Iterable[Array]) -> bool:
    return all(array.dtype.kind in "bif" and array.dtype.isbuiltin == 1 for array in arrays)


def tolerances(case: Case, expected: Expected, arrays: Arrays) -> list[tuple[float, float]]:
    """`rtol` and `atol` for each array."""
    precision = coarsest(case.compiler.precision, expected.precision)
    want = arrays({**expected.torch, "outputs": expected.outputs})
    probes = [
        arrays(run) for run in expected.probe(precision, FIRST_SEEDS + MORE_SEEDS + TIE_SEEDS * expected.is_small)
    ]
    found = []
    for index, array in enumerate(want):
        nudged = [probe[index] for probe in probes if len(probe) == len(want) and probe[index].shape == array.shape]
        rtol, atol = tolerance(array, nudged, precision, case.settings) if is_float(array) else (0, 0)
        found.append((float(f"{rtol:.2g}"), float(f"{atol:.2g}")))
    return found


def loosest(found: list[tuple[float, float]]) -> str:
    return f"rtol={max(rtol for rtol, _ in found):g}, atol={max(atol for _, atol in found):g}"


def comparison(case: Case, expected: Expected, arrays: Arrays) -> str:
    """Compares the lists `actual` and `expected`. It counts from the end: mutated inputs may come first."""
    found, want = tolerances(case, expected, arrays), arrays({**expected.torch, "outputs": expected.outputs})
    lines = [f'assert len(actual) == len(expected), f"{MISMATCH}: {{len(actual)}} outputs, expected {{len(expected)}}"']
    if expected.random:
        return lines[0]
    limits, pair = loosest(found), "got, want"
    if len({rtol for rtol, _ in found if rtol}) > 1 or (max(found) > (0, 0) and (0, 0) in found):
        lines.append(f"for got, want, (rtol, atol) in zip(actual, expected, {found}[-len(actual) :]):")
        limits = "rtol=rtol, atol=atol"
    else:
        lines.append("for got, want in zip(actual, expected):")
    if any(array.dtype.isbuiltin == 2 for array in want):
        pair = 'got.astype("float32"), want.astype("float32")'
    lines.append(
        f'    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{MISMATCH}: {{got!r}}, not {{want!r}}"'
    )
    if any(array.dtype.kind in "OUT" for array in want):
        lines[-1] = f'    assert got.tolist() == want.tolist(), f"{MISMATCH}: {{got!r}}, not {{want!r}}"'
    elif any(map(is_float, want)):
        lines.append(f'    np.testing.assert_allclose({pair}, {limits}, err_msg="{MISMATCH}")')
    else:
        lines.append(f'    np.testing.assert_array_equal({pair}, err_msg="{MISMATCH}")')
    return "\n".join(lines)


def precision_note(case: Case, expected: Expected) -> str:
    """Why a difference in values is not rounding."""
    difference = case.verdict and case.verdict.difference
    if not difference or difference.kind != "values" or not np.isfinite(difference.excess):
        return ""
    note = f"This is not rounding: the error is {difference.excess:,.0f} times the tolerance"
    if FLOORS[case.compiler.precision] > FLOORS["float32"]:
        return f"{note} for {case.compiler.precision} arithmetic."
    runs = expected.probe(expected.precision, FIRST_SEEDS)
    pairs = [pair for run in runs for pair in zip(run["outputs"], expected.outputs, strict=False)]
    gaps = [np.abs(a.astype(np.float64) - b) for a, b in pairs if a.shape == b.shape and b.dtype.kind == "f"]
    moved = max((float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps), default=None)
    how = "moving the inputs by a unit in the last place"
    how += " or running in float64" * (bool(expected.torch) and len(runs) > 1)
    return f"{note}." + ("" if moved is None else f" By {how}, the reference moves by at most {moved:.1g}.")
