"""Calls `torch.export` for the compilers that start from it."""

from __future__ import annotations

from typing import Any, Callable

from nnrepro.runners.interface import NotApplicable, plainly

on_program: Callable[[Any], object] = id
"""It hears of each program with dynamic sizes."""


def import_exporter() -> None:
    """Import what `torch.export` imports on first use, which would otherwise cost every check seconds."""
    import torch._dynamo
    import torch._inductor.inductor_prims
    import torch.export._trace  # noqa: F401


@plainly(lambda program: program)
def _noted(program: Any) -> Any:
    on_program(program)
    return program


def dynamic_shapes(module: Any, inputs: tuple[Any, ...], dynamic_axes: Any, bounded: bool = False) -> Any:
    """Return `dynamic_axes` as `torch.export` takes them. It works out by itself which sizes belong together."""
    import torch

    shapes = torch.export.ShapesCollection()
    for tensor, axes in zip(inputs, dynamic_axes):
        limits = {axis: largest if bounded else None for axis, (_, _, largest) in axes.items()}
        shapes[tensor] = {axis: torch.export.Dim.DYNAMIC(max=largest) for axis, largest in limits.items()}
    return shapes.dynamic_shapes(module, inputs)


def keeping_ones_dynamic(inputs: tuple[Any, ...], dynamic_axes: Any) -> Any:
    """Return a context to export in. Without it, a dynamic size that is 1 in the example is fixed to 1."""
    import torch.fx.experimental._config

    is_one = any(tensor.shape[axis] < 2 for tensor, axes in zip(inputs, dynamic_axes) for axis in axes)
    return torch.fx.experimental._config.patch(backed_size_oblivious=is_one)  # type: ignore[attr-defined]


def export(module: Any, inputs: tuple[Any, ...], dynamic_axes: Any = (), bounded: bool = False) -> Any:
    """With `bounded`, each dynamic size gets its upper limit, for a compiler that plans its memory ahead."""
    import torch

    try:
        if dynamic_axes:
            shapes = dynamic_shapes(module, inputs, dynamic_axes, bounded)
            with keeping_ones_dynamic(inputs, dynamic_axes):
                return _noted(torch.export.export(module, inputs, dynamic_shapes=shapes))
        return torch.export.export(module, inputs)
    except Exception as error:
        raise NotApplicable(f"torch.export fails on the model: {type(error).__name__}: {error}") from error


def require_sizes(program: Any, calls: list[tuple[Any, ...]]) -> None:
    """Raise unless the program takes every call. It may hold for some sizes only, and compilers drop its guards."""
    module = program.module()
    for number, inputs in enumerate(calls[1:], 2):
        try:
            module(*(tensor.detach() for tensor in inputs))
        except Exception as error:
            raise NotApplicable(f"the program from torch.export does not take call {number}: {error}") from error
