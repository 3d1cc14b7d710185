"""What every layer needs to know about a NumPy array."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def is_float(array: Array) -> bool:
    """Tell whether the elements are real or complex floats, bfloat16 and the 8-bit floats included."""
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def raw_bytes(array: Array) -> memoryview:
    if array.dtype.kind == "O":
        return memoryview(repr(array.tolist()).encode())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def array_digest(array: Array) -> str:
    """Return a hash of the array's dtype, shape and elements."""
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(raw_bytes(array))
    return digest.hexdigest()[:32]
