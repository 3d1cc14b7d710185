"""The one path from a model and a compiler to a verdict."""

import os
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from nnrepro.errors import NoVerdict
from nnrepro.fragment import Fragment, OnnxFragment, TorchFragment
from nnrepro.onnx_files import all_names, fed_inputs, read_model
from nnrepro.runners.agreement import agreement
from nnrepro.runners.client import Pool, Reply
from nnrepro.runners.command import Command
from nnrepro.runners.failures import failure
from nnrepro.runners.references import FAST, Expected, Invalid, References
from nnrepro.runners.registry import Compiler, parse_compiler, require_release
from nnrepro.runners.torch_onnx import input_position
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

Subject = Compiler | Command
"""What a model is checked against."""


class Judge:
    """Holds warm workers. Use it in a `with` block; any number of threads may share it."""

    def __init__(self, python: str | None = None) -> None:
        self.python = python
        self.references = References()
        self._pools: dict[tuple[str, str, str | None], Pool] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.references.close()
        for pool in self._pools.values():
            pool.close()

    def _pool(self, subject: Subject, kind: str, python: str | None) -> Pool:
        key = (subject.source, kind, python) if isinstance(subject, Compiler) else ("", "", None)
        with self._lock:
            if key in self._pools:
                return self._pools[key]
            if isinstance(subject, Command):
                pool = Pool("the worker", "install nnrepro again", None, "command_job:prepare")
            else:
                hint = f"get it with: {subject.runner.install}"
                pool = Pool(subject.name, hint, python, "jobs:prepare", source=subject.source, kind=kind)
            return self._pools.setdefault(key, pool)

    def start(self, subject: Subject, kind: str) -> None:
        """Begin the imports that checks of this kind of model need, without waiting for them."""
        if isinstance(subject, Compiler) and not subject.takes(kind):
            raise NoVerdict(f"{subject.name} takes PyTorch models, not ONNX; choose another compiler")
        self.references.start(kind)
        self._pool(subject, self._native_kind(subject, kind), self.python)

    @staticmethod
    def _native_kind(subject: Subject, kind: str) -> str:
        return "onnx" if isinstance(subject, Compiler) and not subject.runner.compile_torch else kind

    def release(self, compiler: Compiler, kind: str = "onnx") -> str:
        """The release that would run. Raises if the compiler is missing, or is not the release asked for."""
        kind = self._native_kind(compiler, kind) if compiler.takes(kind) else "torch"
        release = str(self._pool(compiler, kind, self.python).info())
        require_release(compiler, release)
        return release

    def check(self, fragment: Fragment, subject: Subject, settings: Settings) -> Verdict:
        """Raises `NoVerdict` where the compiler cannot be judged on this model."""
        self.start(subject, fragment.kind)
        if isinstance(subject, Command):
            return subject.check(self._pool(subject, "", None), fragment, settings)
        self.release(subject, fragment.kind)
        try:
            if isinstance(fragment, OnnxFragment):
                return self._check_onnx(fragment, subject, settings)
            if subject.runner.compile_torch:
                return self._check_torch(fragment, subject, settings)
            return self._check_exported(fragment, subject, settings)
        except Invalid as error:
            return Verdict(Signature(Outcome.INVALID, Stage.IMPORT), str(error))

    def _run(
        self, compiler: Compiler, kind: str, settings: Settings, python: str | None, **arguments: Any
    ) -> Reply:
        arguments = {"source": compiler.source, "options": compiler.options_for(kind), **arguments}
        pool = self._pool(compiler, kind, python)
        return pool.call(f"jobs:run_{kind}", settings.seconds, settings.memory_bytes, **arguments)

    def outputs(self, fragment: OnnxFragment, compiler: Compiler, settings: Settings) -> list[Any] | None:
        """What the compiler computes, with no verdict on it."""
        reply = self._run(
            compiler, "onnx", settings, self.python, path=str(fragment.path), inputs=fragment.inputs
        )
        return reply.value["outputs"] if reply.value else None

    def _check_onnx(self, fragment: OnnxFragment, compiler: Compiler, settings: Settings) -> Verdict:
        if fragment.path.suffix.lower() == ".onnxtxt":
            with tempfile.TemporaryDirectory(prefix="nnrepro-") as folder:
                binary = replace(fragment, path=Path(folder, "model.onnx"))
                binary.path.write_bytes(fragment.model.SerializeToString())
                return self._check_onnx(binary, compiler, settings)
        path, began = fragment.path.absolute(), time.monotonic()
        references = self.references.for_onnx(fragment, path)
        spent = time.monotonic() - began
        reply = self._run(compiler, "onnx", settings, self.python, path=str(path), inputs=fragment.inputs)
        if not reply.returned:
            return failure(reply, compiler.runner.refusals, all_names(fragment.model))
        verdict = _compared(reply, references[0], compiler, settings, spent)
        if verdict.outcome is Outcome.MISMATCH and len(references) > 1:
            second = _compared(reply, references[1], compiler, settings, spent)
            if second.outcome is Outcome.PASS and compiler.name != FAST:
                return replace(
                    second, message="agrees with unoptimised ONNX Runtime; onnx.reference differs from both"
                )
            if second.outcome is Outcome.PASS:
                note = "unoptimised ONNX Runtime gives the same, so the fault is in its kernel or in onnx.reference"
                return replace(verdict, message=f"{verdict.message} ({note})", disputed=True)
        return verdict

    def _run_torch(
        self,
        fragment: TorchFragment,
        compiler: Compiler,
        settings: Settings,
        python: str | None,
        **extra: Any,
    ) -> tuple[Verdict, Expected]:
        began = time.monotonic()
        expected = self.references.for_torch(fragment)
        spent = time.monotonic() - began
        model = {"model": fragment.to_wire(), "given": expected.torch["given"], "cwd": os.getcwd()}
        reply = self._run(
            compiler, "torch", settings, python, options={**compiler.options_for("torch"), **extra}, **model
        )
        if reply.returned:
            return _compared(reply, expected, compiler, settings, spent), expected
        verdict = failure(reply, compiler.runner.refusals, model_files=[str(fragment.path.absolute())])
        if not reply.stages:
            raise NoVerdict(f"the model could not be built beside the compiler: {one_line(verdict.message)}")
        return verdict, expected

    def _check_torch(self, fragment: TorchFragment, compiler: Compiler, settings: Settings) -> Verdict:
        return self._run_torch(fragment, compiler, settings, self.python)[0]

    def _check_exported(self, fragment: TorchFragment, compiler: Compiler, settings: Settings) -> Verdict:
        """Export in our own environment, see that the export is right, and judge the ONNX model."""
        with tempfile.TemporaryDirectory(prefix="nnrepro-") as folder:
            path, exporter = Path(folder, "model.onnx"), parse_compiler("torch-onnx")
            unlimited = replace(settings, timeout=None, memory=None)
            export, expected = self._run_torch(fragment, exporter, unlimited, None, path=str(path))
            if export.outcome is not Outcome.PASS:
                raise NoVerdict(
                    f"the export to ONNX fails before {compiler.name} is reached "
                    f"({export.outcome}: {one_line(export.message, 120)}); see it with -c torch-onnx"
                )
            model, arrays = read_model(path), expected.torch["before"]
            inputs = {value.name: arrays[input_position(value.name)] for value in fed_inputs(model)}
            return self._check_onnx(OnnxFragment(path, model, inputs), compiler, settings)


def _compared(
    reply: Reply, expected: Expected, compiler: Compiler, settings: Settings, spent: float
) -> Verdict:
    if reply.value is None:
        signature = Signature(Outcome.COMPILED, Stage.COMPILE)
        return Verdict(signature, "there is no device to run on", reply.log, reply.stages)
    began = time.monotonic()
    found = agreement(reply.value, expected, compiler.runner.precision, settings)
    timings = {"reference": spent, **reply.stages, "compare": time.monotonic() - began}
    signature = Signature(Outcome.MISMATCH if found.difference else Outcome.PASS, Stage.COMPARE)
    return Verdict(signature, found.message, reply.log, timings, found.difference, found.amplified_rounding)
