"""Starts the capture in each Python process of the user's command, which finds a copy of this as `sitecustomize`."""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import types


def _mount_runners(folder: str) -> None:
    """Make `nnrepro.runners` importable in an interpreter that does not have this nnrepro."""
    for name, path in (("nnrepro", []), ("nnrepro.runners", [folder])):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = path


def _start() -> None:
    here = os.path.dirname(__file__)
    with open(os.path.join(here, "plan.json"), encoding="utf-8") as file:
        plan = json.load(file)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    found = importlib.util.find_spec("nnrepro")
    if not found or found.origin != plan["nnrepro"]:
        _mount_runners(plan["runners"])
    importlib.import_module("nnrepro.runners.worker.capture.hooks").install(plan)


def _run_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
    _run_hidden_sitecustomize()
