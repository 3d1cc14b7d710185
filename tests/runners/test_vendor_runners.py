"""The runners whose SDKs cannot be installed, through the real worker, against the stand-ins in stand_ins/."""

import json
import shlex
import subprocess
import sys
import tomllib

import pytest
from support import RELU, ROOT, nnrepro, write_onnx, write_torch

from nnrepro.core.errors import InputError, NoVerdict
from nnrepro.core.settings import Settings
from nnrepro.hosts.registry import installed_releases, interpreter_for, parse_compiler
from nnrepro.hosts.workers import Workers
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.plan import Plan
from nnrepro.reducer.driver.reduction import reduce_model

STAND_INS = ROOT / "tests" / "stand_ins"
PROVIDER = "vitis-ai:flow=onnxruntime"
UNTRIED = {"neuron", "neuronx", "torch-tensorrt", "tensorrt", "vitis-ai", PROVIDER}
PASS, COMPILED, MISMATCH = "pass at compare", "compiled at compile", "mismatch at compare"
TORCH = {
    "relu": "x.relu()",
    "nothing": "x",
    "erfinv": "x.erfinv()",
    "part_erfinv": "x.tanh().erfinv()",
    "embedding": "F.embedding(x.argmax(0), x) + 1",
    "lone_embedding": "F.embedding(x.argmax(0), x)",
    "on_host": "torch.tensor(x.tolist()) + 1",
    "constant": "torch.ones(3) + 1",
}
ONNX = {
    "Relu": RELU,
    "Sin": RELU.replace("Relu", "Sin"),
    "Det": "g (float[2,2] x) => (float y) { y = Det(x) }",
    "Conv": "g (float[1,8,9,9] x, float[4,8,3,3] w) => (float[1,4,7,7] y) { c = Conv(x, w) y = Relu(c) }",
    "ReluSin": "g (float[2] x) => (float[2] y) { r = Relu(x) y = Sin(r) }",
    "NonZero": "g (float[N,9] x, float[2] unused) => (int64[2,M] y, float[N,9] r) { r = Relu(x) y = NonZero(r) }",
    "Through": "g (float[2] x, float[2] z) => (float[2] x, float[2] y) { y = Relu(z) }",
    "Double": "g (float[2] x) => (double[2] y) { y = Cast<to = 11>(x) }",
    "Huge": "g (float[9] x) => (float[9] y) <float k = {1e9}> { y = Mul(x, k) }",
}


def python_with(folder, *paths):
    """An interpreter with these on its PYTHONPATH, which the references must not see."""
    settings = [f"PYTHONPATH={':'.join(map(str, paths))}", f"STAND_IN_CUES={folder / 'cues.json'}"]
    (folder / "python").write_text(f'#!/bin/sh\nexec env {shlex.join([*settings, sys.executable])} "$@"\n')
    (folder / "python").chmod(0o755)
    (folder / "cues.json").write_text("{}")
    return folder / "python"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return python_with(tmp_path_factory.mktemp("sdk"), STAND_INS, STAND_INS / "vitis_provider")


@pytest.fixture(scope="module")
def vendors(python, judge):
    with Judge(Workers(str(python))) as own:
        own.references = judge.references
        yield own


@pytest.fixture
def check(vendors, python, tmp_path):
    def check(compiler, model, /, **cues):
        python.with_name("cues.json").write_text(json.dumps(cues))
        if model in TORCH:
            model = write_torch(tmp_path, f"def forward(self, x): return {TORCH[model]}")
        elif model in ONNX:
            model = write_onnx(tmp_path, ONNX[model])
        elif isinstance(model, str):
            model = ROOT / "corpus" / (model if model.endswith(".py") else f"{model}/model.py")
        return vendors.check(Case(load_file(model), parse_compiler(compiler)))

    yield check
    python.with_name("cues.json").write_text("{}")


