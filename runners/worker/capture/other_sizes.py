"""Makes a call at other sizes from what an export declares dynamic. Only such a call makes a check dynamic."""

from __future__ import annotations

import inspect
from typing import Any, Mapping

import torch


def _other_size(size: int, dim: Any) -> int:
    """Doubling keeps what divides a size. A derived dimension, such as `2 * n + 1`, follows its root."""
    if hasattr(dim, "root"):
        offset = dim.fn(0)
        return int(dim.fn(_other_size((size - offset) // (dim.fn(1) - offset), dim.root)))
    largest, smallest = getattr(dim, "max", None), getattr(dim, "min", None) or 1
    if largest is None or 2 * size <= largest:
        return 2 * size
    return int(largest) if size < largest else max(size - 1, int(smallest))


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or "STATIC" in repr(getattr(dim, "type", dim)))


def _resized(value: Any, declared: Any) -> Any:
    """Return `value` with other sizes, by repeating its contents. `declared` is nested as `value` is."""
    if not declared:
        return value
    if isinstance(value, torch.Tensor):
        resized = value.detach()
        for axis, dim in declared.items() if isinstance(declared, Mapping) else enumerate(declared):
            if _is_dynamic(dim) and (size := value.shape[axis]):
                resized = resized.index_select(axis, torch.arange(_other_size(size, dim), device=value.device) % size)
        return resized.requires_grad_(value.requires_grad)
    if isinstance(value, Mapping):
        return {key: _resized(item, declared.get(key)) for key, item in value.items()}
    items, layout = torch.utils._pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    if len(items) == 1 and items[0] is value:
        return value
    return torch.utils._pytree.tree_unflatten([_resized(*pair) for pair in zip(items, declared)], layout)


def by_dynamic_shapes(module: Any, args: Any, kwargs: Any, shapes: Any) -> tuple[Any, Any]:
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection
        shapes = shapes.dynamic_shapes(module, args, kwargs)
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    if not isinstance(shapes, Mapping):
        shapes = dict(zip(bound.arguments, shapes))
    for name, value in bound.arguments.items():
        is_rest = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        bound.arguments[name] = _resized(value, shapes.get(name, shapes if is_rest else None))
    return bound.args, bound.kwargs


def by_dynamic_axes(tensors: list[torch.Tensor], names: Any, axes: Mapping[str, Any]) -> list[torch.Tensor]:
    declared = [dict.fromkeys(axes.get(name, ()), "dynamic") for name in names]
    return [_resized(tensor, own) for tensor, own in zip(tensors, [*declared, *[None] * len(tensors)])]
