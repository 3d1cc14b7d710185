"""A stand-in whose fault is known: eager PyTorch, but `neg` is wrong under one flag, variable or PyTorch setting."""

import os

from nnrepro.runners.interface import Runner


def compile_torch(module, inputs, flags):
    import torch

    is_on = flags.get("fast") or os.environ.get("ACME_FAST") or not torch.backends.mkldnn.enabled
    has_neg = any("neg" in str(node.target) for node in torch.fx.symbolic_trace(module).graph.nodes)
    return lambda *inputs: [module(*inputs).numpy() + (1 if is_on and has_neg else 0)]


RUNNER = Runner(
    name="acme",
    distribution="torch",
    install="pip install torch",
    on_pypi=False,
    compile_torch=compile_torch,
    variables=["ACME_"],
)
