"""`torch.export`, for the compilers that start from it."""

from __future__ import annotations

from typing import Any

from nnrepro.runners.interface import NotApplicable


def import_exporter() -> None:
    """Export imports these on first use, which would otherwise cost every check seconds."""
    import torch._dynamo
    import torch._inductor.inductor_prims
    import torch.export._trace  # noqa: F401


def export(module: Any, inputs: tuple[Any, ...]) -> Any:
    import torch

    try:
        return torch.export.export(module, inputs)
    except Exception as error:
        raise NotApplicable(f"torch.export fails on the model: {type(error).__name__}: {error}") from error
