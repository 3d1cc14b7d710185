"""Kendryte's nncase for the K230's KPU, and its simulator."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Any, Callable

from nnrepro.runners.interface import (
    QUANTISED,
    SIMULATOR,
    IssueForm,
    NotApplicable,
    Passes,
    Program,
    Runner,
    Setup,
    left_to_host,
    note,
    plainly,
    quantised,
    release_numbers,
    simulated_by,
    stage,
)
from nnrepro.runners.nncase.approximations import APPROXIMATIONS
from nnrepro.runners.nncase.options import OPTIONS, arguments
from nnrepro.runners.worker.flags import require_among
from nnrepro.runners.worker.litert_models import READER, has_scales
from nnrepro.runners.worker.onnx_models import (
    CLIPPED_SHARE,
    computes_constants,
    is_one_op,
    is_only_sample,
    is_quantised,
    needs_calibration,
    sampled_ranges,
    with_fixed_shapes,
)

_FOR_SPEED = {
    "DOTNET_EnableWriteXorExecute": "0",  # or each method that is compiled maps its pages twice
    "DOTNET_TC_CallCountThreshold": "2000",  # only the hottest methods are compiled again; numbers are hexadecimal
    "DOTNET_TC_BackgroundWorkerTimeoutMs": "0",
    "DOTNET_GCgen0size": "2000000",
    "DOTNET_gcConcurrent": "0",
    "DOTNET_EnableDiagnostics": "0",
    "SOLVE_PROCESSOR_COUNT": "8",
}
"""Most of a first check is .NET compiling nncase itself, and .NET's own settings nearly halve that.

The last is for the solver that picks among nncase's rewrites. It gets half the cores unless it is told, and with one
thread it has one strategy: it then takes its whole limit of 120 s for a model that eight threads solve in seconds.
"""


@plainly(lambda: None)
def _speed_up() -> None:
    os.environ.update({**_FOR_SPEED, **os.environ})


def prepare(kind: str) -> None:
    """Import all but nncase itself, which starts .NET and its threads."""
    import onnx  # noqa: F401

    _speed_up()


@plainly(lambda model: not is_one_op(model))
def _reads_listing(model: Any) -> bool:
    """A check always does. A script for one op need not: if the program has anything for the KPU, it is that op."""
    return True


def _on_cpu(kmodel: bytes) -> list[str]:
    """Read the last listing of the program. Its calls are of the KPU's fusions, or else of operators for the CPU."""
    if b"k230" not in kmodel:
        return ["the whole graph"]
    (listing,) = Path("dump").glob("*_TargetDependentAfterQuantPass/main.il")
    calls = re.findall(r"^ +%\d+ = ([A-Z]\w*)\((?:\w+Op\.(\w+))?", listing.read_text(), re.M)
    # Some calls only name data anew, and cost nothing on any processor.
    return [kind or name for name, kind in calls if name not in ("Reshape", "GetItem")]


@plainly(lambda inputs, model: inputs)
def _names(inputs: dict[str, Any], model: Any) -> list[str]:
    return [port.name for port in model.graph.input if port.name in inputs]


def _simplified(model: Any) -> Any:
    """Kendryte's scripts run onnxsim first. Without it, nncase takes minutes over an exporter's sums on shapes."""
    import onnxsim

    try:
        simple = onnxsim.simplify(model)[0]
    except Exception as error:
        raise NotApplicable(f"onnxsim fails before nncase is reached: {error}") from error
    # nncase aborts on an output that has become a weight, which the user's model does not have.
    computed = {name for node in simple.graph.node for name in node.output}
    if not computed.issuperset(port.name for port in simple.graph.output):
        return model
    note("the model computes constants, so onnxsim simplified it first, as in Kendryte's own scripts")
    return simple


