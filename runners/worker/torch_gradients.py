"""The backward pass that `--backward` makes, on the reference and on the compiled model alike."""

from __future__ import annotations

from typing import Any

import torch


def cotangent(position: int, output: Any) -> Any:
    """Return the gradient that flows into an output. Ones would hide faults: through a softmax they give zeros."""
    steps = torch.arange(position, position + output.numel(), dtype=torch.float64)
    return (0.5 + steps.cos()).reshape(output.shape).to(output)


def gradients(outputs: list[Any], leaves: list[Any]) -> list[Any]:
    """Return the gradient of each leaf. It is zero where no output depends on the leaf."""
    weights = {position: cotangent(position, y) for position, y in enumerate(outputs) if y.requires_grad}
    found = torch.autograd.grad([outputs[i] for i in weights], leaves, list(weights.values()), allow_unused=True)
    return [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(leaves, found)]
