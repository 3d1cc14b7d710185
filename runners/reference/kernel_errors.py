"""The error that a correct kernel adds to its result, for each kind of op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnrepro.runners.interface import Approximation
from nnrepro.runners.reference.arithmetic import UNITS, Arithmetic
from nnrepro.runners.reference.ops import Kind, Trait
from nnrepro.runners.reference.values import typical_size

_NORM_EPSILON = 1e-5
Evaluate = Callable[[list[Any]], list[Any]]


@dataclass
class Op:
    """One call of an op."""

    name: str
    kind: Kind
    traits: Trait
    label: str
    """How a message names it."""
    precise: Evaluate
    """Computes the truth from the operands' truths."""
    quick: Evaluate
    """Computes the results of one honest run, before their rounding."""
    storages: Callable[[list[Any]], list[str]]
    """Gives the float type in which the model keeps each of these results."""
    node: str = ""
    """The user's name for it, if it has one."""
    results: Sequence[str] = ()
    """The user's names for its results, if they have any."""
    approximations: Sequence[Approximation] = ()
    """Those of the compiler's that end at this op. The simulation fills them in."""
    data: int | None = None
    """How many of the first operands are data. The others set sizes or thresholds, and are never rounded."""
    terms: float | None = None
    """For a sum: how many terms each element has. Without it, that is estimated from the shapes."""
    row_length: int = 1
    """For a norm: how many of the last elements share a mean."""
    rounds_inside: bool = False
    """For a step: whether it computes what it then steps on, as `QuantizeLinear` divides by its scale."""
    step: float = math.inf
    """For a step: how far apart its edges are. For an op that dequantises: its scale."""
    offset: float = 0.0
    """For an op that dequantises: its zero point times its scale. A kernel may subtract that after it multiplies."""
    wide_step: Any = 0.0
    """For an op that dequantises a weight: its scale in each channel that int8 cannot hold, and 0 in the others."""
    least_push: float = 0.0
    """For a step: how far its input may be off, on top of what the honest runs say."""
    scalar: float | None = None
    """For a comparison: the number on the other side, if that is no tensor."""
    index_axis: int | None = None
    """For `NonZero`: the axis of its result along which the coordinates of one element lie."""
    ranking: dict[str, Any] | None = None
    """For a choice along one axis: `axis`, `is_sorted`, and `breaks_ties` if the first of equals has to win."""


def _sameness(array: Any, reach: float) -> float:
    """Return how alike a tensor's elements round when they are added to a sum, from 0 to 1.

    `reach` is the spacing of the sum's type at its end, as a fraction of one term.
    """
    corner = array[tuple(slice(max(4, round(4096 ** (1 / array.ndim)))) for _ in array.shape)] if array.ndim else array
    values = corner[(corner != 0) & np.isfinite(corner)]
    if values.size < 2:
        return 1.0
    shares = np.unique(values, return_counts=True)[1] / values.size
    neighbours = [
        np.count_nonzero((corner == np.roll(corner, 1, axis)) & (corner != 0))
        for axis in range(corner.ndim)
        if corner.shape[axis] > 1
    ]
    nearly_equal = reach * abs(values.mean()) / values.std() if values.std() else 1.0
    return float(min(1.0, max(np.linalg.norm(shares), max(neighbours) / values.size, nearly_equal, math.sqrt(reach))))


def _drift(terms: float, sum_unit: float, factors: list[Any]) -> float:
    """Return the error of a sum from roundings that all fall the same way, in roundings of its result.

    They do for equal terms, and for terms that are small beside the sum so far.
    """
    return terms / 16 * min(_sameness(array, terms * sum_unit) for array in factors)


def _growth(terms: float, sum_unit: float, array: Any) -> float:
    """Return the error of a sum of like-signed elements of `array`, in roundings of its result."""
    return 0.3 * math.sqrt(terms) + _drift(terms, sum_unit, [array])


def _terms(op: Op, floats: list[Any], result: Any) -> float:
    """Estimate from the shapes how many terms each element of a sum has."""
    if op.name == "cumsum":
        return float(max(result.shape, default=1))
    sizes = sorted((array.size for array in floats), reverse=True)
    if op.name.startswith("conv"):
        return float(floats[1].size / result.shape[1])
    if Trait.DOT_PRODUCT in op.traits:
        return float(floats[0].shape[-1])
    if Trait.BIAS_FIRST in op.traits:
        return float(floats[1].shape[-1])
    if Trait.MULTIPLIES in op.traits and len(sizes) > 1:
        return max(math.sqrt(sizes[0] * sizes[1] / result.size), sizes[0] / result.size)
    return max(sizes[0] / result.size, 4.0)


