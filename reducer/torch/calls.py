"""One PyTorch call as data: what is called, with which arguments, and how to run it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from nnrepro.compare import Array
from nnrepro.reducer.graph import Node, magnitude
from nnrepro.runners.torch_models import tensors_in

NAMESPACES: dict[str, Any] = {"torch": torch, "F": nn.functional, "nn": nn, "Tensor": torch.Tensor}
PLAIN_OPS = ("torch.relu", "torch.neg")
Place = tuple[Any, ...]


class Unprintable(Exception):
    """A call has an argument that source code cannot spell."""


@dataclass(frozen=True)
class Ref:
    """Stands for one of a node's inputs, or in `Call.result` for one of its outputs."""

    position: int


@dataclass(frozen=True, eq=False)
class Call:
    target: str
    """Such as "F.conv2d", "Tensor.view", "nn.Linear" or "torch.ops.aten.add.Tensor"."""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    result: Any = Ref(0)
    """The shape of what it returns; `None` if that is nothing new."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """For a layer, its constructor's arguments."""
    state: Mapping[str, Ref] = field(default_factory=dict)
    """For a layer, its parameters and buffers."""

    @property
    def is_layer(self) -> bool:
        return self.target.startswith("nn.")

    @property
    def name(self) -> str:
        parts = self.target.split(".")
        return parts[3] if self.target.startswith("torch.ops.") else parts[-1]

    def role(self, place: Place) -> str:
        """The name of the parameter at a place that `leaves` gives, as far as it can be known."""
        key = place[1]
        return (
            key
            if isinstance(key, str)
            else dict(enumerate(_parameters(self.target, self.name))).get(key, f"argument {key}")
        )

    def mapped(self, change: Callable[[Place, Any], Any]) -> "Call":
        parts = {
            part: map_leaves(getattr(self, part), change, (part,)) for part in ("args", "kwargs", "config", "state")
        }
        return replace(self, **parts)

    def leaves(self) -> Iterator[tuple[Place, Any]]:
        found: list[tuple[Place, Any]] = []
        self.mapped(lambda place, leaf: found.append((place, leaf)))
        return iter(found)


def map_leaves(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    if isinstance(value, slice):
        return slice(*map_leaves((value.start, value.stop, value.step), change, place))
    if isinstance(value, tuple | list):
        items = [map_leaves(item, change, (*place, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: map_leaves(item, change, (*place, key)) for key, item in value.items()}
    return change(place, value)


def literal(value: Any) -> Any:
    """A non-tensor argument in a form that can be printed."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.device):
        return str(value)
    if type(value) in (bool, int, float, complex, str, type(None), type(...)):
        return value
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return value
    raise Unprintable(f"an argument of type {type(value).__name__}")


def with_call(node: Node, call: Call) -> Node:
    """`node` with this call; inputs that the call no longer mentions are dropped."""
    leaves = [leaf for _, leaf in call.leaves()]
    used = sorted({leaf.position for leaf in leaves if isinstance(leaf, Ref)})
    if len(used) < len(node.inputs):
        moved = {old: new for new, old in enumerate(used)}
        call = call.mapped(lambda _, leaf: Ref(moved[leaf.position]) if isinstance(leaf, Ref) else leaf)
        node = replace(
            node,
            inputs=tuple(node.inputs[old] for old in used),
            writes=tuple(moved[old] for old in node.writes if old in moved),
            view_of=None if node.view_of is None else moved.get(node.view_of),
        )
    complexity = float(call.target not in PLAIN_OPS) + len(leaves) + len(call.kwargs)
    complexity += sum(magnitude(leaf) for leaf in leaves if type(leaf) is int)
    return replace(node, op=call.target.removeprefix("torch.ops."), call=call, complexity=complexity)


@functools.cache
def resolve(target: str) -> Callable[..., Any]:
    root, *path = target.split(".")
    found = functools.reduce(getattr, path, NAMESPACES[root])
    return found if callable(found) else found.__get__  # type: ignore[no-any-return]


@functools.cache
def _parameters(target: str, name: str) -> list[str]:
    with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
        if target.startswith("F.") and inspect.isfunction(resolve(target)):
            return list(inspect.signature(resolve(target)).parameters)
        packet = getattr(torch.ops.aten, name)
        return [argument.name for argument in getattr(packet, packet.overloads()[0])._schema.arguments]
    return []


def build_layer(call: Call, state: Mapping[str, torch.Tensor]) -> nn.Module:
    with torch.device("meta"):
        layer: nn.Module = resolve(call.target)(**call.config).eval()
    for name, blank in (*layer.named_parameters(), *layer.named_buffers()):
        value = state[name] if name != "num_batches_tracked" else torch.tensor(0)
        if value.shape != blank.shape:
            raise ValueError(f"{name} does not fit the layer")
        setattr(layer, name, nn.Parameter(value, requires_grad=False) if isinstance(blank, nn.Parameter) else value)
    return layer


def execute(call: Call, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run a call, and return the tensors that its `result` names."""
    bound = call.mapped(lambda _, leaf: inputs[leaf.position] if isinstance(leaf, Ref) else leaf)
    function = build_layer(call, bound.state) if call.is_layer else resolve(call.target)  # type: ignore[arg-type]
    result = function(*bound.args, **bound.kwargs)
    return [] if call.result is None else tensors_in(result)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """See `Source.order`."""
    if tensor.ndim == 4 and tensor.numel() > 1:
        _, channels, height, width = tensor.shape
        plain = torch.empty(tensor.shape, device="meta").stride()
        if plain != tensor.stride() == (height * width * channels, 1, width * channels, channels):
            return (0, 2, 3, 1)
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
    return () if tensor.is_contiguous() or order == tuple(range(tensor.ndim)) or 0 in tensor.stride() else order


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def to_tensor(array: Array, order: tuple[int, ...] = (), copy: bool = True) -> torch.Tensor:
    array = np.array(array, order="C", copy=True if copy or not array.flags.writeable else None)
    is_foreign = array.dtype.isbuiltin == 2
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}") if is_foreign else array).view(torch_dtype(array.dtype))
    if order == (0, 2, 3, 1):
        return tensor.to(memory_format=torch.channels_last)
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist()) if order else tensor