GPU = DEVICE = {"device": True}
LEFT = "fallback at compile: Neuron left every operator to the CPU"
INTERPRETER = "error at run: RuntimeError: The following operation failed in the TorchScript interpreter."
NO_TACTIC = "Error Code 10: Internal Error (Could not find any implementation for node Sin_0.)"
NO_ENGINE = "error at compile: RuntimeError: TensorRT built no engine: Could not find any"
RELAY_CHECK = "error at compile: RuntimeError: Check failed: oshape_sum == data_shape_sum _ : Input tensor shape"
RELAY_TYPES = (
    "error at compile: RuntimeError: one or more error diagnostics were emitted, "
    "please check diagnostic render for output. Incompatible broadcast type"
)
CUDA = "onnxruntime:provider=cuda"
TRT_ERFINV = "unsupported at compile: aten.erfinv.default"
ERFINV_ON_HOST = "fallback at compile: left to PyTorch: aten.erfinv.default"
CASES = [
    ("neuron", "yolov5_detect", {}, "error at compile: KeyError: _"),
    ("neuron", "yolov5_detect", {"aborts": True}, "error at compile: KeyError: _"),
    ("neuron", "yolov5_detect/twin.py", {}, COMPILED),
    ("neuron", "yolov5_detect/twin.py", DEVICE, PASS),
    ("neuron", "relu", {}, COMPILED),
    ("neuron:partition=default", "relu", DEVICE, LEFT),
    ("neuron:partition=default", "lone_embedding", {}, "unsupported at compile: aten::embedding"),
    ("neuron", "nothing", DEVICE, LEFT),
    ("neuron", "embedding", DEVICE, "fallback at compile: left to the CPU: aten::embedding"),
    ("neuron", "embedding", {**DEVICE, "wrong": True}, MISMATCH),
    ("neuron", "relu", {**DEVICE, "runtime": "warns"}, COMPILED),
    ("neuron", "relu", {**DEVICE, "runtime": "raises"}, COMPILED),
    ("neuron", "relu", {**DEVICE, "wrong": True}, MISMATCH),
    ("neuron", "relu", {"compiler": "fail"}, "error at compile: RuntimeError: neuron-cc failed with _ AssertionError"),
    ("neuron", "relu", {"compiler": "SEGV"}, "crash at compile: SIGSEGV"),
    ("neuron", "relu", {"compiler": "ABRT"}, "crash at compile: SIGABRT"),
    ("neuron", "relu", {"compiler": "KILL"}, "memory at compile"),
    ("neuron", "relu", {**DEVICE, "runtime": "load"}, f"{INTERPRETER} Could not load the model"),
    ("neuronx", "relu", {}, COMPILED),
    ("neuronx", "deeplabv3_aspp", DEVICE, PASS),
    ("neuronx:target=trn2", "relu", DEVICE, COMPILED),
    ("neuronx", "on_host", DEVICE, "fallback at compile: the host computed a result from an input"),
    ("neuronx", "constant", DEVICE, PASS),
    ("neuronx", "relu", {**DEVICE, "runtime": "load"}, f"{INTERPRETER} Could not load the model"),
    (
        "neuronx",
        "relu",
        {"compiler": "fail"},
        "error at compile: RuntimeError: neuronx-cc failed with _ AssertionError",
    ),
    ("neuronx", "relu", {"compiler": "SEGV"}, "crash at compile: SIGSEGV"),
    ("neuronx", "relu", {"compiler": "F134"}, "crash at compile: _ neuronx-cc terminated abnormally"),
    ("neuronx", "relu", {"compiler": "F137"}, "memory at compile"),
    ("neuronx", "relu", {"compiler": "KILL"}, "memory at compile"),
    ("neuronx", "relu", {"compiler": "topk"}, "unsupported at compile: topk"),
    ("neuronx", "relu", {"compiler": "resize"}, "unsupported at compile: ResizeBilinear"),
    ("torch-tensorrt", "relu", GPU, PASS),
    ("torch-tensorrt:precision=fp16", "deeplabv3_aspp", GPU, PASS),
    ("torch-tensorrt:precision=fp16", "relu", {**GPU, "old": True}, PASS),
    ("torch-tensorrt", "erfinv", GPU, TRT_ERFINV),
    ("torch-tensorrt", "part_erfinv", GPU, ERFINV_ON_HOST),
    ("torch-tensorrt", "part_erfinv", {**GPU, "old": True}, ERFINV_ON_HOST),
    ("torch-tensorrt", "part_erfinv", {**GPU, "wrong": True}, MISMATCH),
    ("torch-tensorrt:flag.require_full_compilation=true", "part_erfinv", GPU, TRT_ERFINV),
    ("torch-tensorrt", "relu", {**GPU, "build": NO_TACTIC}, "error at compile: AssertionError: Could not find any"),
    ("torch-tensorrt", "relu", {**GPU, "build": "Error Code 2: OutOfMemory (no further information)"}, "memory at"),
    ("torch-tensorrt:ir=ts", "nothing", GPU, "fallback at compile: There is no work to be done"),
    ("torch-tensorrt", "nothing", GPU, "fallback at compile: Torch-TensorRT built no engine"),
    ("torch-tensorrt", "relu", {**GPU, "on_host": True}, "fallback at compile: Torch-TensorRT left part"),
    ("torch-tensorrt:ir=ts", "relu", GPU, PASS),
    ("torch-tensorrt:ir=ts,precision=fp16", "yolov5_face", GPU, PASS),
    ("torch-tensorrt:ir=ts", "erfinv", GPU, "unsupported at compile: aten::erfinv"),
    ("torch-tensorrt:ir=ts", "relu", {**GPU, "on_host": True}, "fallback at compile: Torch-TensorRT built no engine"),
    ("torch-tensorrt:ir=ts", "relu", {**GPU, "assert": True}, "error at compile: RuntimeError: outputs_"),
    ("tensorrt", "NonZero", GPU, PASS),
    ("tensorrt:precision=fp16", "Conv", GPU, PASS),
    ("tensorrt:precision=fp16", "Conv", {**GPU, "wrong": True}, MISMATCH),
    ("tensorrt", "Det", GPU, "unsupported at import: Det"),
    ("tensorrt", "Relu", {**GPU, "parser": "bad axis"}, "error at import: RuntimeError: importNode: bad axis"),
    ("tensorrt", "Sin", GPU, NO_ENGINE),
    ("tensorrt", "Sin", {**GPU, "memory": "in a tactic"}, NO_ENGINE),
    ("tensorrt", "Relu", {**GPU, "memory": "fatal"}, "memory at compile"),
    ("tensorrt:precision=fp16", "Huge", GPU, "lossy at compare: float16 overflow: Mul"),
    ("tensorrt", "Through", GPU, PASS),
    ("tensorrt", "Double", GPU, PASS),
    ("tensorrt", "Det", {**GPU, "parser": 'creator && "Plugin not found"'}, "unsupported at import: Det"),
    ("tensorrt", "Relu", {**GPU, "run": True}, "error at run: RuntimeError: TensorRT could not run the engine: an ill"),
    ("tvm-relay", "detectron2_strided_copy", {}, MISMATCH),
    ("tvm-relay", "detectron2_strided_copy/twin.py", {}, PASS),
    ("tvm-relay", "erfinv", {}, "unsupported at import: aten::erfinv"),
    ("tvm-relay", "NonZero", {}, PASS),
    ("tvm-relay:executor=graph", "NonZero", {}, PASS),
    ("tvm-relay", "Det", {}, "unsupported at import: Det"),
    ("tvm-relay", "Relu", {"error": "0.9"}, RELAY_CHECK),
    ("tvm-relay", "Relu", {"error": "0.16"}, RELAY_CHECK),
    ("tvm-relay", "Relu", {"error": "types"}, RELAY_TYPES),
    ("vitis-ai", "deeplabv3_aspp", {"no_codegen": True}, "error at compile: AssertionError"),
    ("vitis-ai", "Conv", {}, COMPILED),
    ("vitis-ai:dpu=DPUCADF8H", "Conv", DEVICE, COMPILED),
    ("vitis-ai", "Relu", {}, "fallback at compile: no operator was given to the DPU"),
    ("vitis-ai", "Conv", {"compiler": "fail"}, "error at compile: RuntimeError: the DPU's compiler wrote no model"),
    (PROVIDER, "Conv", {}, COMPILED),
    (PROVIDER, "Conv", DEVICE, PASS),
    (PROVIDER, "Conv", {**DEVICE, "wrong": True}, MISMATCH),
    (PROVIDER, "ReluSin", DEVICE, "fallback at compile: VitisAIExecutionProvider left nodes"),
    (PROVIDER, "ReluSin", {**DEVICE, "wrong": True}, MISMATCH),
    (PROVIDER, "Conv", {**DEVICE, "on_host": True}, "fallback at compile: VitisAIExecutionProvider did not load"),
    (PROVIDER, "Conv", {**DEVICE, "run": True}, "error at run: RuntimeError: EP_FAIL"),
    (CUDA, "Conv", {}, PASS),
    (f"{CUDA},provider_options=device_id=0; use_tf32=1", "Conv", {}, MISMATCH),
    (f"{CUDA},provider_options=device_id=7", "Conv", {}, "error at compile: RuntimeError: Invalid device ID"),
    (CUDA, "Conv", {"run": True}, "error at run: RuntimeError: EP_FAIL"),
]


