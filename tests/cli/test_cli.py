import json
import pickle
import shlex
import signal
import subprocess
import sys
import time
import uuid
from importlib import metadata

import numpy as np
import onnx
import psutil
import pytest
import torch
from support import RELU, ROOT, STAND_IN, nnrepro, ops_of, write_onnx, write_torch

from nnrepro.cli import run_interruptibly

BUGGY = """g (float[2,3] x, float[2,3] d) => (float[2,3] y) <float one = {1}> {
    a = Tanh(x)  same = Cast<to = 1>(a)  inverse = Div(one, d)  b = Mul(same, inverse)  y = Sin(b) }"""


class Bomb:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = write_onnx(tmp_path, RELU, "good.onnx").read_bytes()
    contents = {
        "empty.onnx": b"",
        "cut.onnx": good[: len(good) // 2],
        "lfs.onnx": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        "page.onnx": b"\n<!DOCTYPE html><html></html>",
        "bad.onnxtxt": b"main (",
        "old.pt": pickle.dumps(Bomb()),
        "cut.npz": b"PK\x03\x04",
        "full/keep": b"mine",
    }
    (tmp_path / "full").mkdir()
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    model = onnx.load("good.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9, "f4"), "w"))
    onnx.save(model, "external.onnx", save_as_external_data=True, location="gone.bin", size_threshold=0)
    (tmp_path / "gone.bin").unlink()
    torch.save({"weight": Bomb()}, "state.pt")
    np.savez("name.npz", xx=np.ones(2, "f4"))
    np.savez("shape.npz", x=np.ones(3, "f4"))
    np.savez("dtype.npz", x=np.ones(2))
    return tmp_path


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("check none.onnx -c onnxruntime", "no such file"),
        ("check empty.onnx -c onnxruntime", "is empty"),
        ("check cut.onnx -c onnxruntime", "truncated"),
        ("check lfs.onnx -c onnxruntime", "git lfs pull"),
        ("check page.onnx -c onnxruntime", "HTML page"),
        ("check bad.onnxtxt -c onnxruntime", "not valid ONNX text"),
        ("check external.onnx -c onnxruntime", "'gone.bin' is missing"),
        ("check good.onnx -c onnxruntime --inputs name.npz", "did you mean 'x'"),
        ("check good.onnx -c onnxruntime --inputs shape.npz", "has shape 3, but the model takes 2"),
        ("check good.onnx -c onnxruntime --inputs dtype.npz", "is float64, but the model takes float32"),
        ("check good.onnx -c onnxruntime --inputs cut.npz", "not a whole .npz"),
        ("check good.onnx -c onnxruntime --shape x=big", "not a shape"),
        ("check good.onnx -c onnxruntime --memory lots", "like 512M"),
        ("check good.onnx -c onnxruntime --timeout 0", "above 0"),
        ("check good.onnx -c onnxruntime --python /no/python", "cannot run /no/python"),
        ("check good.onnx -c onxruntime", "did you mean 'onnxruntime'"),
        ("check good.onnx -c tvm:decompse=false", "did you mean 'decompose'"),
        ("check good.onnx -c tvm:frontend=f", "choose from export, fx"),
        ("check good.onnx -c inductor", "takes PyTorch models"),
        ("check good.onnx --compilr tvm", "--compiler"),
        ("check yolov5_detekt -c tvm", "did you mean 'yolov5_detect'"),
        ("check state.pt -c torchscript", "file.py"),
        ("check old.pt -c torchscript", "pickled checkpoint"),
        ("reduce good.onnx -o out", "either -c"),
        ("reduce good.onnx -o out --check true", "needs {}"),
        ("reduce good.onnx -o out --check 'no-such-program {}'", "cannot run"),
        ("reduce good.onnx -o out -c onnxruntime --match (", "regular expression"),
        ("reduce good.onnx -o full -c onnxruntime", "not empty"),
        ("add full --name x --corpus c", "no entry.toml"),
        ("add full --name ../x --corpus c", "cannot name an entry"),
        ("run -c tmv", "did you mean 'tvm'"),
        ("run --corpus nowhere", "no such folder"),
        ("run --tag foundng", "did you mean 'founding'"),
    ],
)
def test_bad_input_gets_exit_2_and_one_line(files, monkeypatch, capsys, command, said):
    before = {path: path.is_file() and path.read_bytes() for path in files.rglob("*")}
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    status = run_interruptibly(shlex.split(command))
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2 and said in line
    assert {path: path.is_file() and path.read_bytes() for path in files.rglob("*")} == before


