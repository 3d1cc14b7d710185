"""Decides whether outputs differ by more than rounding explains.

An element agrees if `|actual - expected| <= relative * (|expected| + scale)`, where `scale` is the
output's typical magnitude. `relative` starts at a floor for the dtype. If that is exceeded, it is
measured: the reference runs again with its numbers nudged, and shows how far rounding moves it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnrepro.settings import Settings
from nnrepro.text import shape_text
from nnrepro.verdict import Difference

Array = NDArray[Any]

QUANTISED = "quantised"
FLOORS = {"float64": 1e-9, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2, QUANTISED: 3.1e-2}
"""From the finest precision to the coarsest. The last is 4 steps of an 8-bit integer."""
OTHER_FLOAT_FLOOR = 0.13
"""One step of an 8-bit float."""
SAFETY = 8.0
"""A compiler may be this many times further from the reference than the nudged runs were."""
QUANTISED_SAFETY = 3.0
"""There the runs move every tensor, not just the inputs and weights, so they miss less."""
SMALLEST_SCALE = 0.05
"""Outputs near zero come from cancelling larger numbers, and carry their rounding."""
LOOSE = 0.25
"""Elements near zero can make the relative tolerance this wide. It then says little of the large ones."""
VISIBLE = 1e-2


@dataclass(frozen=True)
class Comparison:
    difference: Difference | None = None
    message: str = ""
    amplified_rounding: bool = False
    wrong_elements: int = 0


def coarsest(*precisions: str) -> str:
    return max((name for name in precisions if name in FLOORS), key=FLOORS.__getitem__, default="float64")


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def _widened(array: Array) -> Array:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1).astype(np.float64)
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def _scale(size: Array, quantised: bool) -> float:
    """A tensor's typical magnitude. A quantised one has one step for all its elements, which its largest sets."""
    if quantised:
        return float(size[np.isfinite(size)].max(initial=SMALLEST_SCALE))
    sample = size[:: 1 + size.size // 10_007]
    sample = sample[np.isfinite(sample) & (sample > 0)]
    # The lower quartile, so that a mask of -1e38 over half of a tensor does not excuse the rest.
    return max(float(np.sort(sample)[sample.size // 4]) if sample.size else 0.0, SMALLEST_SCALE)


def relative_error(actual: Array, expected: Array, quantised: bool = False) -> Array:
    """Each element's error against its own size plus the tensor's scale; inf for a stray NaN or inf."""
    got, want = _widened(actual).ravel(), _widened(expected).ravel()
    with np.errstate(all="ignore"):
        size = np.abs(want)
        error: Array = np.abs(got - want) / ((0 if quantised else size) + _scale(size, quantised))
    odd = ~np.isfinite(error)
    if odd.any():
        got, want = got[odd], want[odd]
        overflowed = np.where(np.isfinite(got) & np.isfinite(want), 2.0, np.inf)
        error[odd] = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, overflowed)
    return error


def _allowed(expected: Array, nudged: Sequence[Array], precision: str) -> tuple[float, Array]:
    """The relative error allowed, and the elements on the edge of overflow or of a function's domain."""
    own = expected.real.dtype.name if expected.dtype.kind == "c" else expected.dtype.name
    allowed = max(FLOORS.get(own, OTHER_FLOAT_FLOOR), FLOORS[precision])
    on_the_edge = np.zeros(expected.size * (1 + (expected.dtype.kind == "c")), bool)
    for probe in nudged:
        moved = relative_error(probe, expected, precision == QUANTISED)
        finite = np.isfinite(moved)
        allowed = max(
            allowed, (QUANTISED_SAFETY if precision == QUANTISED else SAFETY) * float(moved[finite].max(initial=0))
        )
        on_the_edge |= ~finite
    return allowed, on_the_edge


def _absolute_bound(expected: Array, nudged: Sequence[Array], precision: str) -> tuple[float, float]:
    """`rtol` and `atol` from how far the nudged runs moved any element, whatever its size."""
    want, floor = _widened(expected).ravel(), _allowed(expected, (), precision)[0]
    with np.errstate(all="ignore"):
        gaps = [np.abs(_widened(probe).ravel() - want) for probe in nudged]
    moved = max(float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps)
    return floor, floor * _scale(np.abs(want), False) + SAFETY * moved


def tolerance(expected: Array, nudged: Sequence[Array], precision: str, settings: Settings) -> tuple[float, float]:
    """What `compare` allows a floating-point output, as `rtol` and `atol`."""
    if settings.rtol is not None or settings.atol is not None:
        return settings.rtol or 0, settings.atol or 0
    allowed, quantised = _allowed(expected, nudged, precision)[0], precision == QUANTISED
    if allowed > LOOSE and not quantised:
        return _absolute_bound(expected, nudged, precision)
    return 0 if quantised else allowed, allowed * _scale(np.abs(_widened(expected).ravel()), quantised)


def _float_excess(actual: Array, expected: Array, nudged: Sequence[Array], precision: str) -> Array:
    allowed, on_the_edge = _allowed(expected, nudged, precision)
    excess = relative_error(actual, expected, precision == QUANTISED) / allowed
    if allowed > LOOSE and precision != QUANTISED:
        rtol, atol = _absolute_bound(expected, nudged, precision)
        excess = np.maximum(excess, _given_excess(actual, expected, Settings(rtol=rtol, atol=atol)))
    excess[on_the_edge] = 0
    return excess


def _exact_excess(actual: Array, expected: Array, nudged: Sequence[Array]) -> Array:
    wrong = np.ravel(actual != expected)
    most_flips = 0
    for probe in nudged:
        flipped = np.ravel(probe != expected)
        wrong &= ~flipped  # a tie that rounding decides
        most_flips = max(most_flips, int(flipped.sum()))
    # Other near-ties fall either way in a compiler, but there cannot be many more of them.
    if wrong.sum() <= 2 * most_flips:
        wrong[:] = False
    return np.where(wrong, np.inf, 0)


def _given_excess(actual: Array, expected: Array, settings: Settings) -> Array:
    got, want = _widened(actual).ravel(), _widened(expected).ravel()
    with np.errstate(all="ignore"):
        allowed = (settings.atol or 0) + (settings.rtol or 0) * np.abs(want)
        excess = np.nan_to_num(np.abs(got - want) / allowed, nan=np.inf, posinf=np.inf)
    return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, excess)


def _describe(label: str, actual: Array, expected: Array, excess: Array) -> tuple[str, str]:
    floats = is_float(expected)
    got, want = ((_widened(a) if floats else a).ravel() for a in (actual, expected))
    wrong = excess > 1
    finite = wrong & np.isfinite(got) & np.isfinite(want) if floats else wrong
    worst = int(np.argmax(np.where(finite, excess, 0) if finite.any() else wrong))
    pair = [f"{a[worst]:.6g}" if floats else repr(a[worst : worst + 1].tolist()[0]) for a in (got, want)]
    where = f"{label}, {wrong.sum():,} of {wrong.size:,} differ"
    return ("values" if finite.any() else "non-finite", f"wrong values: {where}; got {pair[0]}, expected {pair[1]}")


def compare(
    actual: Sequence[Array],
    expected: Sequence[Array],
    labels: Sequence[str],
    *,
    precision: str = "float64",
    probes: Sequence[Sequence[Array]] = (),
    settings: Settings | None = None,
) -> Comparison:
    """Compare outputs. `probes` are nudged runs of the reference; `precision` the coarsest float in use."""
    if len(actual) != len(expected):
        message = f"wrong structure: {len(actual)} outputs, expected {len(expected)}"
        return Comparison(Difference("structure"), message)
    found: list[Comparison] = []
    rounding = Comparison()
    for index, (got, want, label) in enumerate(zip(actual, expected, labels, strict=True)):
        nudged = [probe[index] for probe in probes if len(probe) == len(expected)]
        if got.shape != want.shape:
            if any(probe.shape != want.shape for probe in nudged):
                continue  # rounding decides this shape, as after a threshold and NonZero
            message = f"wrong shape: {label} is {shape_text(got.shape)}, expected {shape_text(want.shape)}"
            found.append(Comparison(Difference("shape", output=index), message))
            continue
        if got.dtype != want.dtype and not (got.dtype.kind in "OUT" and want.dtype.kind in "OUT"):
            message = f"wrong dtype: {label} is {got.dtype}, expected {want.dtype}"
            found.append(Comparison(Difference("dtype", output=index), message))
            continue
        nudged = [probe for probe in nudged if probe.shape == want.shape]
        if not is_float(want):
            excess = _exact_excess(got, want, nudged)
        elif settings and (settings.rtol is not None or settings.atol is not None):
            excess = _given_excess(got, want, settings)
        else:
            excess = _float_excess(got, want, nudged, precision)
        if excess.max(initial=0) > 1:
            kind, message = _describe(label, got, want, excess)
            finite = not is_float(want) or bool(np.isfinite(_widened(want)).all())
            difference = Difference(kind, float(excess.max()), index, finite)
            found.append(Comparison(difference, message, wrong_elements=int((excess > 1).sum())))
        elif nudged and is_float(want) and relative_error(got, want).max(initial=0) > VISIBLE:
            gap = np.nanmax(np.abs(_widened(got) - _widened(want)))
            noise = max(np.nanmax(np.abs(_widened(probe) - _widened(want))) for probe in nudged)
            message = f"{label} differs by up to {gap:.3g}, but rounding alone moves it by {noise:.3g}"
            rounding = Comparison(None, message, amplified_rounding=True)
    return max(found, key=lambda one: one.difference.excess if one.difference else 0, default=rounding)
