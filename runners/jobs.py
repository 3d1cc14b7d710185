"""The jobs that put a model through a compiler. They run in the worker."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import runpy
from typing import Any

import numpy as np

from nnrepro.runners.interface import Runner, stage

TORCH_RUNS = 3
"""Just-in-time compilers optimise only after their first runs."""


@functools.lru_cache(maxsize=None)
def load_runner(source: str) -> Runner:
    """The `RUNNER` of a built-in module, or of the Python file at that path."""
    is_file = source.endswith(".py")
    found = runpy.run_path(source) if is_file else vars(importlib.import_module("nnrepro.runners." + source))
    runner: Runner = found["RUNNER"]
    return runner


def prepare(source: str, kind: str) -> str:
    """Import the compiler, and return its release."""
    runner = load_runner(source)
    runner.prepare(kind)
    if kind == "torch":
        importlib.import_module("nnrepro.runners.torch_models")
    return release_of(runner)


def release_of(runner: Runner) -> str:
    try:
        return importlib.metadata.version(runner.distribution)
    except importlib.metadata.PackageNotFoundError:
        # Builds from source, and variants such as onnxruntime-gpu, go by other names.
        return str(importlib.import_module(runner.distribution.replace("apache-", "")).__version__)


def flatten(outputs: Any) -> list[Any]:
    """ONNX outputs as a flat list of arrays: sequences are spliced in, and maps give their values."""
    if isinstance(outputs, dict):
        return [np.array([outputs[key] for key in sorted(outputs)])]
    if isinstance(outputs, (list, tuple)):
        return [array for output in outputs for array in flatten(output)]
    return [] if outputs is None else [np.asarray(outputs)]


def run_onnx(source: str, options: dict[str, Any], path: str, inputs: dict[str, Any]) -> Any:
    compile_onnx = load_runner(source).compile_onnx
    assert compile_onnx
    stage("import")
    compiled = compile_onnx(path, inputs, **options)
    if compiled is None:
        return None
    stage("run")
    return {"outputs": flatten(compiled(inputs))}


def run_torch(source: str, options: dict[str, Any], model: dict[str, Any], given: dict[str, Any], cwd: str) -> Any:
    """`given` holds the reference's inputs and weights."""
    import torch

    from nnrepro.runners import torch_models

    runner = load_runner(source)
    assert runner.compile_torch
    scratch = os.getcwd()
    os.chdir(cwd)  # the user's file may open others by relative paths
    module, _ = torch_models.load(**model, adapt=given["adapt"])
    os.chdir(scratch)
    torch_models.restore_state(module, given["names"], given["state"])
    stage("import")
    with torch.no_grad():
        compiled = runner.compile_torch(module, torch_models.unpack(given["inputs"]), **options)
        if compiled is None:
            return None
        stage("run")
        for _ in range(TORCH_RUNS if runner.keeps_structure else 1):
            inputs = torch_models.unpack(given["inputs"])
            outputs = compiled(*inputs)
    if not runner.keeps_structure:
        return {"outputs": flatten(outputs)}
    return {
        "structure": torch_models.structure(torch_models.nesting(outputs)),
        "outputs": [torch_models.to_array(tensor) for tensor in torch_models.tensors_in(outputs)],
        "inputs": [torch_models.to_array(tensor) for tensor in inputs],
    }
