"""The known compilers, and the `name[==release][:option=value,...]` syntax that picks one."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from nnrepro.errors import InputError, unknown
from nnrepro.runners.environments import python_for
from nnrepro.runners.interface import Runner
from nnrepro.runners.jobs import load_runner

BUILT_IN = (
    *("onnxruntime", "openvino", "tvm", "iree", "inductor", "torchscript", "torch-onnx", "executorch", "ethos-u"),
    *("neuron", "neuronx", "torch-tensorrt", "tensorrt", "tvm-relay", "vitis-ai"),
)
OTHER_SDKS = {"vitis-ai:flow=onnxruntime": "vitis_ai_onnxruntime"}
"""Options that pick an SDK with its own packages and releases, and so a runner of its own."""
ENTRY_POINTS = "nnrepro.runners"


class NotInstalled(InputError):
    """The compiler is not in the environment at hand."""


@functools.cache
def sources() -> dict[str, str]:
    """For each compiler, its module here, or the file of the module that an entry point names."""
    found = {name: name.replace("-", "_") for name in BUILT_IN}
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        with contextlib.suppress(ImportError):  # a broken package must not take the other compilers with it
            if (spec := importlib.util.find_spec(point.module)) and spec.origin:
                found.setdefault(point.name, spec.origin)
    return found


def _runner(source: str) -> Runner:
    try:
        runner = load_runner(source)
    except Exception as error:
        reason = "it defines no RUNNER" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise InputError(f"the runner {source} does not load ({reason}); see docs/adding-a-compiler.md") from error
    if not isinstance(runner, Runner) or not (runner.compile_onnx or runner.compile_torch):
        raise InputError(f"RUNNER in {source} has to be a Runner with compile_onnx or compile_torch")
    return runner


@dataclass(frozen=True)
class Compiler:
    name: str
    source: str
    """A module of this package, or the path of a runner's file."""
    options: tuple[tuple[str, Any], ...] = ()
    """All of them, with defaults filled in."""
    release: str | None = None
    """The release that the user asked for."""

    @property
    def runner(self) -> Runner:
        return load_runner(self.source)

    def takes(self, kind: str) -> bool:
        """A PyTorch model reaches an ONNX-only compiler by export."""
        return kind == "torch" or self.runner.compile_onnx is not None

    def for_kind(self, kind: str) -> "Compiler":
        """With the options that do not bear on this kind of model at their defaults."""
        defaults = {key: values[0] for key, values in self.runner.options.items()}
        return replace(self, options=tuple((defaults | self.options_for(kind)).items()))

    def options_for(self, kind: str) -> dict[str, Any]:
        """Those that the runner's function for this kind of model takes."""
        function = (kind == "torch" and self.runner.compile_torch) or self.runner.compile_onnx
        taken = inspect.signature(function).parameters if function else {}
        return {key: value for key, value in self.options if key in taken}

    @property
    def precision(self) -> str:
        precision = self.runner.precision
        return precision(dict(self.options)) if callable(precision) else precision

    @property
    def pinned(self) -> str:
        """As the user would write it: with the release or the file, if they named one."""
        head = self.name if self.source in (sources().get(self.name), *OTHER_SDKS.values()) else self.source
        return head + (f"=={self.release}" if self.release else "") + str(self).removeprefix(self.name)

    def __str__(self) -> str:
        changed = [f"{key}={spell(value)}" for key, value in self.options if value != self.runner.options[key][0]]
        return self.name + (":" + ",".join(changed) if changed else "")


def spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_compiler(text: str) -> Compiler:
    head, _, tail = text.partition(":")
    name, pinned, release = (part.strip() for part in head.partition("=="))
    if name not in sources() and not name.endswith(".py"):
        raise unknown("compiler", name, sources())
    source = sources().get(name) or os.path.abspath(name)
    runner = _runner(source)
    name = name if name in sources() else runner.name
    if pinned:
        try:
            Version(release)
        except InvalidVersion:
            raise InputError(f"{release!r} is not a release; write it like {name}==1.2.0") from None
    allowed = runner.options
    options = {key: values[0] for key, values in allowed.items()}
    for setting in filter(str.strip, tail.split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        if key not in allowed:
            raise unknown(f"{name} option", key, allowed)
        if not value:
            raise InputError(f"the {name} option {key} needs a value; write it like {key}={spell(options[key])}")
        choices = {spell(choice): choice for choice in allowed[key]}
        if value.lower() not in choices and len(choices) > 1:
            raise unknown(f"value for {name}:{key}", value, choices)
        options[key] = choices.get(value.lower(), value)
    if source == sources().get(name):
        source = next(filter(None, (OTHER_SDKS.get(f"{name}:{key}={options[key]}") for key in options)), source)
    return Compiler(name, source, tuple(options.items()), release or None)


def canonical(text: str) -> str:
    """One spelling for each choice of options. A compiler that is not known here may be someone's own."""
    return str(parse_compiler(text)) if re.split("[:=]", text)[0].strip() in sources() else text


_LOOK_UP = """
import importlib.machinery, importlib.metadata, importlib.util, json, sys

def exists(module):
    top, *parts = module.split(".")
    spec = importlib.util.find_spec(top)
    for part in parts:  # importlib.util would import the packages above it
        folders = list(spec and spec.submodule_search_locations or [])
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    return spec is not None

def release(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "unknown" if exists(name.replace("apache-", "")) else None

def look_up(distribution, needs, modules):
    return release(distribution) if all(map(release, needs)) and all(map(exists, modules)) else None

print("\\n" + json.dumps([look_up(*wanted) for wanted in json.loads(sys.argv[1])]))
"""


def _look_up(python: str | None, runners: list[Runner]) -> list[str | None]:
    """The releases in that interpreter's environment, found without importing any."""
    wanted = [[runner.distribution, list(runner.needs), list(runner.modules)] for runner in runners]
    program = os.path.abspath(shutil.which(python) or python) if python else sys.executable
    try:
        # In an empty folder, where nothing can pass for an installed package.
        with tempfile.TemporaryDirectory() as empty:
            command = [program, "-c", _LOOK_UP, json.dumps(wanted)]
            done = subprocess.run(command, capture_output=True, check=True, cwd=empty, stdin=subprocess.DEVNULL)
        found: list[str | None] = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
        raise InputError(
            f"--python {python} does not run as Python 3.8 or later; give an interpreter's path"
        ) from error
    return found


@functools.cache
def installed_releases(python: str | None = None) -> dict[str, str | None]:
    listed = sources() | OTHER_SDKS
    return dict(zip(listed, _look_up(python, [*map(_runner, listed.values())]), strict=True))


def installed_compilers(python: str | None = None) -> list[Compiler]:
    return [parse_compiler(name) for name, release in installed_releases(python).items() if release]


@functools.cache
def interpreter_for(compiler: Compiler, python: str | None) -> str | None:
    """`python` if the user gave one; otherwise an environment for the release that they named, unless ours has it."""
    if python or not compiler.release:
        return python
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, InputError):
        ours = [importlib.metadata.version(name) for name in (compiler.runner.distribution, *compiler.runner.needs)]
        require_release(compiler, ours[0])
        return None
    if not compiler.runner.on_pypi:
        raise NotInstalled(f"nnrepro cannot install {compiler.name}; get {compiler.runner.install}, and pass --python")
    return python_for(compiler.runner, compiler.release)


def require_installed(compiler: Compiler, python: str | None) -> None:
    python = interpreter_for(compiler, python)
    is_listed = sources().get(compiler.name) == compiler.source
    release = installed_releases(python)[compiler.name] if is_listed else _look_up(python, [compiler.runner])[0]
    if release is None:
        where = f"in {python}" if python else "here"
        raise NotInstalled(f"{compiler.name} is not installed {where}; get it with: {compiler.runner.install}")
    if release != "unknown":
        require_release(compiler, release)


def require_release(compiler: Compiler, release: str) -> None:
    if compiler.release and not SpecifierSet(f"=={compiler.release}").contains(release, prereleases=True):
        raise InputError(
            f"{compiler.name} {release} is installed, not {compiler.release}; "
            "drop --python to have that release installed"
        )
