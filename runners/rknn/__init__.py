"""Rockchip's RKNN-Toolkit2 for the RK3588's NPU, and its simulator."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Callable

from nnrepro.runners.interface import (
    DEVICE,
    SIMULATOR,
    IssueForm,
    NotApplicable,
    Runner,
    Setup,
    Unavailable,
    computes_in,
    left_to_host,
    name_nodes_on_host,
    note,
    plainly,
    quantised,
    simulated_by,
    stage,
)
from nnrepro.runners.rknn.approximations import APPROXIMATIONS
from nnrepro.runners.rknn.device import board_variable, on_board
from nnrepro.runners.rknn.hybrid import hybrid_build
from nnrepro.runners.rknn.options import OPTIONS, arguments, board, chip, precision
from nnrepro.runners.rknn.passes import PASSES
from nnrepro.runners.rknn.reading import integer_types, layers_on_cpu, quantisation
from nnrepro.runners.worker.litert_models import READER, has_scales, input_ports, output_ports
from nnrepro.runners.worker.onnx_models import is_quantised, with_fixed_shapes


def prepare(kind: str) -> None:
    os.environ["TQDM_DISABLE"] = "1"  # a progress bar would run into the line of an error
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the toolkit runs ONNX Runtime, in a repro script too
    import rknn.api  # noqa: F401

    if kind == "litert":
        import tensorflow  # noqa: F401  without it, `load_tflite` only warns


def _reason(error: ValueError) -> str:
    """The toolkit raises every error with its traceback as the text. Keep the innermost function, and what it said."""
    functions = re.findall(r", in rknn\.api\.(?!rknn_log)[\w.]*\.(\w+)$", str(error), re.M)
    said = re.split(r"^  File .*\n(?:    .*\n)*", str(error), flags=re.M)[-1]
    return f"{''.join(functions[-1:])}: {' '.join(said.replace('ValueError: ', '').split())}"


@plainly(lambda: open("build.log").read())  # noqa: SIM115
def _build_log() -> str:
    """Return what the native compiler printed. From here on, what it prints goes to the log again."""
    os.dup2(2, 1)
    log = Path("build.log").read_text(errors="replace")
    print(log, flush=True)
    if "rknn::" not in log:
        raise RuntimeError("the build gave no model:")  # the toolkit only logs some errors, and returns -1
    if not re.search(r"^D RKNN: \[\S+\] \d+ +\w+ +\w+ +[NCG]PU ", log, re.M):
        raise NotApplicable("RKNN-Toolkit2 did not list the layers of this build, so a fallback could not be seen")
    return log


@plainly(lambda toolkit, inputs: None)
def _kept_inputs(toolkit: Any, inputs: dict[str, Any]) -> list[str]:
    """The toolkit has dropped the inputs that nothing reads."""
    return [port.name for port in toolkit.rknn_base.ir.model.graph.input if port.name in inputs]


@plainly(lambda inputs, names: list(inputs.values()))
def _given(inputs: dict[str, Any], names: list[str]) -> list[Any]:
    """The toolkit takes no scalars, and every floating-point type as float32."""
    arrays = [inputs[name] for name in names]
    if not all(array.ndim for array in arrays):
        raise NotApplicable("RKNN-Toolkit2's Python API cannot pass a scalar input")
    return [array.astype("float32") if array.dtype.kind == "f" else array for array in arrays]


@plainly(lambda outputs, model: outputs)
def _as_declared(outputs: list[Any] | None, model: Any) -> list[Any]:
    """The simulator returns every floating-point type as float32."""
    import onnx

    if outputs is None:
        raise RuntimeError("inference gave nothing:")
    if len(outputs) < len(model.graph.output):
        raise NotApplicable("the model compiles, but RKNN-Toolkit2 leaves out outputs that are constants or inputs")
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type) for port in model.graph.output]
    return [array.astype(dtype) if dtype.kind == "f" else array for array, dtype in zip(outputs, dtypes)]


@plainly(lambda toolkit, settings, model: toolkit.config(**settings))
def _configure(toolkit: Any, settings: dict[str, Any], model: Any) -> None:
    """What `config` refuses is a fault of the options, whatever the model."""
    if model and "op_target" in settings:  # the toolkit refuses a type of op that the model lacks, as a piece may
        import onnx

        lacking = {schema.name for schema in onnx.defs.get_all_schemas()} - {node.op_type for node in model.graph.node}
        kept = {key: target for key, target in settings["op_target"].items() if key not in lacking}
        settings = {**settings, "op_target": kept}
    try:
        toolkit.config(**settings)
    except ValueError as error:
        said = re.sub(r"^config: (?:.*\]\. )?", "", _reason(error))
        advice = "; for 16 bits, try precision=w16a16" if "'w8a16' not support" in said else ""
        raise Unavailable(f"RKNN-Toolkit2 refuses these options: {said}{advice}") from None


def _write_dataset(samples: list[list[Any]]) -> None:
    import numpy as np

    with open("dataset.txt", "w") as dataset:
        for number, arrays in enumerate(samples):
            for index, array in enumerate(arrays):
                np.save(f"sample{number}_{index}.npy", array)
            print(*(f"sample{number}_{index}.npy" for index in range(len(arrays))), file=dataset)


def _layers(log: str) -> list[tuple[str, str]]:
    """List each layer with where it runs. Those for inputs, outputs and Reshape only pass data on."""
    return re.findall(r"\] \d+ +(?!\w+putOperator|Reshape )(\w+) +\w+ +([NCG]PU) ", log)


def _outputs_of(answer: list[Any] | str) -> list[Any]:
    if isinstance(answer, str):  # the board has refused the model
        raise RuntimeError(answer)
    return answer


def compile_onnx(
    path: str,
    inputs: dict[str, Any],
    samples: list[dict[str, Any]],
    settings: dict[str, Any],
    quantises: bool,
    board_chip: str,
    runs: bool,
    notes: str,
    finer: list[str],
) -> Callable[..., Any] | None:
    import onnx
    from rknn.api import RKNN

    note(notes)
    model = with_fixed_shapes(path, inputs)
    onnx.save(model, "fixed.onnx")
    toolkit = RKNN(verbose=True)
    if is_quantised(model):  # level 3 would change its scales
        note("the model is quantised already, so it keeps its own scales and was not calibrated" if quantises else "")
        computes_in("float16")
        _configure(toolkit, {"optimization_level": 2, **settings}, model)
    else:
        _configure(toolkit, settings, model)
    try:
        toolkit.load_onnx("fixed.onnx")
        names = _kept_inputs(toolkit, inputs)
        stage("compile")
        # Only what the native compiler prints says where each layer runs.
        os.dup2(os.open("build.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        if quantises and not is_quantised(model):
            _write_dataset([_given(sample, names) for sample in samples])
            if finer:
                toolkit = hybrid_build(toolkit, "fixed.onnx", samples, finer)
            else:
                toolkit.build(do_quantization=True, dataset="dataset.txt")
        else:
            toolkit.build(do_quantization=False)
        toolkit.export_rknn("model.rknn")
    except ValueError as error:
        if "in dataset.txt not match input num" in str(error):
            raise NotApplicable("RKNN-Toolkit2 drops an input, and does not say which to calibrate on") from None
        raise ValueError(_reason(error)) from None
    layers = _layers(_build_log())
    left_to_host([name for name, target in layers if target != "NPU"] if layers else ["the whole graph"])
    name_nodes_on_host(layers_on_cpu(Path("build.log").read_text(errors="replace")))
    if not runs:
        return None
    if quantises and not is_quantised(model):
        quantised(**quantisation(toolkit, "fixed.onnx", samples, inputs, finer))

    def run(inputs: dict[str, Any]) -> list[Any]:
        arrays = _given(inputs, names)
        if board_chip:
            return _as_declared(_outputs_of(on_board(toolkit, board_chip, arrays, "nchw")), model)
        simulated_by("RKNN-Toolkit2's simulator")
        try:
            toolkit.init_runtime()
            return _as_declared(toolkit.inference(arrays, data_format=["nchw"] * len(arrays)), model)
        except ValueError as error:
            raise ValueError(_reason(error)) from None

    return run


@plainly(lambda path, inputs: list(inputs.values()))
def _litert_inputs(path: str, inputs: dict[str, Any]) -> list[Any]:
    by_tensor = {port.name: array for port, array in zip(input_ports(path), inputs.values())}
    return _given(by_tensor, [port.name for port in input_ports(path) if port.is_read])


@plainly(lambda outputs, path: outputs)
def _litert_outputs(outputs: list[Any] | None, path: str) -> list[Any]:
    if outputs is None:
        raise RuntimeError("inference gave nothing:")
    if len(outputs) < len(output_ports(path)):
        raise NotApplicable("the model compiles, but RKNN-Toolkit2 leaves out outputs that are constants or inputs")
    pairs = zip(outputs, output_ports(path))
    return [array.astype(port.dtype) if port.dtype.startswith("float") else array for array, port in pairs]


def compile_litert(
    path: str,
    inputs: dict[str, Any],
    settings: dict[str, Any],
    quantises: bool,
    board_chip: str,
    runs: bool,
    notes: str,
    finer: list[str],
) -> Callable[..., Any] | None:
    """The toolkit takes the inputs of a .tflite as they are, but those to calibrate on with their channels first."""
    from rknn.api import RKNN

    note(notes)
    if finer:
        raise Unavailable("flag.finer_tensors is for ONNX models")
    toolkit = RKNN(verbose=True)
    if has_scales(path):  # level 3 would change its scales
        note("the model is quantised already, so it keeps its own scales and was not calibrated" if quantises else "")
        computes_in("float16")
        _configure(toolkit, {"optimization_level": 2, **settings}, None)
    else:
        _configure(toolkit, settings, None)
    try:
        toolkit.load_tflite(path)
        stage("compile")
        os.dup2(os.open("build.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        if quantises and not has_scales(path):
            arrays = _litert_inputs(path, inputs)
            _write_dataset([[array.transpose(0, 3, 1, 2) if array.ndim == 4 else array for array in arrays]])
            toolkit.build(do_quantization=True, dataset="dataset.txt")
            quantised(**integer_types(toolkit))
        else:
            toolkit.build(do_quantization=False)
        toolkit.export_rknn("model.rknn")
    except ValueError as error:
        raise ValueError(_reason(error)) from None
    layers = _layers(_build_log())
    left_to_host([name for name, target in layers if target != "NPU"] if layers else ["the whole graph"])
    name_nodes_on_host(layers_on_cpu(Path("build.log").read_text(errors="replace")))
    if not runs:
        return None

    def run(inputs: dict[str, Any]) -> list[Any]:
        arrays = _litert_inputs(path, inputs)
        if board_chip:
            return _litert_outputs(_outputs_of(on_board(toolkit, board_chip, arrays, "nhwc")), path)
        simulated_by("RKNN-Toolkit2's simulator")
        try:
            toolkit.init_runtime()
            return _litert_outputs(toolkit.inference(arrays), path)
        except ValueError as error:
            raise ValueError(_reason(error)) from None

    return run


# Its own metadata asks for an old torch, which would bring CUDA, and for an OpenCV that needs a display's libraries.
DEPENDENCIES = [
    *(
        "numpy<=1.26.4",
        "onnx>=1.16.1,<=1.18.0",
        "protobuf>=4.21.6,<=4.25.4",
        "setuptools<80",
        "onnxruntime==1.26.0",  # its build runs this, so signatures quote its messages
        "ml-dtypes",
    ),
    *("psutil", "ruamel.yaml", "scipy", "tqdm", "opencv-python-headless", "fast-histogram", "torch"),
]

NATIVE_ERROR = r"^E RKNN: \[\S+\] (?!Unkown op target: 0)(.+)"
"""Good builds print the one that is left out, too."""

RUNNER = Runner(
    name="rknn",
    distribution="rknn-toolkit2",
    install="-c rknn==2.5.0, which installs rknn-toolkit2 apart, since it needs an older NumPy",
    licence="Rockchip's RKNN SDK License",
    setup=lambda release, options: Setup(
        pythons=["3.12", "3.11"], packages=DEPENDENCIES, without_dependencies=[f"rknn-toolkit2=={release}"]
    ),
    prepare=prepare,
    compile_onnx=compile_onnx,
    compiles={"litert": compile_litert},
    extras_for={"litert": ["tensorflow-cpu==2.14.0", "ml-dtypes==0.2.0", READER]},
    fixes_shapes=True,
    finer_flag="finer_tensors",
    host_flag="ops_on_cpu",
    options=OPTIONS,
    arguments=arguments,
    precision=precision,
    reason_in_log={"compile": r"^E build: (.+not support.+)", "run": r"^E inference: (Unsupport inputs.+)"},
    abort_in_log=NATIVE_ERROR,
    error_in_log=NATIVE_ERROR,
    refusals=[
        r"The Op of '(\w+)' is not supported",
        r"Unsupport onnx (opset)",
        r"Unsupport inputs\[\d+\]\.dtype: (\w+)",
        r"The input \d+ of (\w+)\(.*?\) need to be constant",
        r"The (input shape) .* is not support",
        r'In Node, \(".*?", TFL_(\w+), ',
        r"make_sure failure: Only (\w+)=\w+ supported",
        r"Found (Random) node",
        r"The (\w+)\(.*?\) will cause the graph to be a dynamic graph",
        r"Not Support (Dtype): \d+",
        r"All outputs .* of model are (constants)",
    ],
    runs_on=lambda options: DEVICE if board(options) else SIMULATOR,
    board=board,
    programs=board_variable,
    variables=["RKNN_"],
    passes=PASSES,
    approximations=lambda options: APPROXIMATIONS,
    warning_in_log=r"^W .+(?:\n(?![DIWE] |Traceback).+)*",
    chip=chip,
    issue_form=IssueForm("airockchip/rknn-toolkit2"),
)
