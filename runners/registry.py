"""The known compilers, and the `name[==release][:option=value,...]` syntax that picks one."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from nnrepro.errors import InputError, unknown
from nnrepro.runners.interface import Runner
from nnrepro.runners.jobs import load_runner

SOURCES = {
    name: name.replace("-", "_")
    for name in ("onnxruntime", "openvino", "tvm", "iree", "inductor", "torchscript", "torch-onnx")
}


@dataclass(frozen=True)
class Compiler:
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    """All of them, with defaults filled in."""
    release: str | None = None
    """The release that the user asked for."""

    @property
    def source(self) -> str:
        return SOURCES[self.name]

    @property
    def runner(self) -> Runner:
        return load_runner(self.source)

    def takes(self, kind: str) -> bool:
        """A PyTorch model reaches an ONNX-only compiler by export."""
        return kind == "torch" or self.runner.compile_onnx is not None

    @property
    def pinned(self) -> str:
        """As the user would write it, with the release if they asked for one."""
        return str(self).replace(self.name, f"{self.name}=={self.release}", 1) if self.release else str(self)

    def __str__(self) -> str:
        changed = [
            f"{key}={_spell(value)}" for key, value in self.options if value != self.runner.options[key][0]
        ]
        return self.name + (":" + ",".join(changed) if changed else "")


def _spell(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_compiler(text: str) -> Compiler:
    head, _, tail = text.partition(":")
    name, pinned, release = (part.strip() for part in head.partition("=="))
    if name not in SOURCES:
        raise unknown("compiler", name, SOURCES)
    if pinned:
        try:
            Version(release)
        except InvalidVersion:
            raise InputError(f"{release!r} is not a release; write it like {name}==1.2.0") from None
    allowed = load_runner(SOURCES[name]).options
    options = {key: values[0] for key, values in allowed.items()}
    for setting in filter(str.strip, tail.split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        if key not in allowed:
            raise unknown(f"{name} option", key, allowed)
        if not value:
            raise InputError(
                f"the {name} option {key} needs a value; write it like {key}={_spell(options[key])}"
            )
        choices = {_spell(choice): choice for choice in allowed[key]}
        if value.lower() not in choices and len(choices) > 1:
            raise unknown(f"value for {name}:{key}", value, choices)
        options[key] = choices.get(value.lower(), value)
    return Compiler(name, tuple(options.items()), release or None)


def canonical(text: str) -> str:
    """One spelling for each choice of options. A compiler that is not known here may be someone's own."""
    return str(parse_compiler(text)) if re.split("[:=]", text)[0].strip() in SOURCES else text


_LOOK_UP = """
import importlib.metadata, importlib.util, json, sys

def release(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "unknown" if importlib.util.find_spec(name.replace("apache-", "")) else None

print("\\n" + json.dumps({name: release(name) for name in sys.argv[1:]}))
"""


@functools.cache
def installed_releases(python: str | None = None) -> dict[str, str | None]:
    """Each compiler's release in that interpreter's environment, found without importing any."""
    distributions = {name: load_runner(source).distribution for name, source in SOURCES.items()}
    command = [python or sys.executable, "-c", _LOOK_UP, *distributions.values()]
    try:
        # In an empty folder, where nothing can pass for an installed package.
        with tempfile.TemporaryDirectory() as empty:
            program = shutil.which(command[0]) or command[0]
            done = subprocess.run(
                [os.path.abspath(program), *command[1:]],
                capture_output=True,
                check=True,
                cwd=empty,
                stdin=subprocess.DEVNULL,
            )
        found = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
        raise InputError(
            f"--python {python} does not run as Python 3.8 or later; give the path of an interpreter"
        ) from error
    return {name: found[distribution] for name, distribution in distributions.items()}


def installed_compilers(python: str | None = None) -> list[Compiler]:
    return [parse_compiler(name) for name, release in installed_releases(python).items() if release]


def require_installed(compiler: Compiler, python: str | None) -> None:
    release = installed_releases(python)[compiler.name]
    if release is None:
        where = f"in {python}" if python else "here"
        raise InputError(f"{compiler.name} is not installed {where}; get it with: {compiler.runner.install}")
    if release != "unknown":
        require_release(compiler, release)


def require_release(compiler: Compiler, release: str) -> None:
    if compiler.release and not SpecifierSet(f"=={compiler.release}").contains(release, prereleases=True):
        raise InputError(
            f"{compiler.name} {release} is installed, not {compiler.release}; "
            "install that release in another environment and pass its interpreter as --python"
        )
