"""Saves a PyTorch model and its calls, with the script's own code, so that `replay` needs no script."""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import operator
import os
import sys
import sysconfig
import threading
import types
from typing import Any, Iterator

import torch

from nnrepro.runners.worker.capture.replay import Replay, import_cloudpickle
from nnrepro.runners.worker.capture.session import PLAN, Attached

LARGE_STORAGE = 1 << 20
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_OPERATORS = ("OpOverload", "OpOverloadPacket", "HigherOrderOperator")

UNCOMPILED: Attached[Any] = Attached()
"""This maps what `torch.compile` returned to what it was given."""


def uncompiled(value: Any) -> Any:
    while True:
        if isinstance(value, torch.nn.Module) and type(value).__name__ == "OptimizedModule":
            value = value._orig_mod
        elif type(value) is types.FunctionType and UNCOMPILED.get(value) is not None:
            value = UNCOMPILED.get(value)
        else:
            return value


def _is_running(name: str) -> bool:
    """Say whether to import this module would be to run the script again."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return name in ("__main__", "__mp_main__") or getattr(spec, "_initializing", False)


def _is_from_library(function: types.FunctionType) -> bool:
    scope = function.__globals__
    name, file = scope.get("__name__", ""), str(scope.get("__file__"))
    is_installed = "-packages" + os.sep in file or file.startswith(sysconfig.get_path("stdlib"))
    return is_installed and getattr(sys.modules.get(name), "__dict__", None) is scope and not _is_running(name)


def _patches() -> Iterator[tuple[Any, str, Any]]:
    """Yield each function of the script's that it has put into another module, or into a class of one."""
    running = {name for name in list(sys.modules) if type(sys.modules.get(name)) is types.ModuleType}
    running = set(filter(_is_running, running))
    for name, module in list(sys.modules.items()):
        if (
            name in running
            or type(module) is not types.ModuleType
            or name.partition(".")[0] in sys.builtin_module_names
        ):
            continue
        values = list(vars(module).values())
        classes = [value for value in values if issubclass(type(value), type) and vars(value).get("__module__") == name]
        for owner in (module, *classes):
            for attribute, value in list(vars(owner).items()):
                if type(value) is types.FunctionType:
                    function = uncompiled(value)
                    if getattr(function, "__globals__", {}).get("__name__") in running:
                        yield owner, attribute, function


def _compact(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the same view of only the memory that it spans, for a batch that is a slice of a whole data set."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if not tensor.numel() or tensor.untyped_storage().nbytes() < LARGE_STORAGE + 4 * span * tensor.element_size():
        return None
    view = tensor.detach().as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    vars(view).update(vars(tensor))
    return view.requires_grad_(tensor.requires_grad)


class _Made:
    """It is unpickled as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def _substitute(value: Any) -> Any:
    """Return how to make something that pickle refuses, or `None` if this knows no way."""
    kind = type(value)
    if issubclass(kind, types.ModuleType) and value.__name__.startswith("torch.ops"):
        return operator.attrgetter(value.__name__.partition(".")[2]), (torch,)
    if issubclass(kind, types.ModuleType) and value is sys.modules.get(value.__name__, kind):
        return importlib.import_module, (value.__name__,)
    if kind.__module__.startswith("torch.") and any(base.__name__ in _OPERATORS for base in kind.__mro__):
        name = f"higher_order.{value.name()}" if hasattr(value, "non_fallthrough_keys") else str(value)
        return operator.attrgetter(f"ops.{name}"), (torch,)
    if issubclass(kind, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        archive = io.BytesIO()
        torch.jit.save(value, archive)
        return Replay.torchscript, (archive.getvalue(),)
    if kind in _LOCKS:
        return _LOCKS[kind], ()
    if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr) and (value.closed or not value.readable()):
        return io.StringIO, ()  # a log
    if kind is types.FunctionType and vars(value).get("_torchdynamo_disable") and "__wrapped__" in vars(value):
        return torch.compiler.disable, (value.__wrapped__,)
    return None


class Saver:
    """Saves one model. Its calls then refer to the model's modules, functions and classes, and do not copy them."""

    def __init__(self) -> None:
        self._indices: Attached[int] = Attached()
        self._parts: list[Any] = []
        self.globals_read: list[tuple[dict[str, Any], str]] = []
        """These are the script's variables that the model's code names."""

    def save_model(self, model: Any, callables: list[Any], path: str) -> list[torch.nn.Module]:
        """Save the model, and the `callables` that it is called with. Return all the modules that this reached."""
        # The list of parts fills up while what comes before it is pickled.
        self._dump((_Made(operator.getitem, (model, callables), 0), list(_patches()), self._parts), path, True)
        parts, self._parts = self._parts, []
        return [part for part in parts if isinstance(part, torch.nn.Module)]

    def save_call(self, args: Any, kwargs: Any, path: str) -> None:
        self._dump((tuple(args), dict(kwargs)), path, False)

    def _function(self, function: types.FunctionType, by_value: Any, is_model: bool) -> Any:
        """Change cloudpickle's way to make a function, which gives it globals that belong to no module."""
        make, (code, _, *others), (attributes, slots), *rest = by_value
        scope = function.__globals__
        if _is_from_library(function):
            where, slots = _Made(Replay.library_globals, scope["__name__"]), {**slots, "__globals__": {}}
        else:
            name = str(scope.get("__name__"))
            if getattr(sys.modules.get(name), "__dict__", None) is not scope:
                name += f"_{id(scope)}"  # `exec` has made it, as torch.fx does
            where = _Made(Replay.script_globals, name, {key: scope.get(key) for key in ("__package__", "__file__")})
            if is_model:
                self.globals_read += [(scope, variable) for variable in slots["__globals__"]]
        # Annotations can name what cannot be pickled, and are of no use in a call.
        return (make, (code, where, *others), (attributes, {**slots, "__annotations__": {}}), *rest)

    def _reduce(self, value: Any, by_default: Any, is_model: bool) -> Any:
        index = self._indices.get(value)
        if index is not None and not is_model:
            return Replay.shared, (index,)
        kind = type(value)
        if kind is types.CodeType:
            return Replay.code, (marshal.dumps(value, 2),)  # later versions depend on reference counts
        if kind is types.FunctionType or issubclass(kind, torch.nn.Module):
            if uncompiled(value) is not value:
                return Replay.same, (uncompiled(value),)
        elif kind is torch.Tensor and not is_model and (compact := _compact(value)) is not None:
            return Replay.same, (compact,)
        reduced = by_default(value)
        if kind is not types.FunctionType or reduced is not NotImplemented:
            if substitute := _substitute(value):
                reduced = substitute
            elif kind is types.FunctionType:
                reduced = self._function(value, reduced, is_model)
        is_code = callable(value) and reduced is not NotImplemented
        if is_model and index is None and (is_code or issubclass(kind, torch.nn.Module)):
            self._indices.setdefault(value, len(self._parts))
            self._parts.append(value)
        return reduced

    def _dump(self, value: Any, path: str, is_model: bool) -> None:
        import_cloudpickle(PLAN["cloudpickle"])
        import cloudpickle

        reduce = functools.partial(self._reduce, is_model=is_model)

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                return reduce(value, super().reducer_override)

        importing = [module for name, module in list(sys.modules.items()) if name != "__main__" and _is_running(name)]
        for module in importing:
            cloudpickle.register_pickle_by_value(module)
        try:
            torch.save(value, path, types.SimpleNamespace(Pickler=Pickler, __name__=__name__), pickle_protocol=4)
        finally:
            for module in importing:
                cloudpickle.unregister_pickle_by_value(module)