@pytest.mark.parametrize(
    ("compiler", "model", "cues", "signature"), CASES, ids=["-".join([*case[:2], *case[2]]) for case in CASES]
)
def test_verdicts(check, compiler, model, cues, signature):
    verdict = check(compiler, model, **cues)
    assert str(verdict.signature).startswith(signature), f"{verdict.signature}\n{verdict.message}\n{verdict.log}"


@pytest.mark.parametrize(
    ("compiler", "model", "cues", "error", "reason"),
    [
        ("neuron", "relu", {"silent": True}, NoVerdict, "does not say how many"),
        ("neuron", "relu", {**DEVICE, "runtime": "busy"}, NoVerdict, "every NeuronCore is in use"),
        ("neuron", "relu", {"broken": True}, InputError, "cannot load neuron-cc"),
        ("neuronx", "relu", {"ignores_cpu_backend": True}, InputError, "needs a device"),
        ("tensorrt", "Relu", {**GPU, "old_driver": True}, InputError, "driver is probably too old"),
        (f"{CUDA},provider_options=use_tf32", "Conv", {}, InputError, "'use_tf32' has no value"),
        ("torch-tensorrt", "relu", {}, InputError, "needs a GPU"),
        ("tensorrt", "Relu", {}, InputError, "needs a GPU"),
        ("vitis-ai:dpu=DPUCADF8H", "Conv", {}, InputError, "opens the card"),
        ("vitis-ai:dpu=DPUCZDX8G-typo", "Conv", {}, InputError, "has no target"),
        ("vitis-ai:dpu=typo", "Conv", {}, InputError, "cannot load the target"),
        ("vitis-ai", "Conv", {"no_codegen": True}, NoVerdict, "without USE_VITIS_AI"),
        (PROVIDER, "Conv", {"silent": True}, NoVerdict, "wrote no vitisai_ep_report.json"),
        (f"{PROVIDER},config=vaip.json", "Conv", {}, InputError, "absolute path"),
    ],
)
def test_what_cannot_be_judged_gets_no_verdict(check, compiler, model, cues, error, reason):
    with pytest.raises(error, match=reason):
        check(compiler, model, **cues)


