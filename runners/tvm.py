"""Apache TVM (Relax) on LLVM."""

from __future__ import annotations

import os
from typing import Any, Callable

from nnrepro.runners.interface import NotApplicable, Runner, stage


def prepare(kind: str) -> None:
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # or importing tvm imports torch
    if kind == "torch":
        import tvm.relax.frontend.torch

        from nnrepro.runners.torch_export import import_exporter

        import_exporter()
    else:
        import tvm.relax.frontend.onnx  # noqa: F401


def _compile(module: Any, fuse: bool) -> Callable[[list[Any]], list[Any]]:
    import tvm
    from tvm import relax

    stage("compile")
    target = tvm.target.Target("llvm")
    pipeline = relax.get_default_pipeline(target) if fuse else "default"
    machine = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline=pipeline), tvm.cpu())
    return lambda arrays: _arrays(machine["main"](*[tvm.runtime.tensor(array) for array in arrays]))


def _arrays(result: Any) -> list[Any]:
    import numpy as np

    if hasattr(result, "numpy"):
        return [result.numpy()]
    # Shapes and sizes come back as Python objects, not as tensors.
    if isinstance(result, (int, float)) or type(result).__name__.startswith("Shape"):
        return [np.array(result, "float32" if isinstance(result, float) else "int64")]
    return [array for item in result if item is not None for array in _arrays(item)]


def compile_onnx(path: str, inputs: dict[str, Any], fuse: bool) -> Callable[..., Any]:
    import onnx
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(path)))
    run = _compile(module, fuse)
    return lambda inputs: run(list(inputs.values()))


def compile_torch(
    module: Any, inputs: tuple[Any, ...], decompose: bool, fuse: bool, frontend: str
) -> Callable[..., Any]:
    import torch
    from tvm.relax.frontend.torch import from_exported_program, from_fx

    from nnrepro.runners.torch_export import export
    from nnrepro.runners.torch_models import dtype_name, to_numpy

    if frontend == "fx":
        try:
            traced = torch.fx.symbolic_trace(module)
        except Exception as error:
            raise NotApplicable(f"torch.fx cannot trace the model: {error}") from error
        imported = from_fx(traced, [(tuple(tensor.shape), dtype_name(tensor)) for tensor in inputs])
    else:
        imported = from_exported_program(export(module, inputs), run_ep_decomposition=decompose)
    run = _compile(imported, fuse)
    return lambda *inputs: run([to_numpy(tensor) for tensor in inputs])


RUNNER = Runner(
    name="tvm",
    distribution="apache-tvm",
    modules=["tvm.relax"],
    install="pip install apache-tvm",
    requirements=lambda release: ["apache-tvm-ffi==0.1.12"] if release.startswith("0.25") else [],
    prepare=prepare,
    compile_onnx=compile_onnx,
    compile_torch=compile_torch,
    options={"decompose": [True, False], "fuse": [False, True], "frontend": ["export", "fx"]},
    refusals=[
        r"operators are not supported for frontend ONNX: ([^\n]+)",
        r"Unsupported function types \[([^\]]+)\]",
        r"Unsupported module type <class '([\w.]+)'>",
        r"Unsupported function target ([^\n]+)",
        r"^(Dynamic pads) are not supported yet",
        r"^(\w+ [^\n]*?) (?:is|are) not supported yet",
    ],
)