def _quantisation(calibration: Any, path: str, samples: list[dict[str, Any]], inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `quantised`."""
    return {
        # Its int16 was measured to run from -2047 to 2047, so a tensor of one sign has 11 bits.
        "activation_bits": 11 if calibration.quant_type == "int16" else 8,
        "weight_bits": 12 if calibration.w_quant_type == "int16" else 8,
        "per_channel": True,
        "ranges": None if is_only_sample(inputs, samples) else sampled_ranges(path, samples),
        "outliers": 0 if calibration.calibrate_method == "NoClip" else CLIPPED_SHARE,
        "least_range": 0.02,  # `FixupRange` in its QuantUtility.cs widens a range to 0.01, or to -0.01 to 0.01
    }


def _fused(model: Any, kmodel: bytes) -> list[str]:
    """Return the tensors inside each layer norm that is written out, if the CPU runs those as one op."""
    if is_one_op(model) or "LayerNorm" not in _on_cpu(kmodel):
        return []
    readers = {(name, node.op_type): node.output[0] for node in model.graph.node for name in node.input}
    inside: list[str] = []
    root = ("ReduceMean", "Add", "Sqrt", "Div", "Mul")
    for first, *others in (("ReduceMean", "Sub", "Pow", *root), ("Pow", *root)):  # the second is an RMS norm
        for node in model.graph.node:
            chain = list(node.output[:1]) if node.op_type == first else []
            for op in others:
                chain = [*chain, readers[chain[-1], op]] if chain and (chain[-1], op) in readers else []
            inside += chain
    return inside


def _set_flags(flags: dict[str, Any], options: Any, calibration: Any) -> None:
    ours = {"target", "dump_ir", "dump_dir", "samples_count", "cali_data"}
    require_among(flags, {*vars(options), *vars(calibration)} - ours, "nncase")
    for key, value in flags.items():
        setattr(options if hasattr(options, key) else calibration, key, value)


def compile_onnx(
    path: str,
    inputs: dict[str, Any],
    samples: list[dict[str, Any]],
    method: str,
    flags: dict[str, Any],
    runs: bool,
    notes: str,
) -> Callable[..., Any] | None:
    import nncase

    note(notes)
    model = with_fixed_shapes(path, inputs)
    if computes_constants(model):
        model = _simplified(model)
    # The simulator is a program in site-packages.
    os.environ["PATH"] += os.pathsep + os.path.dirname(nncase.__path__[0])
    options = nncase.CompileOptions()
    options.target = "k230"
    if _reads_listing(model):
        import _nncase

        # A listing after each stage is enough. That after each pass is slow, and aborts on some ops, such as Erf.
        _nncase.DumpFlags.PassIR = _nncase.DumpFlags.Compile
        options.dump_ir, options.dump_dir = True, "./dump"
    calibration = nncase.PTQTensorOptions()
    calibration.samples_count = len(samples)
    calibration.calibrate_method = method
    if flags:
        _set_flags(flags, options, calibration)
    compiler = nncase.Compiler(options)
    compiler.import_onnx(model.SerializeToString(), nncase.ImportOptions())
    stage("compile")
    if needs_calibration(model):
        note(
            "only a calibrated model reaches the KPU, so nncase quantised this one anew" if is_quantised(model) else ""
        )
        calibration.set_tensor_data([[sample[name] for sample in samples] for name in _names(inputs, model)])
        compiler.use_ptq(calibration)
    compiler.compile()
    kmodel = compiler.gencode_tobytes()
    if _reads_listing(model):
        left_to_host(_on_cpu(kmodel))
    else:
        left_to_host([] if b"k230" in kmodel else ["the whole graph"])
    if not runs:
        return None
    quantised(**_quantisation(calibration, path, samples, inputs), fused=_fused(model, kmodel))

    def run(inputs: dict[str, Any]) -> list[Any]:
        simulated_by("nncase's K230 simulator")
        simulator = nncase.Simulator()
        simulator.load_model(kmodel)
        for index, name in enumerate(_names(inputs, model)):
            simulator.set_input_tensor(index, nncase.RuntimeTensor.from_numpy(inputs[name]))
        simulator.run()
        return [simulator.get_output_tensor(index).to_numpy() for index in range(simulator.outputs_size)]

    return run


def compile_litert(
    path: str, inputs: dict[str, Any], method: str, flags: dict[str, Any], runs: bool, notes: str
) -> Callable[..., Any] | None:
    if has_scales(path):  # https://github.com/kendryte/nncase/issues/821
        raise NotApplicable("nncase takes only float LiteRT models, which it quantises itself; give it that model")
    import _nncase
    import nncase

    note(notes)
    os.environ["PATH"] += os.pathsep + os.path.dirname(nncase.__path__[0])
    options, calibration = nncase.CompileOptions(), nncase.PTQTensorOptions()
    _nncase.DumpFlags.PassIR = _nncase.DumpFlags.Compile
    options.target, options.dump_ir, options.dump_dir = "k230", True, "./dump"
    calibration.samples_count, calibration.calibrate_method = 1, method
    if flags:
        _set_flags(flags, options, calibration)
    compiler = nncase.Compiler(options)
    compiler.import_tflite(Path(path).read_bytes(), nncase.ImportOptions())
    stage("compile")
    if inputs:
        calibration.set_tensor_data([[array] for array in inputs.values()])
        compiler.use_ptq(calibration)
    compiler.compile()
    kmodel = compiler.gencode_tobytes()
    left_to_host(_on_cpu(kmodel))
    if not runs:
        return None
    quantised(**_quantisation(calibration, path, [inputs], inputs))

    def run(inputs: dict[str, Any]) -> list[Any]:
        simulated_by("nncase's K230 simulator")
        simulator = nncase.Simulator()
        simulator.load_model(kmodel)
        for index, array in enumerate(inputs.values()):
            simulator.set_input_tensor(index, nncase.RuntimeTensor.from_numpy(array))
        simulator.run()
        return [simulator.get_output_tensor(index).to_numpy() for index in range(simulator.outputs_size)]

    return run


ONNXSIM = "onnxsim==0.8.1"
"""It is pinned because it decides which model nncase gets."""


def _setup(release: str, options: Any) -> Setup:
    if release_numbers(release) < [2, 10]:
        return Setup(pythons=["3.10"], extras=["onnx", "onnxruntime", ONNXSIM])
    return Setup(extras=[ONNXSIM])


def _has_dotnet() -> bool:
    root = os.environ.get("DOTNET_ROOT")
    return bool(root and glob.glob(f"{glob.escape(root)}/shared/Microsoft.NETCore.App/7.*"))


def _pass_in_log(log: str) -> str:
    """Return the innermost rewrite rule or pass on the stack of a .NET exception."""
    found = re.search(r"^ +at Nncase\.[\w.]*\.(\w+)\.(?:GetReplace|RunCoreAsync)\(", log, re.M)
    return found[1] if found else ""


ABORT = (
    r"^(?:Unhandled exception\.| ---> (?:\(Inner Exception #\d+\))?|Process terminated\.|  what\(\): )"
    r" ?(?:System\.)?(.+(?:\n +at [\w.]+)?)"
)
"""Any exception in .NET or C++ aborts the process, as does a failed assertion. The last one logged is the innermost."""

SECTIONS = {
    "Describe the bug": "{failure} {log}",
    "To Reproduce": "{how}",
    "Expected behavior": "{expected}",
    "Origin model and code": "{script}",
    "Environment": "{environment}",
    "Additional context": "{context}",
}

RUNNER = Runner(
    name="nncase",
    distribution="nncase",
    needs=["nncase-kpu"],
    install="-c nncase==2.11.0, which installs it apart, with the .NET runtime",
    licence="Apache-2.0",
    requirements=lambda release: [f"nncase-kpu=={release}"],
    setup=_setup,
    programs=lambda options: [Program(["dotnet-runtime=7"], {"DOTNET_ROOT": "{prefix}/lib/dotnet"}, _has_dotnet)],
    prepare=prepare,
    compile_onnx=compile_onnx,
    compiles={"litert": compile_litert},
    extras_for={"litert": [READER]},
    approximations=lambda options: APPROXIMATIONS,
    keeps_process=True,
    most_ops_in_a_piece=32,  # that takes seconds, and 130 ops took over 5 minutes
    fixes_shapes=True,
    options=OPTIONS,
    arguments=arguments,
    precision=QUANTISED,
    abort_in_log=ABORT,
    refusals=[
        r"Not Supported (?:Onnx|TFLite) op: (.+)",
        r"Not support \w+ attribute: (\w+)",
        r"^NotSupportedException: .*\n +at Nncase\.Importer\.(?:TFLite\.TFLite|Onnx)Importer\.(?:Visit|Get)?(\w+)",
        r"Not Yet Supported (\w+) Operation",
        r"^NotSupportedException: Unsupported (Resize Mode \w+)",
    ],
    runs_on=lambda options: SIMULATOR,
    variables=["NNCASE_"],
    passes=Passes(pass_in_log=_pass_in_log),
    chip=lambda options: options["chip"].upper(),
    issue_form=IssueForm("kendryte/nncase", SECTIONS),
)
