"""What a trivial `check` and a bundle cost, beside another checkout's: `python benchmarks/startup.py OTHER/.venv/bin`.

The two take turns, and each figure is the median of three runs after one that fills the caches.
"""

import argparse
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from measure import BIN

RELU = '<ir_version: 10, opset_import: ["": 18]>\nmain (float[2,3] x) => (float[2,3] y) { y = Relu(x) }\n'
BUNDLED = {"onnx": ("ort_layernorm_keepdims0", "onnxruntime"), "torch": ("inductor_copy_then_bump", "inductor")}


def cost(command):
    """The command's CPU seconds, with those of all its processes, and its wall seconds."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    subprocess.run(list(map(str, command)), capture_output=True, check=True)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic() - began
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, wall


def compare(title, arguments, other, runs):
    """`arguments` gives the command's arguments for a new, empty folder."""
    costs = {BIN: [], other: []}
    for _ in range(1 + runs):
        for programs, seen in costs.items():
            with tempfile.TemporaryDirectory() as folder:
                seen.append(cost([programs / "nnrepro", *arguments(folder)]))
    for column, name in enumerate(("CPU", "wall")):
        ours, theirs = (statistics.median(run[column] for run in seen[1:]) for seen in costs.values())
        print(f"{title}, {name} time: {ours:.2f} s against {theirs:.2f} s, which is {ours / theirs:.2f}", flush=True)


def compare_checks(scratch, other, runs):
    (scratch / "relu.onnxtxt").write_text(RELU)
    compare("check", lambda folder: ["check", scratch / "relu.onnxtxt", "-c", "onnxruntime"], other, runs)


def compare_bundles(kind, scratch, other, runs):
    """A fresh reduction records no other compiler, so `bundle` asks them. The other checkout writes it for both."""
    entry, compiler = BUNDLED[kind]
    cost([other / "nnrepro", "reduce", entry, "-c", compiler, "-o", scratch / kind])
    compare(f"bundle of {entry}", lambda folder: ["bundle", scratch / kind, "-c", compiler, "-o", folder], other, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder that holds the other checkout's `nnrepro` command")
    parser.add_argument("--only", nargs="+", choices=["check", *BUNDLED], default=["check", *BUNDLED])
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in flags.only:
            if part == "check":
                compare_checks(Path(scratch), flags.other.absolute(), flags.runs)
            else:
                compare_bundles(part, Path(scratch), flags.other.absolute(), flags.runs)
