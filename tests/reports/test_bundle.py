import ast
import getpass
import io
import os
import re
import socket
import subprocess
import sys
import tomllib
import uuid
import zipfile
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from markdown_it import MarkdownIt
from support import RELU, ROOT, STAND_IN, needs, nnrepro, write_onnx, write_record, write_torch

from nnrepro.core.errors import InputError
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome
from nnrepro.entries.entry import find_entry, load_entry
from nnrepro.entries.record import Failure
from nnrepro.forms import form
from nnrepro.hosts.registry import BUILT_IN, NotInstalled, parse_compiler
from nnrepro.reports.bundle.drafting import NotReproduced
from nnrepro.reports.bundle.literals import array_literal, text_literal
from nnrepro.reports.bundle.making import make_bundle
from nnrepro.reports.bundle.parts import Parts
from nnrepro.reports.bundle.privacy import Scrubber
from nnrepro.reports.bundle.script import runner_code

SIN = RELU.replace("Relu", "Sin")
HOSTILE = '</script> ``` | """ \' \\ \x1b[31m @someone\n# x'


def entry_at(folder, compiler=None, **record):
    failures = [Failure(compiler=compiler, outcome="error", evidence="reported")] if compiler else []
    write_record(folder, **{"title": "A bug", "failures": failures, **record})
    return load_entry(folder)


def bundle(judge, entry, compiler, **limits):
    made = make_bundle(entry, False, parse_compiler(str(compiler)), Settings(**limits), judge)
    return {
        name: content if name.endswith((".zip", ".npz", ".onnx")) else content.decode()
        for name, content in made.files.items()
    }


def run_script(folder, files, env=None):
    (folder := folder / "elsewhere").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return subprocess.run(
        [sys.executable, "repro.py"], cwd=folder, capture_output=True, text=True, env={**os.environ, **(env or {})}
    )


def imported(script):
    nodes = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", None) or alias.name for node in nodes for alias in node.names}
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def metadata_of(script):
    return tomllib.loads(re.sub(r"(?m)^# ", "", script.split("# ///")[1].removeprefix(" script")))


def headings(markdown):
    tokens = MarkdownIt().parse(markdown)
    return [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]


@pytest.fixture
def absent(monkeypatch):
    """As if no compiler were installed: the script is written, but not run."""

    def missing(compiler, python):
        raise NotInstalled("it is not installed")

    monkeypatch.setattr("nnrepro.reports.bundle.making.require_usable", missing)


def test_a_real_bug_gives_a_short_script_that_fails_until_the_bug_is_gone(tmp_path):
    done = nnrepro("bundle", "ort_reshape_as_shape_input", "-c", "onnxruntime", "-o", tmp_path / "out")
    assert done.returncode == 0 and "Verified" in done.stdout
    script, issue = ((tmp_path / "out" / name).read_text() for name in ("repro.py", "issue.md"))
    assert script.count("\n") <= 40 and imported(script) == {"onnx", "onnxruntime"}
    metadata = metadata_of(script)
    assert sorted(pin.partition("==")[0] for pin in metadata["dependencies"] if "==" in pin) == sorted(imported(script))
    assert headings(issue)[1:] == list(parse_compiler("onnxruntime").runner.issue_form.sections)
    assert script.strip() in issue and "Default CPU" in issue
    assert "Passes on 1.20.1" in issue and "openvino" in issue and "Not verified" not in issue
    assert {"repro.py", "model.onnx", "inputs.npz", "graph.svg"} <= set(
        zipfile.ZipFile(tmp_path / "out/repro.zip").namelist()
    )
    assert "disabled_optimizers=['ReshapeFusion']" in issue
    assert "does not match expected type" in run_script(tmp_path, {"repro.py": script}).stderr
    without_the_fusion = script.replace("enable_fallback=0", 'disabled_optimizers=["ReshapeFusion"]')
    assert run_script(tmp_path, {"repro.py": without_the_fusion}).returncode == 0
    assert nnrepro("bundle", "ort_reshape_as_shape_input", "-c", "onnxruntime", "-o", tmp_path / "out").returncode == 2


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("wrong", "WRONG RESULT"),
        ("crash", "Segmentation fault"),
        ("hang", "Timeout ("),
        ("fallback", "left on the host"),
        ("memory", "MemoryError"),
    ],
)
def test_each_kind_of_failure_of_the_stand_in_is_shown_as_such(judge, tmp_path, fault, shown):
    marker = uuid.uuid4().hex
    write_onnx(tmp_path, SIN)
    limits = {"hang": {"timeout": 2}, "memory": {"memory": 1 << 30}}.get(fault, {})
    entry = entry_at(tmp_path, passes={"tvm": ["1.0"]})
    files = bundle(judge, entry, f"{STAND_IN}:fault={fault},marker={marker}", **limits)
    assert shown in zipfile.ZipFile(io.BytesIO(files["repro.zip"])).read("log.txt").decode()
    assert "nnrepro" not in files["repro.py"] and ("SIGSEGV" in files["repro.py"]) == (fault == "crash")
    assert not [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or [])]