def test_a_torchscript_file_reaches_torch_tensorrt_as_it_is(check, vendors, tmp_path):
    import numpy as np
    import torch

    torch.jit.trace(torch.nn.Linear(4, 2).eval(), torch.ones(3, 4)).save(tmp_path / "model.pt")
    np.savez(tmp_path / "inputs.npz", x=np.ones((3, 4), "float32"))
    check("torch-tensorrt:ir=ts", "relu", **GPU)
    fragment = load_file(tmp_path / "model.pt", inputs=tmp_path / "inputs.npz")
    assert vendors.check(Case(fragment, parse_compiler("torch-tensorrt:ir=ts"))).outcome == "pass"
    with pytest.raises(NoVerdict, match="use ir=ts"):
        vendors.check(Case(fragment, parse_compiler("torch-tensorrt")))


@pytest.mark.slow
def test_the_slow_grouped_conv_reduces_to_its_threshold(vendors, tmp_path):
    model, plan = load_file(ROOT / "corpus/grouped_conv_add/model.py"), Plan(tmp_path)
    (result,) = reduce_model(Case(model, parse_compiler("neuron"), Settings(timeout=2)), vendors, plan)
    assert (result.outcome, result.ops_after) == ("timeout", 2)
    assert "groups=2" in result.code and "(1, 256, 1, 1" in result.code, result.code
    failure = tomllib.loads((tmp_path / "entry.toml").read_text())["failure"]
    assert failure["evidence"] == "stand-in" and "measured_on" not in failure


