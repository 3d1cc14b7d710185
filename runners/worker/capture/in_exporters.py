"""Wraps `torch.export` and `torch.onnx.export`, and follows what they return to its compiler and its calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from typing import Any, Callable, ContextManager, Mapping

import torch

from nnrepro.runners.worker.capture import onnx_recording, other_sizes, session
from nnrepro.runners.worker.capture.onnx_recording import OnCall
from nnrepro.runners.worker.capture.recording import Recording
from nnrepro.runners.worker.capture.session import Attached, after, arguments_of, harmless
from nnrepro.runners.worker.capture.torch_pickles import uncompiled
from nnrepro.runners.worker.capture.torch_recording import TorchRecording
from nnrepro.runners.worker.torch_models import Call, from_array

_TAKE_PROGRAMS = {"executorch": "executorch", "iree": "iree", "tvm": "tvm", "torch_tensorrt": "torch-tensorrt"}
_ONNX_FLAGS = ("optimize", "do_constant_folding", "keep_initializers_as_inputs", "custom_translation_table")


class Exported:
    """A module that was given to an exporter, with its example call."""

    def __init__(self, module: Any, tool: str, args: Any, kwargs: Any) -> None:
        self.module = uncompiled(module)
        self._model = TorchRecording(self.module, tool, args, kwargs)
        self.recording = self._model.recording
        self.recording.set_options(self._model.settings)
        self.recording.add_call(self._model.call(args, kwargs))
        self.example = Call(tuple(args), dict(kwargs))

    def add_other_sizes(self, given: dict[str, Any]) -> None:
        example = self.example
        with harmless(f"make a call at other sizes for the export at {session.place()}"):
            if given.get("dynamic_shapes"):
                call = other_sizes.by_dynamic_shapes(self.module, example.args, example.kwargs, given["dynamic_shapes"])
            else:
                names, axes = given.get("input_names") or (), given.get("dynamic_axes") or {}
                call = example.bound(other_sizes.by_dynamic_axes(example.tensors, names, axes))
            if [tensor.shape for tensor in Call(*call).tensors] != [tensor.shape for tensor in example.tensors]:
                self.recording.add_made_up_call(self._model.call(*call))

    def calling(self, recording: Recording, args: Any, kwargs: Any) -> ContextManager[None]:
        return recording.calling(self._model.call(args, kwargs))

    def on_call(self, recording: Recording) -> OnCall:
        """Return what turns the arrays that a converted model gets into a call of the module."""

        def calling(arrays: Mapping[str, Any]) -> ContextManager[None]:
            tensors, own = [from_array(array) for array in arrays.values()], self.example.tensors
            if [(tensor.dtype, tensor.ndim) for tensor in tensors] != [(tensor.dtype, tensor.ndim) for tensor in own]:
                recording.note("the converted model takes other inputs than the module, so its calls are left out")
                return contextlib.nullcontext()
            return self.calling(recording, *self.example.bound(tensors))

        return calling


_PROGRAMS: Attached[Exported] = Attached()
_CALLABLES: Attached[tuple[Exported, Recording]] = Attached()
"""This has what runs an export with the module's own arguments."""
_PACKAGES: dict[str, tuple[Exported, Recording]] = {}


def _record_calls(instance: Any, exported: Exported, recording: Recording) -> None:
    """Python looks for `__call__` in the class, so that is where it is wrapped, once."""
    _CALLABLES.setdefault(instance, (exported, recording))
    original = type(instance).__call__
    if getattr(original, "is_recorded", False):
        return

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if session.THREAD.is_inside_compiler or (found := _CALLABLES.get(self)) is None:
            return original(self, *args, **kwargs)
        with found[0].calling(found[1], args, kwargs):
            return original(self, *args, **kwargs)

    vars(call)["is_recorded"] = True
    type(instance).__call__ = call


