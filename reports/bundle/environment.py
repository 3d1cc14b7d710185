"""The interpreter that has the compiler: its versions, and what a script needs of them."""

import ast
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nnrepro.corpus.entry import public_release
from nnrepro.reports.bundle.case import Case

_DISTRIBUTIONS = {
    "iree.compiler": ["iree-base-compiler"],
    "iree.runtime": ["iree-base-runtime"],
    "iree.turbine": ["iree-turbine"],
    "torch.onnx": ["onnx", "onnxscript"],
}
"""Where the name of a module does not tell."""
_DESCRIBE = """
import importlib.metadata, json, platform
found = [(d.metadata["Name"], d.version) for d in importlib.metadata.distributions()]
versions = {name: version for name, version in reversed(found) if name}
print("\\n" + json.dumps([platform.python_version(), versions]))
"""


@dataclass(frozen=True)
class Environment:
    python: str
    packages: dict[str, str]
    """What the script needs, with the version of each, or "" where that is not known."""
    extras: list[str]

    @property
    def requires_python(self) -> str:
        return f"=={'.'.join(self.python.split('.')[:2])}.*" if self.python else ">=3.8"

    @property
    def requirements(self) -> list[str]:
        pins = [name + (f"=={public_release(version)}" if version else "") for name, version in self.packages.items()]
        named = {Requirement(extra).name for extra in self.extras}
        return self.extras + [pin for pin in pins if Requirement(pin).name not in named]


def _modules(script: str) -> set[str]:
    found = {"torch.onnx"} if "torch.onnx." in script else set()
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= {".".join(filter(None, [getattr(node, "module", ""), alias.name])) for alias in node.names}
    return {name for name in found if name.partition(".")[0] not in sys.stdlib_module_names}


def environment(case: Case, script: str) -> Environment:
    runner, names = case.compiler.runner, set()
    for module in _modules(script):
        names |= set(_DISTRIBUTIONS.get(".".join(module.split(".")[:2])) or [module.partition(".")[0]])
    ordered = list(dict.fromkeys(map(canonicalize_name, [runner.distribution, *runner.needs, *sorted(names)])))
    asked = [Requirement(text) for text in runner.requirements(public_release(case.release))] if case.release else []
    if case.verdict is None:
        # The other modules may go by any name, and come with the compiler.
        known = [name for name in ordered if name in (ordered[0], *runner.needs, "numpy", "onnx", "torch")]
        return Environment("", {name: case.release * (name == ordered[0]) for name in known}, list(map(str, asked)))
    with tempfile.TemporaryDirectory(prefix="nnrepro-") as empty:
        done = subprocess.run(
            [case.python or sys.executable, "-c", _DESCRIBE], capture_output=True, check=True, cwd=empty
        )
    python, versions = json.loads(done.stdout.splitlines()[-1])
    versions = {canonicalize_name(name): version for name, version in versions.items()}
    packages = {str(name): versions[name] for name in ordered if name in versions}
    return Environment(python, packages, [str(one) for one in asked if one.extras or one.name not in packages])