def test_the_whole_loop(tmp_path):
    for shadow in ("runners", "reports"):
        (tmp_path / shadow).mkdir()
        (tmp_path / shadow / "__init__.py").write_text("raise SystemExit('the wrong package')")
    write_onnx(tmp_path, BUGGY, "my modèle.ONNX")
    checked = nnrepro("check", "my modèle.ONNX", "-c", "onnxruntime", "--json", cwd=tmp_path)
    assert checked.returncode == 1 and json.loads(checked.stdout)["stage"] == "compile"

    reduced = nnrepro("reduce", "my modèle.ONNX", "-c", "onnxruntime", "-o", "out", cwd=tmp_path)
    assert reduced.returncode == 0 and "Div (" in reduced.stdout and "Next: nnrepro fix" in reduced.stdout
    assert "It is a known bug: ort_cast_divmul_dangling" in reduced.stdout
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["ops_before"], result["ops_after"], result["stop_reason"]) == (5, 3, "minimal")

    add = ["add", "out", "--name", "mine", "--corpus", "private", "--issue", "https://example.com/1"]
    added = nnrepro(*add, cwd=tmp_path)
    assert added.returncode == 0 and "already holds this bug, as ort_cast_divmul_dangling" in added.stdout
    assert not (tmp_path / "private/mine/inputs.npz").exists()
    assert nnrepro(*add, cwd=tmp_path).returncode == 2
    ran = nnrepro("run", "-c", "onnxruntime", "--corpus", "private", cwd=tmp_path)
    assert ran.returncode == 0 and "2 passed, 1 xfailed" in ran.stdout  # the twin and the cure pass

    (tmp_path / "out/model.onnxtxt").write_text((tmp_path / "out/model.onnxtxt").read_text().replace("Mul", "Add"))
    assert nnrepro("add", "out", "--name", "stale", "--corpus", "private", cwd=tmp_path).returncode == 1
    assert not (tmp_path / "private/stale").exists()


def test_a_model_that_passes_has_nothing_to_reduce(tmp_path):
    done = nnrepro("reduce", write_onnx(tmp_path, RELU), "-c", "onnxruntime", "-o", tmp_path / "out")
    assert (done.returncode, done.stdout) == (1, "The model passes on onnxruntime, so there is nothing to reduce.\n")


def test_a_check_command_gets_inputs_beside_the_model_and_custom_ops_survive(tmp_path):
    scratch = tmp_path / "a $(touch pwned) 'b"
    scratch.mkdir()
    (tmp_path / "check.sh").write_text('test -f "${1%.onnx}.npz" || exit 125\n! grep -q Mystery "$1"\n')
    path = write_onnx(tmp_path, BUGGY.replace("Tanh", "acme.Mystery"), opsets='"": 18, "acme": 1')
    done = nnrepro(
        "reduce", path, "--check", 'sh check.sh "{}"', "-o", "out", cwd=tmp_path, env={"TMPDIR": str(scratch)}
    )
    assert done.returncode == 0, done.stderr
    assert ops_of(tmp_path / "out/model.onnx") == ["Mystery"]
    assert not (tmp_path / "pwned").exists() and not list(scratch.iterdir())


@pytest.mark.slow
def test_a_check_command_gets_python_files_for_a_torch_model(tmp_path):
    path = write_torch(tmp_path, "def forward(self, x): return x.abs().sin().cos()")
    check = "! grep -q -e 'sin(' -e import_original {}"
    done = nnrepro("reduce", path, "--check", check, "-o", tmp_path / "out")
    assert "return x.sin()" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_compiler_process(tmp_path, number):
    marker = uuid.uuid4().hex

    def wait_until(running):
        for _ in range(1200):
            if running == any(marker in (p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])):
                return True
            time.sleep(0.05)

    compiler = f"{STAND_IN}:fault=hang,marker={marker}"
    command = [
        sys.executable,
        "-m",
        "nnrepro",
        "reduce",
        write_onnx(tmp_path, BUGGY),
        "-c",
        compiler,
        "-o",
        tmp_path / "out",
    ]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        assert wait_until(running=True)
        process.send_signal(number)
    assert process.returncode == (-9 if number == signal.SIGKILL else 130)
    assert wait_until(running=False)


def test_python_runs_a_compiler_where_nnrepro_is_not_installed(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, (site,) = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("*/site-packages")
    check = ["check", "ort_cast_divmul_dangling", "-c", "onnxruntime", "--python", python]
    assert nnrepro("run", "-c", "onnxruntime", "--python", python).returncode == 2
    assert "pip install onnxruntime" in nnrepro(*check).stderr
    for pattern in ("numpy*", "onnxruntime*"):
        for package in type(site)(np.__file__).parent.parent.glob(pattern):
            (site / package.name).symlink_to(package)
    assert subprocess.run([python, "-c", "import nnrepro"], cwd=tmp_path, capture_output=True).returncode == 1
    assert nnrepro(*check).stdout.startswith("error on onnxruntime")


def test_the_example_runner_works(tmp_path):
    done = nnrepro("check", write_onnx(tmp_path, RELU), "-c", ROOT / "examples/my_runner.py:level=basic")
    assert done.stdout.startswith("pass on acme:level=basic")


def test_the_version_is_the_installed_one():
    done = nnrepro("--version")
    assert (done.returncode, done.stdout) == (0, f"nnrepro {metadata.version('nnrepro')}\n")
