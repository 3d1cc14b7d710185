"""Reads and writes files of JSON and raw buffers, which any two Python and NumPy releases can exchange."""

from __future__ import annotations

import json
import mmap
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 64


class Raw(NamedTuple):
    """An array of a dtype that the sender's NumPy lacks, such as bfloat16."""

    dtype: str
    shape: tuple[int, ...]
    data: Any


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def dump(value: Any, path: str) -> None:
    """Write nested lists, string-keyed dicts, scalars and arrays."""
    buffers: list[Any] = []
    end = 0

    def encode(item: Any) -> Any:
        nonlocal end
        if isinstance(item, (np.ndarray, np.generic)):
            array = np.asarray(item)
            if array.dtype.kind in "OUST":
                return {"strings": [str(text) for text in array.ravel().tolist()], "shape": array.shape}
            item = Raw(array.dtype.name, array.shape, array)
        if isinstance(item, Raw):
            buffers.append(np.ascontiguousarray(item.data).reshape(-1).view(np.uint8))
            size = buffers[-1].size
            entry = {"dtype": item.dtype, "shape": item.shape, "start": end, "size": size}
            end += size + _padding(size)
            return entry
        if isinstance(item, dict):
            return {"dict": {key: encode(inner) for key, inner in item.items()}}
        return [encode(inner) for inner in item] if isinstance(item, (list, tuple)) else item

    header = json.dumps(encode(value)).encode()
    with open(path, "wb") as file:
        file.write(header + b" " * _padding(len(header) + 1) + b"\n")
        for buffer in buffers:
            file.write(buffer.data)
            file.write(bytes(_padding(buffer.size)))


def named_dtype(name: str) -> Any:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))


def load(path: str) -> Any:
    """Read what `dump` wrote. Large files are mapped, so arrays that nobody reads cost nothing."""
    with open(path, "rb") as file:
        header = file.readline()
        size = file.seek(0, 2)
        file.seek(0)
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if size > 1 << 24 else bytearray(file.read())

    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return [decode(inner) for inner in item]
        if not isinstance(item, dict):
            return item
        if "dict" in item:
            return {key: decode(inner) for key, inner in item["dict"].items()}
        if "strings" in item:
            return np.array(item["strings"], dtype=object).reshape(item["shape"])
        raw = np.frombuffer(data, np.uint8, item["size"], len(header) + item["start"])
        return raw.view(named_dtype(item["dtype"])).reshape(item["shape"])

    return decode(json.loads(header))
