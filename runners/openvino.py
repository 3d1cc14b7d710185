"""OpenVINO on the CPU, in float32."""

from __future__ import annotations

import sys
from typing import Any, Callable

from nnrepro.runners.interface import Runner, plainly, stage


def prepare(kind: str) -> None:
    # Importing openvino sends an event, unless its telemetry package fails to import.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    if kind == "torch":
        import openvino.frontend.pytorch.ts_decoder  # noqa: F401


def _compile(model: Any) -> Callable[[list[Any]], list[Any]]:
    import openvino as ov

    stage("compile")
    # Left alone, the CPU plugin computes in bfloat16 where the hardware has it.
    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda arrays: _arrays(compiled(_tensors(arrays)), compiled.outputs)


@plainly(lambda arrays: arrays)
def _tensors(arrays: list[Any]) -> list[Any]:
    import openvino as ov

    arrays = [array.astype(str) if array.dtype.kind == "O" else array for array in arrays]
    return [ov.Tensor(a.view("float16"), a.shape, ov.Type.bf16) if a.dtype.name == "bfloat16" else a for a in arrays]


@plainly(lambda results, ports: results.to_tuple())
def _arrays(results: Any, ports: list[Any]) -> list[Any]:
    arrays = list(results.to_tuple())
    for index, port in enumerate(ports):
        if port.get_element_type().get_type_name() == "bf16":
            import ml_dtypes

            arrays[index] = arrays[index].view(ml_dtypes.bfloat16)
    return arrays


def compile_onnx(path: str, inputs: dict[str, Any]) -> Callable[..., Any]:
    import openvino as ov

    model = ov.Core().read_model(path)
    # A port can have several names, and unused inputs have no port.
    names = [next(name for name in inputs if name in port.get_names()) for port in model.inputs]
    run = _compile(model)
    return lambda inputs: run([inputs[name] for name in names])


def compile_torch(module: Any, inputs: tuple[Any, ...], shapes: str) -> Callable[..., Any]:
    import openvino as ov

    from nnrepro.runners.torch_models import to_numpy

    static = [ov.PartialShape(list(tensor.shape)) for tensor in inputs] if shapes == "static" else None
    run = _compile(ov.convert_model(module, example_input=inputs, input=static))
    return lambda *inputs: run([to_numpy(tensor) for tensor in inputs])


RUNNER = Runner(
    name="openvino",
    distribution="openvino",
    install="pip install openvino",
    prepare=prepare,
    compile_onnx=compile_onnx,
    compile_torch=compile_torch,
    options={"shapes": ["static", "dynamic"]},
    refusals=[r"No conversion rule found for operations: ([^\n]+)", r"Translation for \S+ do(?:es)? not support (\w+)"],
    takes_torchscript=True,
    precision="float32",
)