def test_a_stand_in_is_never_recorded(python, tmp_path):
    python.with_name("cues.json").write_text(json.dumps(GPU))
    reported = '[[failures]]\ncompiler = "tensorrt"\noutcome = "error"\nevidence = "reported"\n'
    entries = {"passes": ("Relu", ""), "new": ("Sin", ""), "known": ("Sin", reported), "fixed": ("Relu", reported)}
    for name, (model, failures) in entries.items():
        (tmp_path / name).mkdir()
        write_onnx(tmp_path / name, ONNX[model])
        (tmp_path / name / "entry.toml").write_text(f'format = 1\ntitle = "{name}"\n{failures}')
    before = {path: path.read_text() for path in tmp_path.glob("*/entry.toml")}
    flags = ["-c", "tensorrt", "--python", python, "--corpus", tmp_path]
    run = nnrepro("run", *flags, "--update", "--accept-new", cwd=tmp_path)
    assert "1 failed, 1 passed, 1 xfailed, 1 xpassed" in run.stdout and "updated: nothing" in run.stdout
    added = nnrepro("add", tmp_path / "new", "--name", "added", *flags)
    assert added.returncode == 2 and "is a stand-in" in added.stderr
    assert {path: path.read_text() for path in tmp_path.glob("*/entry.toml")} == before


def test_stand_ins_say_so_in_their_releases(python):
    releases = installed_releases(str(python))
    assert all(releases[name].endswith("+standin") for name in (*UNTRIED, "tvm-relay", "onnxruntime"))
    assert releases["tvm"] is None  # this TVM has no Relax


def test_neighbours_and_placeholders_do_not_count_as_installed(tmp_path):
    for name, module in [("torch_neuron",) * 2, ("torch_neuronx",) * 2, ("apache_tvm", "tvm"), ("pyxir",) * 2]:
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (tmp_path / module).mkdir()
        (tmp_path / module / "__init__.py").write_text("raise ImportError('WRONG PACKAGE')")
    (tmp_path / "tvm" / "relax.py").touch()
    releases = installed_releases(str(python_with(tmp_path, tmp_path)))
    assert releases["tvm"] == "1.0" and releases["onnxruntime"]
    assert [releases[name] for name in ("neuron", "neuronx", "tvm-relay", "vitis-ai", PROVIDER)] == [None] * 5


def test_no_release_is_fetched_under_a_name_that_its_makers_do_not_publish():
    with pytest.raises(InputError, match="cannot install vitis-ai"):
        interpreter_for(parse_compiler("vitis-ai==1.16.0:flow=onnxruntime"), None)


def test_a_fork_of_tvm_is_installed_only_for_one_who_names_it():
    with pytest.raises(InputError, match=r"cannot install tvm-relay.*third party's fork.*0\.9\.dev0\+hhb"):
        interpreter_for(parse_compiler("tvm-relay==0.9.dev0"), None)


@pytest.mark.parametrize(("device", "printed"), [("cpu", "imported with GPUs ''"), ("cuda", "not imported")])
def test_inductor_cannot_start_cuda_before_the_fork(tmp_path, device, printed):
    spy = "import os\nprint('imported with GPUs', repr(os.environ.get('CUDA_VISIBLE_DEVICES')))\nraise SystemExit"
    (tmp_path / "torch.py").write_text(spy)
    warm_up = f"RUNNER.prepare('torch'); RUNNER.prepare_options({{'device': {device!r}}}); print('not imported')"
    command = [sys.executable, "-c", f"from nnrepro.runners.inductor import RUNNER; {warm_up}"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip() == printed


def test_an_option_that_picks_an_sdk_survives_being_recorded():
    compiler = parse_compiler("vitis-ai: flow=OnnxRuntime")
    assert compiler.runner.distribution == "onnxruntime-vitisai"
    assert str(compiler.for_kind("torch")) == compiler.pinned == PROVIDER


def test_the_list_of_compilers_marks_those_not_run_on_their_sdk():
    lines = nnrepro("compilers").stdout.splitlines()
    assert {line.split()[0] for line in lines if line.split()[1:2] == ["*"]} == UNTRIED
    assert "has not been run on the real SDK" in lines[-1]


def test_a_runner_is_found_by_its_entry_point(tmp_path):
    (tmp_path / "acme_runner.py").write_text((ROOT / "examples" / "my_runner.py").read_text())
    info = tmp_path / "acme_tools-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme-tools\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[nnrepro.runners]\nacme = acme_runner\nbroken = missing.runner\n")
    environment = {"PYTHONPATH": str(tmp_path)}
    done = nnrepro("check", write_onnx(tmp_path, RELU), "-c", "acme:level=basic", "--json", env=environment)
    assert json.loads(done.stdout)["outcome"] == "pass"
    names = [row["name"] for row in json.loads(nnrepro("compilers", "--json", env=environment).stdout)]
    assert "acme" in names and "broken" not in names
