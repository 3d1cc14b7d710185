"""Moves numbers by a few units in the last place, to show how far rounding can move a result."""

from typing import Any

import numpy as np

from nnrepro.runners.interface import QUANTISED
from nnrepro.runners.wire import named_dtype

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""From the finest precision to the coarsest."""
SMALLEST_WEIGHT = 9
"""Smaller constants are exponents, scales and bounds, where a nudge changes the meaning."""


def coarsest(dtypes: set[str]) -> str:
    return max(dtypes & EPSILON.keys(), key=EPSILON.__getitem__, default="float64")


def can_nudge(array: Any, is_smooth: bool = False) -> bool:
    """Tensors of whole numbers and halves are meant exactly: nudging them would blur Floor, Round and Equal.

    With `is_smooth`, the model has no such op.
    """
    if array.dtype.name not in EPSILON:
        return False
    if is_smooth and array.size >= SMALLEST_WEIGHT:
        return True
    with np.errstate(all="ignore"):
        doubled = array.reshape(-1)[:: 1 + array.size // 4099].astype(np.float64) * 2
        return bool(np.any(np.isfinite(doubled) & (doubled != np.round(doubled))))


def roughened(array: Any, rng: np.random.Generator, least_range: float = 0.0) -> Any:
    """`array`, each element moved by up to half of a step, where 255 steps span its values and zero."""
    wide = array.astype(np.float64)
    with np.errstate(all="ignore"):
        step = max(wide.max(initial=0) - wide.min(initial=0), least_range) / 255
        moved = np.where(wide == 0, 0, wide + rng.uniform(-0.5, 0.5, array.shape) * step)  # zero is always exact
        return np.asarray(moved.astype(named_dtype(array.dtype.name)))


def nudged(array: Any, precision: str, rng: np.random.Generator) -> Any:
    """`array`, each element moved by up to 2 units in the last place of `precision` or of its own dtype."""
    if precision == QUANTISED:
        return roughened(array, rng)
    epsilon = EPSILON[coarsest({precision, array.dtype.name})]
    wide = np.float64 if array.dtype == np.float64 else np.float32
    # A repeated pattern of prime length is as good as fresh noise, and far cheaper for large weights.
    pattern = (1 + rng.uniform(-2, 2, min(array.size, 65_521)) * epsilon).astype(wide)
    with np.errstate(all="ignore"):
        moved = np.resize(pattern, array.shape)
        moved *= array.astype(wide, copy=False)
        return np.asarray(moved.astype(named_dtype(array.dtype.name), copy=False))
