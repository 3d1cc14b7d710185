"""The one path from a model and a compiler to a verdict."""

import functools
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from nnrepro.compare import Array
from nnrepro.errors import NoVerdict
from nnrepro.fragment import Fragment, OnnxFragment, TorchFragment
from nnrepro.onnx_files import all_names, fed_inputs, read_model
from nnrepro.runners.agreement import agreement
from nnrepro.runners.client import Reply
from nnrepro.runners.command import Command
from nnrepro.runners.failures import failure
from nnrepro.runners.references import FAST, QUICK_SECONDS, Expected, Invalid, References
from nnrepro.runners.registry import Compiler, parse_compiler, require_release
from nnrepro.runners.torch_onnx import input_position
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Signature, Stage, Verdict, invalid

_TRANSFER = re.compile(r"type|format|buffer", re.I)

Subject = Compiler | Command
"""What a model is checked against."""


class Judge:
    """Holds warm workers. Use it in a `with` block; any number of threads may share it."""

    capacity = 1
    """How many checks to run at a time, unless the user says."""

    def __init__(self, workers: Workers | None = None) -> None:
        self.workers = workers or Workers()
        self.references = References(self.workers)
        self._is_quick: dict[Compiler, bool] = {}
        self._beside = ThreadPoolExecutor(64)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.workers.close()

    def start(self, subject: Subject, kind: str) -> None:
        self.workers.start(subject if isinstance(subject, Compiler) else None, kind)

    def release(self, compiler: Compiler, kind: str = "onnx") -> str:
        """The release that would run. Raises if the compiler is missing, or is not the release asked for."""
        release = str(self.workers.compiler(compiler, kind).info())
        require_release(compiler, release)
        return release

    def check(self, fragment: Fragment, subject: Subject, settings: Settings) -> Verdict:
        """Raises `NoVerdict` where the compiler cannot be judged on this model."""
        self.start(subject, fragment.kind)
        if isinstance(subject, Command):
            return subject.check(self.workers.command(), fragment, settings)
        self.release(subject, fragment.kind)
        try:
            if isinstance(fragment, OnnxFragment):
                return self._check_onnx(fragment, subject, settings)
            if subject.runner.compile_torch:
                return self._check_torch(fragment, subject, settings)
            return self._check_exported(fragment, subject, settings)
        except Invalid as error:
            return invalid(error)

    def _run(self, compiler: Compiler, kind: str, settings: Settings, ours: bool = False, **arguments: Any) -> Reply:
        arguments = {"source": compiler.source, "options": compiler.options_for(kind), **arguments}
        pool = self.workers.compiler(compiler, kind, ours)
        return pool.call(f"jobs:run_{kind}", settings.seconds, settings.memory_bytes, **arguments)

    def _check_onnx(self, fragment: OnnxFragment, compiler: Compiler, settings: Settings) -> Verdict:
        if fragment.path.suffix.lower() == ".onnxtxt":
            with tempfile.TemporaryDirectory(prefix="nnrepro-") as folder:
                binary = replace(fragment, path=Path(folder, "model.onnx"))
                binary.path.write_bytes(fragment.model.SerializeToString())
                return self._check_onnx(binary, compiler, settings)
        path, began = fragment.path.absolute(), time.monotonic()
        run = functools.partial(self._run, compiler, "onnx", settings, path=str(path), inputs=fragment.inputs)
        # A compiler that has been answering in milliseconds does not wait to hear that the model is valid.
        early = self._beside.submit(run) if self._is_quick.get(compiler) else None
        references = self.references.for_onnx(fragment, path)
        spent = time.monotonic() - began
        reply = early.result() if early else run()
        self._is_quick[compiler] = reply.seconds < QUICK_SECONDS
        if reply.returned:
            verdict = _compared(reply, references[0], compiler, settings, spent)
        else:
            verdict = failure(reply, compiler.runner, all_names(fragment.model))
        _refuse_if_lost_in_transfer(verdict, [*fragment.inputs.values(), *references[0].outputs])
        if verdict.outcome is Outcome.MISMATCH and len(references) > 1:
            second = _compared(reply, references[1], compiler, settings, spent)
            if second.outcome is Outcome.PASS and compiler.name != FAST:
                return replace(second, message="agrees with unoptimised ONNX Runtime; onnx.reference differs from both")
            if second.outcome is Outcome.PASS:
                note = "unoptimised ONNX Runtime gives the same, so the fault is in its kernel or in onnx.reference"
                return replace(verdict, message=f"{verdict.message} ({note})", disputed=True)
        return verdict

    def _run_torch(
        self, fragment: TorchFragment, compiler: Compiler, settings: Settings, ours: bool = False, **extra: Any
    ) -> tuple[Verdict, Expected]:
        began = time.monotonic()
        expected = self.references.for_torch(fragment)
        spent = time.monotonic() - began
        model = {"model": fragment.to_wire(), "given": expected.torch["given"], "cwd": os.getcwd()}
        reply = self._run(
            compiler, "torch", settings, ours, options={**compiler.options_for("torch"), **extra}, **model
        )
        if reply.returned:
            return _compared(reply, expected, compiler, settings, spent), expected
        verdict = failure(reply, compiler.runner, model_files=[str(fragment.path.absolute())])
        if not reply.stages:
            raise NoVerdict(f"the model could not be built beside the compiler: {one_line(verdict.message)}")
        return verdict, expected

    def _check_torch(self, fragment: TorchFragment, compiler: Compiler, settings: Settings) -> Verdict:
        return self._run_torch(fragment, compiler, settings)[0]

    def exported(self, fragment: TorchFragment, settings: Settings, path: Path) -> OnnxFragment:
        """Export to `path` in our own environment, and see that the export is right."""
        unlimited = replace(settings, timeout=None, memory=None)
        export, expected = self._run_torch(fragment, parse_compiler("torch-onnx"), unlimited, ours=True, path=str(path))
        if export.outcome is not Outcome.PASS:
            raise NoVerdict(
                "the export to ONNX fails before the compiler is reached "
                f"({export.outcome}: {one_line(export.message, 120)}); see it with -c torch-onnx"
            )
        model, arrays = read_model(path), expected.torch["before"]
        return OnnxFragment(
            path,
            model,
            {value.name: arrays[input_position(value.name)] for value in fed_inputs(model)},
            is_exported=True,
        )

    def _check_exported(self, fragment: TorchFragment, compiler: Compiler, settings: Settings) -> Verdict:
        with tempfile.TemporaryDirectory(prefix="nnrepro-") as folder:
            return self._check_onnx(self.exported(fragment, settings, Path(folder, "model.onnx")), compiler, settings)


