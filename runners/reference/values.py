"""A tensor as the truth and the honest runs have it, and the bound on its error that follows from them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.ma  # `np.unique` would import it anew in each forked job

from nnrepro.runners.reference.arithmetic import as_type

DEVIATIONS = 6.0
"""An element's bound, in standard deviations of the honest runs."""
FEW_ELEMENTS = 8
"""Constants up to this size are sizes, exponents and limits, which compilers fold exactly."""

_SAMPLE = 20_000
_ENOUGH_FOR_A_MEAN = 16


@dataclass(frozen=True)
class Value:
    truth: Any
    """An array; or in ONNX a sequence or a map."""
    storage: str = ""
    """The float type in which the model keeps it, or "" if it is no float."""
    runs: list[Any] | None = None
    """The value in each honest run. `None` means that nothing has rounded it yet."""
    is_constant: bool = False
    """Whether it follows from weights and shapes alone."""
    is_given: bool = False
    """Whether it is an input or a weight, and so no op has made it."""
    extremes: list[Any] | None = None
    """After a step such as `Floor`: the results of pushing the step's input to either end of its bound."""
    follows_a_choice: bool = False
    """Whether it depends on an index that a near tie may decide."""
    ranking: dict[str, Any] | None = None
    """For the direct result of `ArgMax` or `TopK`: what any right answer has to satisfy."""
    members: dict[str, Any] | None = None
    """For the direct result of `NonZero`: see `members_of`."""
    shape_slack: int = 0
    """By how much rounding has changed a size on the way here, as it can before `NonZero`."""
    scale: int = 0
    """Identifies its quantisation scale; see `Scales`."""
    level: float = 0.0
    """Its honest error as a fraction of its size, over the whole tensor."""
    name: Hashable = ""
    """The user's name for it; or else its place in the call, which is the same in every call."""
    is_quantised: bool = False
    """Whether it follows from a tensor that the model itself keeps in 8 bits."""
    step: float = 0.0
    """If the model itself has just quantised or dequantised it: how far apart its values are."""
    is_scores: bool = False
    """Whether a product or a softmax made it, with at most a bias, a pool or a new shape since."""
    reach: Callable[[], Any] | None = None
    """After a function that saturates: computes how far each element moves if the input moves by its whole bound."""
    parts: Any = None
    """After a concatenation: for each element, which of the operands it came from."""
    chains: frozenset[tuple[str, ...]] = frozenset()
    """The chains of ops that end here, and with which one of the compiler's approximations begins."""

    @property
    def is_float(self) -> bool:
        return bool(self.storage) and isinstance(self.truth, np.ndarray)

    @property
    def is_whole(self) -> bool:
        return not self.is_float or bool((self.truth == np.round(self.truth)).all())

    def in_run(self, run: int) -> Any:
        return self.truth if self.runs is None else self.runs[run]


def sample(array: Any) -> Any:
    """Return evenly spread elements, few enough for statistics to be quick."""
    stride = 1 + array.size // _SAMPLE
    is_laid_out = array.ndim and array.flags.c_contiguous
    return (array.reshape(-1) if is_laid_out else array.flat)[:: stride | 1]


def norm(array: Any) -> float:
    """Return the Euclidean norm. NumPy's own starts the threads of BLAS, which costs more than the sum."""
    flat = np.abs(array).ravel() if array.dtype.kind == "c" else array.ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def finite_or_zero(array: Any) -> Any:
    finite = np.isfinite(array)
    return array if finite.all() else np.where(finite, array, 0)


def typical_size(array: Any) -> float:
    """Return the median magnitude, leaving out zeros and what is not finite."""
    sizes = np.abs(sample(array))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    middle = (sizes.size - 1) // 2
    return float(np.partition(sizes, middle)[middle]) if sizes.size else 0.0


def gap(first: Any, second: Any) -> Any:
    """Return how far apart the elements are: 0 for equal ones, NaNs included, and inf if only one is finite."""
    if first.dtype.kind in "OUST":
        return np.where(first == second, 0.0, np.inf)
    if first.dtype.kind in "fc" and second.dtype.kind in "fc":
        distance = np.asarray(np.abs(first - second))
    else:
        distance = np.asarray(np.abs(first.astype(np.complex128) - second.astype(np.complex128)))
    if first.dtype.kind in "iu":
        distance = np.where(first == second, 0.0, np.maximum(distance, 1))  # float64 cannot tell large integers apart
    if not np.isfinite(distance).all():
        are_alike = (first == second) | ((first != first) & (second != second))
        distance = np.where(are_alike, 0, np.where(np.isfinite(distance), distance, np.inf))
    return distance


def where_finite(got: Any, truth: Any) -> tuple[Any, Any]:
    """Return both as flat arrays, without the elements whose truth is not finite."""
    finite = np.isfinite(truth)
    return (got.ravel(), truth.ravel()) if finite.all() else (got[finite], truth[finite])


def relative_error(got: Any, truth: Any) -> float:
    """Return the root mean square of the errors over that of the truth, wherever the truth is finite."""
    got, truth = where_finite(got, truth)
    errors, sizes = gap(got, truth), np.abs(truth).astype(np.float64, copy=False)
    if not (largest := sizes.max(initial=0)):
        return 0.0  # zeros have no size to lose a share of
    return norm(errors / largest) / norm(sizes / largest)


def _deviation(value: Value) -> Any:
    """Return each element's root mean square distance from the truth. It is inf where a run leaves the numbers."""
    assert value.runs
    squares = np.zeros(value.truth.shape)
    for run, array in enumerate(value.runs):
        distance = gap(array, value.truth)
        if run == 0 and np.isinf(distance).any():
            distance = np.where(np.isinf(distance), 0, distance)  # this run alone overflows: see `may_overflow`
        squares += np.square(distance, dtype=np.float64)
    return np.sqrt(squares / len(value.runs))


