"""The pools of workers in use. Importing it is quick, so that a command can start them before its own imports."""

import threading
from typing import Any, Self

from nnrepro.errors import NoVerdict
from nnrepro.runners.client import Pool
from nnrepro.runners.registry import Compiler, interpreter_for

_OURS = "install nnrepro again"


class Workers:
    def __init__(self, python: str | None = None) -> None:
        """`python` is the interpreter that has the compilers."""
        self.python = python
        self._pools: dict[tuple[Any, ...], Pool] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _pool(self, what: str, hint: str, python: str | None, prepare: str, **arguments: str) -> Pool:
        key = (python, prepare, *arguments.values())
        with self._lock:
            if key not in self._pools:
                self._pools[key] = Pool(what, hint, python, prepare, **arguments)
            return self._pools[key]

    def reference(self, kind: str) -> Pool:
        """Never under `--python`, or a bad release would agree with itself."""
        return self._pool(f"the {kind} reference", _OURS, None, f"{kind}_reference:prepare")

    def command(self) -> Pool:
        return self._pool("the worker", _OURS, None, "command_job:prepare")

    def compiler(self, compiler: Compiler, kind: str, ours: bool = False) -> Pool:
        """With `ours`, in nnrepro's own environment whatever `--python` says."""
        kind = "onnx" if not compiler.runner.compile_torch else "torch" if not compiler.takes(kind) else kind
        hint, python = (
            f"get it with: {compiler.runner.install}",
            None if ours else interpreter_for(compiler, self.python),
        )
        return self._pool(compiler.name, hint, python, "jobs:prepare", source=compiler.source, kind=kind)

    def start_reference(self, compiler: Compiler | None, kind: str) -> None:
        if compiler and not compiler.takes(kind):
            raise NoVerdict(f"{compiler.name} takes PyTorch models, not ONNX; choose another compiler")
        self.reference(kind)

    def start(self, compiler: Compiler | None, kind: str) -> None:
        """Begin the imports that checks will need, without waiting for them. `None` stands for a command."""
        self.start_reference(compiler, kind)
        self.compiler(compiler, kind) if compiler else self.command()
