"""`torch.compile` with Inductor, as one graph."""

from __future__ import annotations

import os
from typing import Any, Callable

from nnrepro.runners.interface import Fallback, Runner, Unavailable, plainly, stage


def prepare(kind: str) -> None:
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nnrepro", "inductor")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch._dynamo
    import torch._inductor.compile_fx
    from torch._inductor import codecache, cpu_vec_isa

    # Precompiled headers and the probes of the CPU are shared between checks; results never are.
    vars(codecache).update(_HEADER_DIR=os.path.join(cache, "headers"), _HEADER_LOCK_DIR=os.path.join(cache, "locks"))
    cpu_vec_isa.pick_vec_isa()
    torch._dynamo.config.suppress_errors = False


@plainly(lambda: None)
def _forget_results() -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("inductor")


def _on_gpu(compiled: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    def run(*inputs: Any) -> Any:
        moved = [tensor.cuda() for tensor in inputs]
        outputs = compiled(*moved)
        for tensor, after in zip(inputs, moved):
            if not torch.equal(tensor, after.cpu()):
                tensor.copy_(after)
        return outputs

    return run


def compile_torch(module: Any, inputs: tuple[Any, ...], device: str) -> Callable[..., Any]:
    import torch

    _forget_results()
    if device == "cuda":
        if not torch.cuda.is_available():
            raise Unavailable("device=cuda needs a GPU and a CUDA build of torch, and there is none here")
        torch.backends.cudnn.allow_tf32 = False
        module = module.cuda()
    run: Callable[..., Any] = torch.compile(module, backend="inductor", fullgraph=True, dynamic=False)
    if device == "cuda":
        run = _on_gpu(run)
    # The first call both compiles and runs.
    stage("compile")
    torch._dynamo.callback.on_compile_end(lambda *_: stage("run"))
    try:
        run(*inputs)
    except torch._dynamo.exc.TorchDynamoException as error:
        stage("compile")
        if isinstance(error, (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError)):
            raise Fallback("graph break: " + str(error).strip().splitlines()[0]) from None
        raise
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise Fallback("no graph reached Inductor")
    return run


RUNNER = Runner(
    name="inductor",
    distribution="torch",
    install="pip install torch, and a C++ compiler",
    prepare=prepare,
    compile_torch=compile_torch,
    options={"device": ["cpu", "cuda"]},
    keeps_structure=True,
)