def _smoothed(deviation: Any, truth: Any) -> Any:
    """Raise each deviation to the median of the elements of about the same size, since a few runs can miss much.

    Going by size keeps a mask of -1e9, or one unstable element, from excusing the others.
    """
    deviations, sizes = sample(deviation), np.abs(sample(truth))
    usable = np.isfinite(deviations) & np.isfinite(sizes) & (sizes > 0)
    deviations, exponents = deviations[usable], np.frexp(sizes[usable])[1]
    medians = np.zeros(2200)  # one for each exponent of a float64, the negative ones from the end
    for exponent in np.unique(exponents):
        alike = np.sort(deviations[exponents == exponent])
        medians[exponent] = alike[(alike.size - 1) // 2]
    # A zero may be a small negative number after a Relu, which another rounding leaves just above zero.
    at_zero = medians[medians > 0].min() if medians.any() else 0.0
    floor = np.where(truth == 0, at_zero, medians[np.frexp(np.abs(truth))[1]])
    return np.maximum(deviation, np.where(np.isfinite(truth), floor, 0))


def bound_of(value: Value, least_deviation: Any = 0.0) -> Any:
    """Return how far from the truth a correct compiler may put each element."""
    least = finite_or_zero(DEVIATIONS * np.broadcast_to(least_deviation, value.truth.shape))
    if value.runs is None:
        return least
    if value.extremes is not None:
        bound = np.zeros(value.truth.shape)
        for array in (*value.extremes, *value.runs[1:]):
            bound = np.maximum(bound, gap(array, value.truth))
        return bound + least
    deviation = _deviation(value)
    if value.is_float:
        return np.maximum(DEVIATIONS * _smoothed(deviation, value.truth), least)
    if value.follows_a_choice:
        return np.where(deviation > 0, np.inf, 0)  # a few runs do not show every index that is nearly tied
    return DEVIATIONS * deviation


def _other_axes(array: Any, axis: int | None) -> tuple[int, ...]:
    return tuple(other for other in range(array.ndim) if other != axis)


def channel_means(errors: Any, axis: int | None) -> Any:
    """Return the mean of each slice along an axis; or with no axis, the one mean of all."""
    return np.atleast_1d(errors.mean(_other_axes(errors, axis), dtype=np.float64))


def mean_bounds(value: Value, bound: Any, least_deviation: float) -> list[dict[str, Any]]:
    """Return how large the mean error of the whole tensor may be, and that of each of its channels.

    Rounding errors cancel in a mean, and a lost bias or a wrong zero point does not. `bound` is that of each
    element. Where a few of those are far wider than the rest, as after a softmax, they alone can move a mean.
    """
    truth, found = value.truth, []
    if not value.runs or truth.dtype.kind not in "fiu" or value.follows_a_choice:
        return []
    errors = [run.astype(np.float32) - truth.astype(np.float32) for run in value.runs]
    for axis in [None, *sorted({1, truth.ndim - 1} if truth.ndim > 1 else ())]:
        channels = 1 if axis is None else truth.shape[axis]
        if truth.size >= _ENOUGH_FOR_A_MEAN * channels and (axis is None or channels > 1):
            deviation = np.sqrt(np.mean([np.square(channel_means(error, axis)) for error in errors], 0))
            if math.isfinite(deviation.sum()):
                least = max(float(np.median(deviation)), least_deviation)
                of_one = finite_or_zero(bound).max(_other_axes(truth, axis)) * channels / truth.size
                found.append({"axis": axis, "bound": np.maximum(DEVIATIONS * np.maximum(deviation, least), of_one)})
    return found


def members_of(mask: Value, index_axis: int) -> dict[str, Any]:
    """Return which elements `NonZero` has to list, and which it may."""
    size, bound = np.abs(mask.truth.astype(np.float64)), bound_of(mask)
    return {"certain": np.asarray(~(size <= bound)), "possible": np.asarray(size + bound != 0), "axis": index_axis}


def expectation(value: Value, dtype: str, least_deviation: Any, witness: Any = None) -> dict[str, Any]:
    """Describe an output for `nnrepro.judge.compare.Expectation`.

    `witness` is a result that is right by definition, as eager PyTorch's is. The bound is widened to hold it.
    """
    truth, bound = value.truth, bound_of(value, least_deviation)
    if value.reach:
        bound = np.maximum(bound, value.reach())
    is_smooth = value.is_float and value.extremes is None
    may_overflow = np.zeros(truth.shape, bool)
    if value.is_float:
        may_overflow = ~np.isfinite(as_type(truth, value.storage)) | ~np.isfinite(value.in_run(0))
        may_overflow &= np.isfinite(truth)
    if witness is not None:
        distance = gap(as_type(witness, "float64"), truth)
        may_overflow |= np.isinf(distance) & np.isfinite(truth) if value.is_float else False
        distance = np.where(may_overflow & np.isinf(distance), 0, distance)
        bound = np.maximum(bound, distance * DEVIATIONS / 2 if is_smooth else distance)
    return {
        "truth": truth,
        "dtype": dtype,
        "bound": np.asarray(bound),
        "is_smooth": is_smooth,
        "may_overflow": np.asarray(may_overflow),
        "shape_slack": value.shape_slack,
        "ranking": value.ranking,
        "members": value.members,
        "parts": value.parts,
        "is_scores": value.is_scores,
    }