def _wrap(module: Any, name: str, begin: Callable[[dict[str, Any]], Any]) -> None:
    """`begin` gets a call's arguments. It returns the recording and what to do with the result, or else `None`."""
    original = getattr(module, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        begun = None
        if not session.is_internal(sys._getframe(1)):
            with harmless(f"save the model of {name} at {session.place()}"):
                given = arguments_of(original, args, kwargs)
                begun = begin(given) if given else None
        if begun is None:
            return original(*args, **kwargs)
        recording, finish = begun
        with recording.watching():
            result = original(*args, **kwargs)
        with harmless(f"follow the result of {name}"):
            finish(result)
        return result

    setattr(module, name, wrapper)


def _begin_export(given: dict[str, Any]) -> Any:
    module, args = list(given.values())[:2]
    if not (isinstance(module, torch.nn.Module) and isinstance(args, tuple)):
        return None
    exported = Exported(module, "torch.export.export", args, given.get("kwargs") or {})
    exported.add_other_sizes(given)
    recording = exported.recording
    recording.update(compiler="torch-onnx")  # no other counts it as a failure if the export itself fails
    if given.get("strict"):
        recording.note("it was exported with strict=True, but is checked with PyTorch's default")

    def finish(program: Any) -> None:
        _PROGRAMS.setdefault(program, exported)
        taker = next((name for package, name in _TAKE_PROGRAMS.items() if package in sys.modules), "torch-onnx")
        recording.update(compiler=taker)

    return recording, finish


def wrap_export(module: Any) -> None:
    def watch_module(unlifted: Any, program: Any, *others: Any) -> None:
        if (exported := _PROGRAMS.get(program)) and not session.is_internal(sys._getframe(2)):
            _record_calls(unlifted, exported, exported.recording)

    def inherit(decomposed: Any, program: Any, *others: Any) -> None:
        if exported := _PROGRAMS.get(program):
            _PROGRAMS.setdefault(decomposed, exported)

    _wrap(module, "export", _begin_export)
    after(module.ExportedProgram, "module", watch_module)
    after(module.ExportedProgram, "run_decompositions", inherit)


def converted(model: Any, example: Any, tool: str, kwargs: Any = None) -> Exported | None:
    """Record what a converter gets: a module with an example, or a program that the script has exported."""
    if (known := _PROGRAMS.get(model)) is not None:
        return known
    if type(model).__name__ == "ExportedProgram":
        session.tell(f"the program of {tool} at {session.place()} was not exported here; check its .pt2 itself")
    if not isinstance(model, (torch.nn.Module, torch.jit.ScriptFunction)) or example is None:
        return None
    if isinstance(example, Mapping) and not kwargs:
        return Exported(model, tool, (), example)
    return Exported(model, tool, example if isinstance(example, (tuple, list)) else (example,), kwargs or {})


def _onnx_options(export: Any, given: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(export).parameters.items()}
    flags = {f"flag.{name}": given[name] for name in _ONNX_FLAGS if name in given and given[name] != defaults.get(name)}
    opset = given.get("opset_version") or torch.onnx._constants.ONNX_DEFAULT_OPSET
    return {"dynamo": bool(given.get("dynamo", defaults.get("dynamo"))), "opset": opset, **flags}


def _begin_onnx_export(given: dict[str, Any]) -> Any:
    args, kwargs = given.get("args", ()), given.get("kwargs") or {}
    if isinstance(args, tuple) and args and isinstance(args[-1], dict) and "kwargs" not in given:
        args, kwargs = args[:-1], args[-1]  # both exporters take a last dict as the keyword arguments
    exported = converted(given.get("model"), args, "torch.onnx.export", kwargs)
    if exported is None:
        return None
    exported.add_other_sizes(given)
    recording = exported.recording.given_to("torch-onnx", _onnx_options(torch.onnx.export, given), "torch.onnx.export")

    def saved(_: Any, program: Any, file: Any, *others: Any) -> None:
        if (found := _CALLABLES.get(program)) and onnx_recording.is_onnx(file):
            onnx_recording.EXPORTS[onnx_recording.digest_of(file)] = found[0].on_call(found[1])

    def finish(program: Any) -> None:
        if onnx_recording.is_onnx(given.get("f")):
            onnx_recording.EXPORTS[onnx_recording.digest_of(given["f"])] = exported.on_call(recording)
        if callable(program):
            if not getattr(type(program).__call__, "is_recorded", False):
                after(type(program), "save", saved)
            _record_calls(program, exported, recording)

    return recording, finish


def wrap_onnx_export(module: Any) -> None:
    _wrap(module, "export", _begin_onnx_export)


def _begin_aot(given: dict[str, Any]) -> Any:
    exported = converted(given.get("exported_program"), None, "aoti_compile_and_package")
    if exported is None:
        return None
    flags = {f"flag.{name}": value for name, value in (given.get("inductor_configs") or {}).items()}
    recording = exported.recording.given_to("inductor", {"aot": True, **flags}, "aoti_compile_and_package")

    def finish(package: Any) -> None:
        if isinstance(package, (str, os.PathLike)):
            _PACKAGES[os.path.abspath(package)] = exported, recording

    return recording, finish


def wrap_aot_inductor(module: Any) -> None:
    def loaded(compiled: Any, path: Any, *others: Any) -> None:
        if isinstance(path, (str, os.PathLike)) and os.path.abspath(path) in _PACKAGES:
            _record_calls(compiled, *_PACKAGES[os.path.abspath(path)])

    _wrap(module, "aoti_compile_and_package", _begin_aot)
    after(module, "aoti_load_package", loaded)