def _refuse_if_lost_in_transfer(verdict: Verdict, arrays: list[Array]) -> None:
    """Compilers' Python bindings seldom take or return strings, or dtypes that NumPy lacks. That is no bug."""
    foreign = {array.dtype.name for array in arrays if array.dtype.isbuiltin == 2 or array.dtype.kind == "O"}
    is_retyped = verdict.difference is not None and verdict.difference.kind in ("dtype", "shape")
    is_refused = (verdict.outcome, verdict.stage) == (Outcome.ERROR, Stage.RUN) and _TRANSFER.search(verdict.message)
    if foreign and (is_retyped or is_refused):
        raise NoVerdict(
            f"the model compiles, but the compiler's Python API cannot pass {', '.join(sorted(foreign))} tensors"
        )


def _compared(reply: Reply, expected: Expected, compiler: Compiler, settings: Settings, spent: float) -> Verdict:
    if reply.value is None:
        signature = Signature(Outcome.COMPILED, Stage.COMPILE)
        return Verdict(signature, "there is no device to run on", reply.log, reply.stages)
    began = time.monotonic()
    found = agreement(reply.value, expected, compiler.precision, settings)
    timings = {"reference": spent, **reply.stages, "compare": time.monotonic() - began}
    if compiler.runner.runs_on_host and not found.difference:
        message = f"there is no device to run on; on the host, {found.message or 'it agrees with the reference'}"
        return Verdict(Signature(Outcome.COMPILED, Stage.COMPARE), message, reply.log, timings)
    signature = Signature(Outcome.MISMATCH if found.difference else Outcome.PASS, Stage.COMPARE)
    return Verdict(signature, found.message, reply.log, timings, found.difference, found.amplified_rounding)