def test_a_model_that_passes_gives_no_bundle(judge, tmp_path):
    write_onnx(tmp_path, RELU)
    with pytest.raises(NotReproduced, match="passes on onnxruntime"):
        bundle(judge, entry_at(tmp_path), "onnxruntime")


@pytest.mark.slow
def test_a_script_that_does_not_show_the_failure_is_not_handed_over(judge, tmp_path):
    runner = tmp_path / "only_in_a_worker.py"
    runner.write_text(STAND_IN.read_text().replace('b"\\x03Sin" in file.read()', '"nnrepro.runners" in sys.modules'))
    write_onnx(tmp_path, RELU)
    with pytest.raises(NotReproduced, match="not that way as a script"):
        bundle(judge, entry_at(tmp_path), f"{runner}:fault=error")


@pytest.mark.parametrize("compiler", ["openvino", "tvm", "iree"])
@pytest.mark.slow
def test_a_script_exits_0_where_the_compiler_is_right(judge, tmp_path, absent, compiler):
    needs(compiler)
    write_onnx(tmp_path, "g (float[300] x, uint8[2] n) => (float[300] y, uint8[2] m) { y = Sin(x) m = Max(n, n) }")
    files = bundle(judge, entry_at(tmp_path, compiler), compiler)
    assert run_script(tmp_path, files).returncode == 0
    files["repro.py"] = files["repro.py"].replace("\ntry:", "\ninputs['x'] = inputs['x'] + 0.01\ntry:")
    assert "WRONG RESULT" in run_script(tmp_path, files).stderr


@pytest.mark.slow
def test_a_torch_script_compares_the_inputs_afterwards(judge, tmp_path, absent):
    write_torch(
        tmp_path, "def forward(self, x): return self.fc(x.mul_(2))", init="self.fc = nn.Linear(4, 2)", name="model.py"
    )
    files = bundle(judge, entry_at(tmp_path, "torchscript"), "torchscript")
    assert metadata_of(files["repro.py"])["tool"]["uv"]["index"][0]["url"].endswith("/whl/cpu")
    assert imported(files["repro.py"]) == {"numpy", "torch"} and run_script(tmp_path, files).returncode == 0
    files["repro.py"] = files["repro.py"].replace("compiled(*after)", "compiled(after[0].clone())")
    assert "WRONG RESULT" in run_script(tmp_path, files).stderr


