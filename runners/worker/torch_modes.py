"""The state of PyTorch around a call: whether autograd and autocast are on."""

from __future__ import annotations

import contextlib
from typing import Iterator, NamedTuple

import torch

DEPEND_ON_TRAINING = ("Dropout", "AlphaDropout", "BatchNorm", "SyncBatchNorm", "RReLU")
"""A layer whose class has a name that starts with one of these gives other results in training mode."""


class Mode(NamedTuple):
    grad: bool = False
    autocast: str = ""
    """This is the dtype that the CPU's autocast converts to, such as "bfloat16". It is empty if autocast is off."""

    @classmethod
    def now(cls) -> Mode:
        if hasattr(torch, "get_autocast_dtype") and torch.is_autocast_enabled("cpu"):  # since torch 2.4
            return cls(torch.is_grad_enabled(), str(torch.get_autocast_dtype("cpu")).split(".")[1])
        return cls(torch.is_grad_enabled())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Set this mode, and afterwards put back the earlier one, whatever the code in between has set."""
        dtype = getattr(torch, self.autocast or "bfloat16")
        with torch.set_grad_enabled(self.grad), torch.autocast("cpu", dtype=dtype, enabled=bool(self.autocast)):
            yield
