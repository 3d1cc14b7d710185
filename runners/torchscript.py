"""TorchScript: trace, then freeze."""

from __future__ import annotations

from typing import Any

from nnrepro.runners.interface import Runner, stage


def compile_torch(module: Any, inputs: tuple[Any, ...]) -> Any:
    import torch

    if not isinstance(module, torch.jit.ScriptModule):
        module = torch.jit.trace(module, inputs, strict=False, check_trace=False)
    stage("compile")
    is_frozen = not hasattr(module, "training")
    return module if is_frozen else torch.jit.freeze(module.eval())


RUNNER = Runner(
    name="torchscript",
    distribution="torch",
    install="pip install torch",
    compile_torch=compile_torch,
    keeps_structure=True,
    takes_torchscript=True,
)
