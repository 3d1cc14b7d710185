"""PyTorch's ONNX exporters. ONNX Runtime, with optimisations off, runs what they write."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from nnrepro.runners.interface import Runner, Unsupported, plainly, stage

OPSET = 18


def prepare(kind: str) -> None:
    import onnxruntime  # noqa: F401

    with contextlib.suppress(ImportError):  # old releases have only the legacy exporter
        from nnrepro.runners.torch_export import import_exporter

        import_exporter()
        import onnxscript.function_libs.torch_lib.ops
        import onnxscript.optimizer  # noqa: F401
        import torch.onnx._internal.exporter._compat  # noqa: F401


@plainly(lambda dynamo: {"dynamo": dynamo, "opset_version": OPSET})
def _flags(dynamo: bool) -> dict[str, Any]:
    import inspect

    import torch

    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        return {"dynamo": dynamo, "opset_version": OPSET}
    if dynamo:
        raise Unsupported("dynamo=true")
    return {"opset_version": 13}


def compile_torch(module: Any, inputs: tuple[Any, ...], dynamo: bool, path: str = "model.onnx") -> Callable[..., Any]:
    import onnxruntime as ort
    import torch

    from nnrepro.runners.onnxruntime import run_session
    from nnrepro.runners.torch_models import to_numpy

    names = [f"input_{position}" for position in range(len(inputs))]
    stage("compile")
    torch.onnx.export(module, inputs, path, input_names=names, verbose=False, **_flags(dynamo))
    stage("run")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # The legacy exporter drops unused inputs, and either may add a suffix to a mutated one's name.
    positions = {port.name: input_position(port.name) for port in session.get_inputs()}
    return lambda *inputs: run_session(session, {name: to_numpy(inputs[i]) for name, i in positions.items()})


def input_position(name: str) -> int:
    return int(name.replace(".", "_").split("_")[1])


RUNNER = Runner(
    name="torch-onnx",
    distribution="torch",
    install="pip install torch onnxscript onnxruntime",
    prepare=prepare,
    compile_torch=compile_torch,
    options={"dynamo": [True, False]},
    refusals=[
        r"No ONNX function found for <OpOverload\(op='([\w.]+)'",
        r"Exporting the operator '?([\w:]+)'? to ONNX opset version \d+ is not supported",
        r"Could not find an implementation for (\w+)",
    ],
)
