"""Runs a PyTorch model with every tensor moved as far as rounding it to 8 bits could move it."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nnrepro.runners import nudge
from nnrepro.runners.torch_models import tensors_in, to_numpy

_FIXED_RANGE = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1)}
"""Quantisers give these their whole range, however little of it the values use."""
_SHARING = {"cat", "stack", "copy", "clone", "to_copy", "unsafe_view", "where", "maximum", "minimum", "masked_fill"}
_SHARING |= {"eq", "ne", "lt", "le", "gt", "ge", "flip", "roll", "repeat", "index", "index_put", "index_select"}
_SHARING |= {"constant_pad_nd", "max_pool2d_with_indices", "avg_pool2d", "amax", "amin", "gather"}
"""These have one scale for their operands and their result, as views do. A small operand then gets a coarse step."""


def overwrite(tensor: torch.Tensor, array: Any) -> None:
    with contextlib.suppress(RuntimeError):  # an expanded tensor cannot be written to
        tensor.detach().copy_(torch.from_numpy(array.astype(np.float64)))


def _floats(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.numel()]


class Quantiser(TorchDispatchMode):
    """Storages are known by the order in which a run meets them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._bounds: dict[int, list[float]] = {}
        self._groups: dict[int, set[int]] = {}
        self._met: dict[int, tuple[int, torch.Tensor]] = {}
        self._rng: np.random.Generator | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op imports all of Dynamo

    def _number(self, tensor: torch.Tensor) -> int:
        return self._met.setdefault(tensor.untyped_storage().data_ptr(), (len(self._met), tensor))[0]

    def _visit(self, tensor: torch.Tensor, least: Iterable[float] = ()) -> None:
        number, array = self._number(tensor), to_numpy(tensor)
        if self._rng is None:
            self._bounds.setdefault(number, [0]).extend([float(array.min()), float(array.max()), *least])
            return
        bounds = [bound for other in self._groups.get(number, [number]) for bound in self._bounds.get(other, [])]
        overwrite(tensor, nudge.roughened(array, self._rng, max(bounds, default=0) - min(bounds, default=0)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__.strip("_")
        operands = [self._number(tensor) for tensor in _floats(args)]
        for tensor in [] if func.is_view else _floats(result):
            self._visit(tensor, _FIXED_RANGE.get(name, ()))
        if name in _SHARING and self._rng is None:
            members = [*operands, *map(self._number, _floats(result))]
            group = set(members).union(*(self._groups.get(number, ()) for number in members))
            self._groups.update(dict.fromkeys(group, group))
        return result

    def run(self, call: Callable[[], Any], given: Iterable[torch.Tensor], rng: np.random.Generator | None) -> Any:
        """`given` are the inputs and weights, which it moves too. With no `rng`, it only learns the ranges."""
        self._met, self._rng = {}, rng
        for tensor in _floats(list(given)):
            self._visit(tensor)
        with self:
            return call()
