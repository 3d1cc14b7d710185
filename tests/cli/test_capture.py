"""`capture` saves what a script compiles, and `check` takes the folder."""

import json
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from in_process import cli, refusal
from support import ROOT, needs, write_onnx

from nnrepro.commands.models import locate
from nnrepro.runners.worker import torch_models

SESSION = """
import os, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
session = ort.InferenceSession({model!r}, options)
for size in (2, 5):
    session.run(None, {{"x": np.ones(size, "f4")}})
os._exit(7)
"""
COMPILED = """
import torch
SCALE = 3
class Net(torch.nn.Module):
    def forward(self, x, shift):
        return x * SCALE + shift
def dies(graph, inputs):
    raise RuntimeError("the backend is broken")
torch.compile(Net(), backend=dies, dynamic=True)(torch.ones(2), shift=0.5)
"""
IN_OPENVINO = """
import sys
sys.modules["openvino_telemetry"] = None
import numpy as np, openvino
compiled = openvino.Core().compile_model({model!r}, "CPU")
compiled(np.full(3, 0.25, "f4"))
"""


def captured(folder, script, python=sys.executable):
    (folder / "app.py").write_text(script)
    done = cli("capture", "-o", folder / "out", "--json", "--", python, folder / "app.py")
    return done.returncode, json.loads(done.stdout)


def test_a_session_is_saved_with_its_calls_and_options(tmp_path):
    model = write_onnx(tmp_path, "g (float[n] x) => (float[n] y) { y = Erf(x) }")
    status, found = captured(tmp_path, SESSION.format(model=str(model)))
    (saved,) = found["models"]
    assert (status, found["status"], saved["compiler"], saved["calls"]) == (0, 7, "onnxruntime:level=basic", 2)
    assert locate(saved["folder"]).load().later_inputs[0]["x"].shape == (5,)
    checked = json.loads(cli("check", tmp_path / "out", "-c", "onnxruntime", "--json").stdout)
    assert (checked["compiler"], checked["outcome"]) == ("onnxruntime:level=basic", "pass")
    assert cli("check", tmp_path / "out", "-c", f"{ROOT}/tests/spoiling.py:fault=Erf").returncode == 1


def test_a_script_needs_no_nnrepro_in_its_own_interpreter(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # leaves out an editable install's hook
    model = write_onnx(tmp_path, "g (float[n] x) => (float[n] y) { y = Erf(x) }")
    (saved,) = captured(tmp_path, SESSION.format(model=str(model)), tmp_path / "env/bin/python")[1]["models"]
    assert saved["calls"] == 2


def test_a_model_for_openvino_is_saved_with_its_inputs(tmp_path):
    needs("openvino")
    model = write_onnx(tmp_path, "g (float[3] x) => (float[3] y) { y = Erf(x) }")
    (saved,) = captured(tmp_path, IN_OPENVINO.format(model=str(model)))[1]["models"]
    assert saved["compiler"].startswith("openvino")
    np.testing.assert_array_equal(locate(saved["folder"]).load().inputs["x"], [0.25] * 3)


@pytest.mark.slow
def test_a_model_outlives_a_script_that_dies_in_the_compiler(tmp_path):
    (saved,) = captured(tmp_path, COMPILED)[1]["models"]
    assert "BackendCompilerFailed" in saved["raised"] and "dynamic=true" in saved["compiler"]
    (tmp_path / "app.py").unlink()
    built = torch_models.read(f"{saved['folder']}/model.py")
    (call,) = built.calls
    np.testing.assert_array_equal(built.model(*call.args, **call.kwargs), [3.5, 3.5])


def test_a_script_that_compiles_nothing_leaves_nothing(tmp_path):
    status, found = captured(tmp_path, "pass")
    assert (status, found["models"], (tmp_path / "out").exists()) == (1, [], False)
    assert "does not start" in refusal("capture", "-o", tmp_path / "out", "--", "no-such-program")