@pytest.mark.parametrize(
    "compiler", [*BUILT_IN, "vitis-ai:flow=onnxruntime", "inductor:device=cuda", "torch-tensorrt:ir=ts"]
)
def test_every_runner_gives_a_whole_script_and_says_if_it_was_not_run(judge, tmp_path, absent, compiler):
    if parse_compiler(compiler).runner.compile_torch:
        write_torch(tmp_path, "def forward(self, x): return x.sin()", name="model.py")
    else:
        form(parse_compiler(compiler).runner.kinds[0]).sample(tmp_path)
    files = bundle(judge, entry_at(tmp_path, compiler), compiler)
    assert "**Not verified:**" in files["issue.md"] and "[x]" not in files["issue.md"].lower()
    assert "nnrepro" not in files["repro.py"]
    undefined = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821,F811", "-"]
    assert (
        "All checks passed" in subprocess.run(undefined, input=files["repro.py"], capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_script_can_be_written_under_other_options_and_a_flag(name):
    options = [f"{option}={values[-1]}" for option, values in parse_compiler(name).runner.options.items()]
    flags = [] if name == "tosa" else ["flag.some_flag=true"]  # its converter has no settings
    compiler = parse_compiler(f"{name}:{','.join([*options, *flags])}")
    reported = SimpleNamespace(compiler=compiler, public=compiler, outcome=Outcome.ERROR, verdict=None)
    kind = compiler.runner.kinds[0]
    names, statements = runner_code(reported, Parts(kind, "", "", ops=[]), plain=True)
    script = ast.unparse(ast.Module(statements, []))
    assert f"def {names['COMPILE']}(" in script and ("some_flag" in script) == bool(flags)


def test_a_real_bug_bundles_under_an_option_and_a_flag(judge):
    compiler = "onnxruntime:level=basic,flag.enable_mem_pattern=false"
    files = bundle(judge, find_entry("ort_cast_divmul_dangling", []), compiler)
    assert "ORT_ENABLE_BASIC" in files["repro.py"] and "enable_mem_pattern" in files["repro.py"]
    assert "Not verified" not in files["issue.md"]


def test_the_script_of_a_founding_report_fails_on_the_neuron_stand_in(judge, tmp_path):
    files = bundle(judge, find_entry("yolov5_detect", []), "neuron")
    (tmp_path / "cues.json").write_text("{}")
    stand_ins = {"PYTHONPATH": str(ROOT / "tests/stand_ins"), "STAND_IN_CUES": str(tmp_path / "cues.json")}
    done = run_script(tmp_path, files, stand_ins)
    assert done.returncode == 1 and "3107" in done.stderr.splitlines()[-1]


def test_a_stand_in_never_verifies_a_bundle(tmp_path):
    stand_ins = {"PYTHONPATH": str(ROOT / "tests/stand_ins")}
    done = nnrepro("bundle", "yolov5_detect", "-c", "neuron", "-o", tmp_path / "out", env=stand_ins)
    assert "Not verified" in done.stdout and "standin" not in (tmp_path / "out/issue.md").read_text()


def test_hostile_and_private_text_reaches_no_file_as_it_was(judge, tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "hunter2#hunter2")
    monkeypatch.setattr(getpass, "getuser", lambda: "someuser")
    monkeypatch.setattr(socket, "gethostname", lambda: "somehost.example.com")
    private = "/home/someuser/net.py by someuser on somehost, hunter2#hunter2"
    model = onnx.load(path := write_onnx(tmp_path, SIN))
    model.graph.input[0].name = model.graph.node[0].input[0] = HOSTILE + private
    model.doc_string = model.graph.node[0].name = private
    onnx.save(model, path)
    compiler = f"{STAND_IN}:fault=wrong"
    failure = Failure(compiler="stand-in:fault=wrong", outcome="mismatch", evidence="reported")
    text = {"title": HOSTILE + private, "conditions": [HOSTILE + private], "source": "javascript:alert(1)"}
    files = bundle(judge, entry_at(tmp_path, failures=[failure], passes={"tvm": ["1.0"]}, **text), compiler)
    packed = zipfile.ZipFile(io.BytesIO(files["repro.zip"]))
    everything = b"".join([files["issue.md"].encode(), *map(packed.read, packed.namelist())])
    assert not re.search(rb"someuser|somehost|hunter2|/home/|javascript:|" + bytes(tmp_path), everything)
    assert headings(files["issue.md"])[1:] == ["Description", "To reproduce", "Log", "Environment"]
    assert "</script>" not in MarkdownIt().render(files["issue.md"]) and "\x1b" not in files["issue.md"]
    assert "What it takes" in files["issue.md"]


def test_a_bundle_has_only_the_variable_of_the_shell_that_the_bug_needs(tmp_path):
    runner = STAND_IN.read_text().replace("if is_triggered:", 'if is_triggered and os.environ.get("ACME_FAST"):')
    (tmp_path / "acme.py").write_text(runner.replace("prepare=prepare,", 'prepare=prepare, variables=["ACME_"],'))
    write_onnx(tmp_path, SIN)
    entry_at(tmp_path, passes={"tvm": ["1.0"]})
    shell = {"ACME_FAST": "eager", "ACME_IDLE": "lazy", "ACME_DB_PWD": "x1234567"}
    done = nnrepro("bundle", tmp_path, "-c", f"{tmp_path}/acme.py:fault=error", "-o", tmp_path / "out", env=shell)
    written = done.stdout + (tmp_path / "out/issue.md").read_text()
    assert "ACME_FAST=eager" in written and not re.search("ACME_IDLE|ACME_DB|x1234567", written)


def test_the_users_values_need_consent(tmp_path):
    write_onnx(tmp_path, SIN)
    entry_at(tmp_path, "tensorrt", original_weights=True)
    command = ["bundle", tmp_path, "-c", "tensorrt", "-o", tmp_path / "out"]
    refused = nnrepro(*command)
    assert refused.returncode == 2 and "--include-weights" in refused.stderr and not (tmp_path / "out").exists()
    assert "Not verified" in nnrepro(*command, "--include-weights").stdout


@pytest.mark.slow
def test_a_large_model_goes_beside_the_script_and_a_huge_one_is_refused(judge, tmp_path, absent):
    def with_weights(count):
        model = onnx.load(write_onnx(tmp_path, "g (float[1] x) => (float[N] y) <float[1] w = {1}> { y = Mul(x, w) }"))
        weights = np.random.RandomState(0).standard_normal(count).astype(np.float32)
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, tmp_path / "model.onnx")
        return bundle(judge, entry_at(tmp_path, "onnxruntime"), "onnxruntime")

    files = with_weights(50_000)
    assert len(files["issue.md"]) < 65_536 and "model.onnx" in files and run_script(tmp_path, files).returncode == 0
    with pytest.raises(InputError, match="GitHub takes 25"):
        with_weights(3_500_000)


def test_ordinary_log_text_survives_scrubbing():
    text = "root cause: /model/conv1/Conv at /onnxruntime_src/core/a.cc:12, 1.32.0, axis=1"
    assert Scrubber()(text) == text
    assert (
        Scrubber()('File "/Users/a/env/lib/python3.11/site-packages/tvm/b.py"') == 'File ".../site-packages/tvm/b.py"'
    )
    assert Scrubber()(f"PATH={os.environ['PATH']} C:\\Users\\a\\b.py") == "VARIABLE=redacted .../b.py"


@settings(max_examples=150)
@given(
    npst.arrays(
        st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?", "U3"]),
        npst.array_shapes(min_dims=0, min_side=0, max_side=4),
    ),
    st.text(st.characters() | st.sampled_from('"\\\n')),
)
def test_literals_give_back_exactly_what_they_were_made_of(array, text):
    for given_array in [array, *([array.astype(ml_dtypes.bfloat16)] if array.dtype == np.uint8 else [])]:
        read = eval(array_literal(given_array))
        assert read.shape == given_array.shape and repr(read.tolist()) == repr(given_array.tolist())
        assert read.dtype == (object if array.dtype.kind == "U" else given_array.dtype)
    assert ast.literal_eval(text_literal(text)) == text


def test_a_failure_that_needs_raw_bytes_gets_its_model_as_a_file(judge, tmp_path):
    runner = tmp_path / "raw.py"
    runner.write_text(NEEDS_RAW_BYTES)
    folder = tmp_path / "entry"
    folder.mkdir()
    path = write_onnx(folder, "g (float[2] x) => (float[2] y) { y = Add(x, w) }", name="model.onnx")
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"))
    onnx.save(model, path)
    (folder / "entry.toml").write_text('format = 1\ntitle = "Raw"\npasses.openvino = ["2026.1"]')  # so none is asked
    entry = load_entry(folder)
    bundle = make_bundle(entry, False, parse_compiler(str(runner)), entry.settings, judge)
    assert bundle.reported.verdict.outcome == "error" and "model.onnx" in bundle.files


NEEDS_RAW_BYTES = '''
"""A stand-in that fails on any tensor that is stored as raw bytes."""
from nnrepro.runners.interface import Runner

def compile_onnx(path, inputs):
    import onnx

    if any(tensor.raw_data for tensor in onnx.load(path).graph.initializer):
        raise ValueError("the tensor is read-only")

RUNNER = Runner(name="raw", distribution="onnx", install="pip install onnx", compile_onnx=compile_onnx)
'''
