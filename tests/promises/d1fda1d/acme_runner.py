"""A stand-in for a user's compiler, with planted faults. It uses every name of the released runner interface."""

import hashlib
import os

from nnrepro.runners.interface import (
    QUANTISED,
    Fallback,
    NotApplicable,
    Runner,
    Unavailable,
    Unsupported,
    plainly,
    stage,
)


@plainly(lambda path, arrays: None)
def note_check(path, arrays):
    """Add a fingerprint of this model and its inputs to the file that ACME_CHECKS names."""
    with open(path, "rb") as model:
        digest = hashlib.sha256(model.read() + b"".join(array.tobytes() for array in arrays))
    with open(os.environ.get("ACME_CHECKS", os.devnull), "a") as checks:
        print(digest.hexdigest()[:12], file=checks)


def prepare(kind):
    import onnx.reference  # noqa: F401


def compile_onnx(path, inputs, mode):
    import onnx.reference

    note_check(path, inputs.values())
    model = onnx.load(path)
    stage("compile")
    if mode == "unsupported":
        raise Unsupported("Abs", "Neg")
    if mode == "refusal":
        raise RuntimeError("no kernel for Abs")
    if mode == "fallback":
        raise Fallback("all of it stayed on the host")
    if mode == "not-applicable":
        raise NotApplicable("the importer gave up")
    if mode == "unavailable":
        raise Unavailable("there is no licence")
    if mode == "no-device":
        return None
    absolute = [node.output[0] for node in model.graph.node if node.op_type == "Abs"]
    for node in model.graph.node:
        if mode == "fuse" and node.op_type == "Neg" and node.input[0] in absolute:
            raise RuntimeError(f"fuse.cc:212 cannot fold 'Abs' into {node.output[0]!r} (tile [8, 16]) at 0x7f3a10")
    evaluator = onnx.reference.ReferenceEvaluator(model)
    return lambda inputs: evaluator.run(None, inputs)


def compile_torch(module, inputs):
    path = module.forward.__code__.co_filename
    note_check(path, [tensor.numpy() for tensor in inputs])
    stage("compile")
    with open(path) as source:
        if "flip(" in source.read():
            raise RuntimeError("cannot reverse an axis")
    return module


RUNNER = Runner(
    name="acme",
    distribution="acme-compiler",
    install="put this folder on PYTHONPATH",
    compile_onnx=compile_onnx,
    compile_torch=compile_torch,
    prepare=prepare,
    requirements=lambda release: ["onnx"],
    options={
        "mode": [
            "fuse",
            "plain",
            "int8",
            "unsupported",
            "refusal",
            "fallback",
            "not-applicable",
            "unavailable",
            "no-device",
        ]
    },
    refusals=[r"no kernel for (\w+)"],
    keeps_structure=True,
    takes_torchscript=False,
    precision=lambda options: QUANTISED if options["mode"] == "int8" else "float64",
    needs=["onnx"],
    modules=["onnx.reference"],
    on_pypi=False,
    reason_in_log={"run": r"ACME: (.*)"},
    runs_on_host=False,
    tried=True,
)
