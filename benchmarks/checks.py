"""The checks that `speed.py` times against a script that only runs the model."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from measure import BIN
from models import build

from nnrepro.hosts.registry import interpreter_for, parse_compiler

RKNN = "rknn==2.5.0"
RUN_IT = """import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[1][:-4] + "npz")))"""


def in_float16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = path.with_name(f"{path.stem}_float16.onnx")
    if not half.exists():
        # With seeded weights, DeepLabV3's second head overflows float16, so only the first is kept.
        graph = onnx.load(path).graph
        onnx.utils.extract_model(path, half, [graph.input[0].name], [graph.output[0].name])
        onnx.save(convert_float_to_float16(onnx.load(half), keep_io_types=True), half)
    return half


def on_onnx_runtime(path):
    (port,) = onnx.load(path).graph.input
    shape = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
    np.savez(path.with_suffix(".npz"), **{port.name: np.random.default_rng(0).standard_normal(shape, np.float32)})
    return path, "onnxruntime", [sys.executable, "-c", RUN_IT, path]


def on_rknn(path):
    script = Path(__file__).absolute().with_name("vendor_calls.py")
    return path, RKNN, [interpreter_for(parse_compiler(RKNN), None), script, "rknn", "fp16", path]


ROWS = {
    "resnext": lambda folder: on_onnx_runtime(build("resnext", folder)),
    "deeplab_float16": lambda folder: on_onnx_runtime(in_float16(build("deeplab", folder))),
    "text_reader": lambda folder: on_rknn(folder / "text_reader.onnx"),
}


def timed(command):
    """Return the seconds until it ends, the seconds until it prints the agreement, and what it printed."""
    began, told, lines = time.monotonic(), None, []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, **pipes) as process:
        for line in process.stdout:
            lines.append(line)
            if told is None and "cosine" in line:
                told = time.monotonic() - began
    return time.monotonic() - began, told, lines


def measured(name, folder):
    """Return the compiler, the outcome, and the seconds of the script, of `check`, and of that until `agreement`."""
    path, compiler, script = ROWS[name](folder)
    alone = timed(script)[0]
    seconds, told, lines = timed([BIN / "nnrepro", "check", path, "-c", compiler, "--timeout", "600"])
    outcome = next((line.split()[0] for line in lines if f" on {compiler.partition('=')[0]}" in line), "none")
    return compiler, outcome, alone, seconds, told