def _of_a_sum(op: Op, operands: list[Any], floats: list[Any], result: Any, unit: float, sum_unit: float) -> Any:
    unsigned = [np.asarray(np.abs(array)) if any(array is other for other in floats) else array for array in operands]
    size = np.abs(result)
    total = np.maximum(np.abs(op.quick(unsigned)[0]), size)
    terms = max(op.terms or _terms(op, floats, result), 1.0)
    like_signed = size / np.maximum(total, np.finfo(total.dtype).tiny)
    factors = sorted(floats, key=lambda array: array.size)[-2:]
    in_sums = 0.5 * total + size * (0.3 * math.sqrt(terms) + like_signed * _drift(terms, sum_unit, factors))
    return unit * total / math.sqrt(terms) + sum_unit * in_sums


def _of_a_norm(op: Op, floats: list[Any], arithmetic: Arithmetic, storage: str) -> Any:
    """Kernels often take the variance as mean(x²) - mean(x)², which loses accuracy as the mean outgrows it."""
    rows = floats[0].reshape(-1, op.row_length).astype(np.float64)
    mean = rows.mean(1, keepdims=True)
    deviation = np.sqrt(rows.var(1, keepdims=True) + _NORM_EPSILON)
    offset = np.abs(mean) / deviation
    normalised = np.abs(rows - mean) / deviation
    gain = float(np.abs(floats[1]).max(initial=0)) if len(floats) > 1 else 1.0
    sum_unit = arithmetic.sum_unit(storage)
    in_sums = sum_unit * (1 + _growth(op.row_length, sum_unit, rows)) * (offset + (1 + offset**2) * normalised / 2)
    # ONNX defines the normalised value to be stored before its gain and bias, which may then cancel.
    in_steps = arithmetic.inner_unit(storage) * offset + arithmetic.unit(storage) * normalised
    return (gain * (in_sums + in_steps)).reshape(floats[0].shape)


def _of_a_softmax(op: Op, result: Any, inner_unit: float, sum_unit: float) -> Any:
    is_logarithm = op.name == "logsoftmax"
    probabilities = np.exp(result) if is_logarithm else result
    rows = max(float(np.nansum(probabilities, dtype=np.float64)), 1.0)
    relative = 2 * inner_unit + sum_unit * _growth(result.size / rows, sum_unit, probabilities)
    return relative if is_logarithm else relative * result


def kernel_error(
    op: Op, arithmetic: Arithmetic, operands: list[Any], floats: list[Any], result: Any, storage: str
) -> Any:
    """Return the typical error of each element of `result`. `floats` are those of `operands` that hold float data."""
    inner_unit, sum_unit = arithmetic.inner_unit(storage), arithmetic.sum_unit(storage)
    error = arithmetic.rounding(result, storage)
    if op.offset:
        return error + UNITS["float32"] * op.offset
    if not floats or not result.size or op.kind in (Kind.MOVE, Kind.ARITHMETIC, Kind.STEP, Kind.CHOICE):
        return error
    size = np.abs(result)
    if op.kind in (Kind.FUNCTION, Kind.AFFINE):
        inside = inner_unit * size
    elif op.kind is Kind.BOUNDED:
        inside = inner_unit * size + arithmetic.range_unit(storage)
    elif op.kind is Kind.GATED:
        inside = inner_unit * size + arithmetic.range_unit(storage) * np.abs(floats[0])
    elif op.kind is Kind.SUM:
        inside = _of_a_sum(op, operands, floats, result, inner_unit, sum_unit)
    elif op.kind is Kind.SOFTMAX:
        inside = _of_a_softmax(op, result, inner_unit, sum_unit)
    elif op.kind is Kind.NORM and result.shape == floats[0].shape:
        inside = _of_a_norm(op, floats, arithmetic, storage)
    else:
        terms = max(floats[0].size / result.size, *(max(array.shape, default=1) for array in floats))
        typical = typical_size(result)
        if "resize" in op.name or "upsample" in op.name:  # a rounded coordinate takes in a little of a neighbour
            typical = max(typical, typical_size(floats[0]))
        inside = (2 * inner_unit + sum_unit * _growth(terms, sum_unit, floats[0])) * (size + typical)
    if result.real.dtype == np.float64:
        return np.hypot(error, inside)
    # This is several times quicker, and the squares of float32 numbers neither overflow nor vanish in float64.
    return np.sqrt(np.square(error, dtype=np.float64) + np.square(inside, dtype=np.float64))
