"""Qualcomm's compiler for Hexagon NPUs (QNN's HTP back end) and its emulator, through ONNX Runtime."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from nnrepro.runners.interface import (
    DEVICE,
    SIMULATOR,
    IssueForm,
    Runner,
    Unavailable,
    computes_in,
    left_to_host,
    name_nodes_on_host,
    note,
    plainly,
    refuse_fallback,
    release_numbers,
    simulated_by,
    stage,
)
from nnrepro.runners.onnxruntime import RUNNER as ONNXRUNTIME
from nnrepro.runners.onnxruntime import SECTIONS
from nnrepro.runners.qnn.approximations import APPROXIMATIONS
from nnrepro.runners.qnn.fallbacks import refused_nodes
from nnrepro.runners.qnn.options import IS_EMULATED, OPTIONS, arguments, chip, precision
from nnrepro.runners.qnn.passes import PASSES
from nnrepro.runners.qnn.quantising import quantise
from nnrepro.runners.worker.flags import is_named_in
from nnrepro.runners.worker.onnx_models import is_quantised, with_fixed_shapes


def prepare(kind: str) -> None:
    import onnxruntime.quantization.execution_providers.qnn  # noqa: F401
    import onnxruntime_qnn  # noqa: F401

    ONNXRUNTIME.prepare(kind)


@plainly(lambda on_cpu, parts: on_cpu)
def _to_blame(on_cpu: list[str], parts: list[Any]) -> Iterable[str]:
    if not parts:
        return ["the whole graph"]  # it was folded into constants
    # The quantisers around an operator go wherever it goes.
    return set(on_cpu) - {"QuantizeLinear", "DequantizeLinear"} or on_cpu


@plainly(lambda settings: None)
def _require_known(settings: list[str]) -> None:
    import onnxruntime_qnn as qnn

    for key in settings:
        if not is_named_in(qnn.get_library_path(), key):
            raise Unavailable(f"QNN's provider has no option {key!r}; see its documentation for the names")


@plainly(lambda parts: None)
def _require_npu(parts: list[Any]) -> None:
    """With nothing on the NPU, a run would show only what ONNX Runtime's own kernels do."""
    if all(part.ep_name == "CPUExecutionProvider" for part in parts):
        refuse_fallback(_to_blame([node.op_type for part in parts for node in part.get_nodes()], parts))


def _affinity_file(ops_on_cpu: list[str]) -> str:
    import json

    text = json.dumps({"op_type": dict.fromkeys(ops_on_cpu, "cpu")})
    note(f"flag.ops_on_cpu stands for the provider's option op_affinity, which names a file that holds {text}")
    with open("affinity.json", "w") as file:
        file.write(text)
    return "affinity.json"


def compile_onnx(
    path: str,
    inputs: dict[str, Any],
    samples: list[dict[str, Any]],
    settings: dict[str, str],
    ops_on_cpu: list[str],
    quantises: bool,
    quantiser: dict[str, Any],
    notes: str,
) -> Callable[..., Any]:
    import onnx
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    note(notes)
    _require_known([*settings, *(["op_affinity"] if ops_on_cpu else [])])
    model = with_fixed_shapes(path, inputs)
    onnx.save(model, "fixed.onnx")
    if quantises and is_quantised(model):
        note("the model is quantised already, so it keeps its own scales and was not calibrated")
        computes_in("float16")
    elif quantises:
        quantise("fixed.onnx", samples, quantiser)
    stage("compile")
    ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
    provider = {"backend_path": qnn.get_qnn_htp_path(), **settings}
    if ops_on_cpu:
        provider["op_affinity"] = _affinity_file(ops_on_cpu)
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices, provider)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession("fixed.onnx", options, enable_fallback=False)
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [node.op_type for part in parts if part.ep_name == "CPUExecutionProvider" for node in part.get_nodes()]
    name_nodes_on_host(refused_nodes("fixed.onnx", devices, provider, _to_blame(on_cpu, parts)) if on_cpu else [])
    left_to_host(_to_blame(on_cpu, parts))
    _require_npu(parts)
    simulated_by("QNN's HTP emulator" if IS_EMULATED else "")
    return lambda inputs: session.run(None, inputs)


RUNNER = Runner(
    name="qnn",
    distribution="onnxruntime-qnn",
    install="-c qnn==2.7.0, which installs onnxruntime-qnn apart",
    licence="MIT; the QNN libraries in it are under Qualcomm's own licence",
    # Newer releases of ONNX Runtime reject the provider of 2.3.
    requirements=lambda release: ["onnxruntime<1.25"] if release_numbers(release) < [2, 4] else [],
    prepare=prepare,
    compile_onnx=compile_onnx,
    fixes_shapes=True,
    finer_flag="finer_tensors",
    host_flag="ops_on_cpu",
    options=OPTIONS,
    arguments=arguments,
    precision=precision,
    host="onnxruntime",
    reason_in_log={"compile": r"\[E:onnxruntime:, qnn_model_wrapper\S+ \w+\] (Failed to create tensor|.+)"},
    error_in_log=r"\[E:onnxruntime:[^\]]*\] (.+)",
    refusals=ONNXRUNTIME.refusals,
    runs_on=lambda options: SIMULATOR if IS_EMULATED else DEVICE,
    variables=["ORT_", "QNN_"],
    passes=PASSES,
    approximations=lambda options: APPROXIMATIONS,
    chip=chip,
    issue_form=IssueForm(
        "onnxruntime/onnxruntime-qnn",
        {**SECTIONS, "Execution Provider Library Version": "{release}"},
        versions={"QNN SDK": "onnxruntime_qnn.build_and_package_info:qnn_version"},
    ),
)
