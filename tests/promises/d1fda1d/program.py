"""A user's program. It uses every name of the released Python API, and every argument of its two functions."""

import sys
from pathlib import Path

import numpy as np
import onnx.parser

import nnrepro
from nnrepro import InputError, NothingToReduce, Outcome, Reduction, Signature, Stage, Verdict

model = onnx.parser.parse_model(Path("net.onnxtxt").read_text())
inputs = {"x": np.ones((2, 4), np.float32)}
limits = {"python": sys.executable, "timeout": 200, "memory": "8G", "rtol": 1e-3, "atol": 1e-3}

verdict = nnrepro.check(model, inputs, compiler="acme_runner.py", **limits)
print(isinstance(verdict, Verdict), verdict.outcome is Outcome.ERROR, verdict.stage is Stage.COMPILE)
print(verdict.outcome.is_failure, verdict.message, verdict.message.partition(": ")[2] in verdict.log)
signature = verdict.signature
print(isinstance(signature, Signature), signature.kind, signature.message, signature.frame, signature.operators)
print(verdict.difference, verdict.amplified_rounding, verdict.disputed, "compile" in verdict.timings)
print(verdict.to_json()["signature"])

result = nnrepro.reduce(model, inputs, compiler="acme_runner.py", output="reduced", budget=600, jobs=2, **limits)
print(isinstance(result, Reduction), result.folder.name, result.ops_before, result.ops_after, result.stop_reason)
print(result.verified, result.original_weights, result.signature, "Neg" in result.code)

try:
    nnrepro.reduce("net.onnxtxt", compiler="acme_runner.py:mode=plain", output="nothing")
except NothingToReduce:
    print("nothing to reduce")
try:
    nnrepro.check("missing.onnx", compiler="acme_runner.py")
except InputError:
    print("bad input")
