"""The jobs that put a model through a compiler. They run in the worker."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import runpy
from typing import Any, Iterator

import numpy as np

from nnrepro.runners.interface import NotApplicable, Runner, next_call, stage
from nnrepro.runners.worker.releases import release_of

TORCH_RUNS = 3
"""Just-in-time compilers optimise only after their first runs."""


@functools.lru_cache(maxsize=None)
def load_runner(source: str) -> Runner:
    """The `RUNNER` of a built-in module, or of the Python file at that path."""
    is_file = source.endswith(".py")
    found = runpy.run_path(source) if is_file else vars(importlib.import_module("nnrepro.runners." + source))
    runner: Runner = found["RUNNER"]
    return runner


def prepare(source: str, kind: str, options: str = "{}") -> str:
    """Import the compiler, and return its release."""
    runner = load_runner(source)
    runner.prepare(kind)
    if runner.prepare_options:
        runner.prepare_options(json.loads(options))
    if kind == "torch":
        importlib.import_module("nnrepro.runners.worker.torch_models")
    return release_of(runner)


def flatten(outputs: Any) -> list[Any]:
    """ONNX outputs as a flat list of arrays: sequences are spliced in, and maps give their values.

    They are copies, since a runtime may write the next call's results to the same buffers.
    """
    if isinstance(outputs, dict):
        return [np.array([outputs[key] for key in sorted(outputs)])]
    if isinstance(outputs, (list, tuple)):
        return [array for output in outputs for array in flatten(output)]
    return [] if outputs is None else [np.array(outputs)]


@contextlib.contextmanager
def _our_step() -> Iterator[None]:
    """Keep an exception in nnrepro's own code from counting against the compiler."""
    try:
        yield
    except Exception as error:
        raise NotApplicable(f"nnrepro could not pass the tensors: {type(error).__name__}: {error}") from error


def run_onnx(source: str, options: dict[str, Any], path: str, inputs: dict[str, Any], later_inputs: Any = ()) -> Any:
    compile_onnx = load_runner(source).compile_onnx
    assert compile_onnx
    stage("import")
    compiled = compile_onnx(path, inputs, **options)
    if compiled is None:
        return None
    stage("run")
    calls = []
    for number, arrays in enumerate([inputs, *later_inputs], 1):
        next_call(number)
        outputs = compiled(arrays)
        with _our_step():
            calls.append({"outputs": flatten(outputs)})
    return [_joined(calls)]


def run_torch(source: str, options: dict[str, Any], model: dict[str, Any], given: dict[str, Any], cwd: str) -> Any:
    """`given` holds the reference's inputs and weights; `torch_calls` describes it."""
    from nnrepro.runners.worker import torch_calls, torch_export, torch_models

    runner = load_runner(source)
    assert runner.compile_torch
    scratch = os.getcwd()
    os.chdir(cwd)  # the user's file may open others by relative paths
    built = torch_models.read(**model)
    os.chdir(scratch)
    calls = torch_calls.Calls(built, given)
    torch_models.restore_state(calls.owner, given["names"], given["state"])
    is_python = given["is_python"] and runner.compiles_python(options)
    subject = built.model if is_python else built.module(given["adapt"])
    options = {**torch_calls.runner_arguments(given, runner.compile_torch), **options}
    inputs = calls.inputs(0)
    programs: list[Any] = []
    torch_export.on_program = programs.append
    stage("import")
    with calls.mode.entered():
        compiled = runner.compile_torch(subject, inputs, **options)
    if compiled is None:
        return None
    if not runner.compiles_python(options):
        stage("run")
    if programs and given["dynamic_axes"]:
        torch_export.require_sizes(programs[-1], [calls.inputs(number) for number in calls.numbers])
    if not runner.keeps_structure:
        return [_joined([_flat_call(calls, compiled, number) for number in calls.numbers])]
    runs = []
    for _ in range(1 if is_python and given["has_python_state"] else TORCH_RUNS):
        with _our_step():
            calls.start_again()
        runs.append(_joined([_whole_call(calls, compiled, number, is_python) for number in calls.numbers]))
    return runs


def _joined(calls: list[dict[str, Any]]) -> dict[str, Any]:
    """Return one run: what its first call did, and under "later" what the others did."""
    return {**calls[0], "later": calls[1:]}


def _flat_call(calls: Any, compiled: Any, number: int) -> dict[str, Any]:
    """Call a compiled model that only returns a list of arrays."""
    next_call(number + 1)
    with _our_step():
        inputs = [tensor.detach() for tensor in calls.inputs(number)]
    with calls.mode._replace(grad=False).entered():
        outputs = compiled(*inputs)
    with _our_step():
        return {"outputs": flatten(outputs)}


def _whole_call(calls: Any, compiled: Any, number: int, is_python: bool) -> dict[str, Any]:
    """Call a compiled model that behaves as eager does, and return all that the call did."""
    next_call(number + 1)
    with _our_step():
        inputs = calls.inputs(number)
    made = calls.make(compiled, number, inputs, is_flat=not is_python)
    with _our_step():
        return dict(calls.as_arrays(made))
