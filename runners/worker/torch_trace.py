"""Calls `torch.jit.trace` for the compilers that start from it."""

from __future__ import annotations

from typing import Any

from nnrepro.runners.interface import NotApplicable

RUN_REASON = r"^Traceback of TorchScript[\s\S]*?^\w+Error: (.+)"
"""TorchScript opens every error with one sentence and a traceback. This finds the runtime's reason after them."""


def trace(module: Any, inputs: tuple[Any, ...]) -> Any:
    import torch

    if isinstance(module, torch.jit.ScriptModule):
        return module
    try:
        return torch.jit.trace(module, tuple(tensor.clone() for tensor in inputs), strict=False, check_trace=False)
    except Exception as error:
        raise NotApplicable(f"torch.jit.trace fails on the model: {type(error).__name__}: {error}") from error
