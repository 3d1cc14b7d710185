"""Loads a captured PyTorch model and its calls. The `model.py` in a capture's folder calls this."""

from __future__ import annotations

import importlib
import io
import json
import marshal
import os
import pickle
import sys
import types
from typing import Any
from unittest import mock

import torch

from nnrepro.runners.worker.capture.recording import FILE

WEIGHTS = "model.pickle"
SOURCE = '''"""Loads the model that `nnrepro capture` saved here, and the calls that capture.json lists."""

from nnrepro.runners.worker.capture.replay import Replay

CAPTURED_AT = {time!r}
"""This tells the file from that of another capture, so that no reduction resumes on the wrong model."""

replay = Replay(__file__)


def build():
    return (replay.model, *replay.calls[0])


def calls():
    return replay.calls
'''


def import_cloudpickle(site_packages: str) -> None:
    """Import cloudpickle, from nnrepro's own environment if this interpreter lacks it."""
    with mock.patch.object(sys, "path", [*sys.path, site_packages]):
        importlib.import_module("cloudpickle")


def _not_compiled(model: Any = None, **settings: Any) -> Any:
    return _not_compiled if model is None else model


class Replay:
    """Pickles name the public methods of this class, so those are part of the stored format."""

    def __init__(self, model_file: str) -> None:
        self._folder = os.path.dirname(os.path.abspath(model_file))
        self._shared: list[Any] = []
        self._codes: dict[bytes, Any] = {}
        self._globals: dict[str, dict[str, Any]] = {}
        with open(os.path.join(self._folder, FILE), encoding="utf-8") as file:
            facts = json.load(file)
        self._prepare(facts["interpreter"])
        if not facts["calls"]:
            raise RuntimeError("none of this model's calls could be saved")
        # The script's modules may compile what they define, but only the check is to do that.
        with mock.patch.object(torch, "compile", _not_compiled, create=True):
            self.model, patches, self._shared = self._load(WEIGHTS, mmap=True)
            self.calls = [self._load(os.path.basename(name)) for name in facts["calls"]]
        for owner, name, replacement in patches:
            setattr(owner, name, replacement)
        for shared in self._shared:
            if facts["eval"] and isinstance(shared, torch.nn.Module):
                shared.training = False
        torch.set_grad_enabled(facts["grad"])
        if facts["autocast"]:
            torch.set_autocast_enabled("cpu", True)
            torch.set_autocast_dtype("cpu", getattr(torch, facts["autocast"]))

    def _prepare(self, interpreter: dict[str, Any]) -> None:
        if interpreter["version"] != list(sys.version_info[:2]):
            version = ".".join(map(str, interpreter["version"]))
            raise RuntimeError(f"it was captured in Python {version}, whose code only that runs; install nnrepro there")
        first, *others = interpreter["path"]
        if first not in sys.path:
            sys.path.insert(0, first)
        sys.path.extend(entry for entry in others if entry not in sys.path)
        import_cloudpickle(interpreter["cloudpickle"])

    def _load(self, name: str, **how: Any) -> Any:
        replay = self

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if module == __name__:
                    return getattr(replay, name.rpartition(".")[2])
                return super().find_class(module, name)

        reader = types.SimpleNamespace(Unpickler=Unpickler, __name__=__name__)
        return torch.load(os.path.join(self._folder, name), "cpu", reader, weights_only=False, **how)

    def shared(self, index: int) -> Any:
        """Return a part of the model that a call refers to."""
        return self._shared[index]

    def code(self, data: bytes) -> Any:
        """Dynamo knows code by its identity, so calls that passed the same code have to get one object."""
        return self._codes.setdefault(data, marshal.loads(data))

    def script_globals(self, name: str, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the globals for the functions of one of the script's modules, without running that module.

        Dynamo finds a function's globals by importing their `__name__`, so they get a module of their own.
        """
        if name not in self._globals:
            module = types.ModuleType("captured_" + name.strip("_").replace(".", "_"))
            sys.modules[module.__name__] = module
            vars(module).update(attributes)
            self._globals[name] = vars(module)
        return self._globals[name]

    def library_globals(self, name: str) -> dict[str, Any]:
        return vars(importlib.import_module(name))

    def same(self, value: Any) -> Any:
        return value

    def torchscript(self, data: bytes) -> Any:
        return torch.jit.load(io.BytesIO(data), map_location="cpu")
