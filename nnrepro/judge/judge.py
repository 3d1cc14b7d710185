"""The one path from a model and a compiler to a verdict."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from nnrepro import forms
from nnrepro.core.arrays import Array, is_float
from nnrepro.core.errors import BoardIsSilent, Invalid, NoVerdict
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict, invalid
from nnrepro.hosts.boards import turn_on_board
from nnrepro.hosts.client import Reply
from nnrepro.hosts.inherited import with_inherited
from nnrepro.hosts.registry import Compiler, require_release
from nnrepro.hosts.workers import Workers
from nnrepro.judge.agreement import Tell, compared
from nnrepro.judge.case import Case, Command, Subject
from nnrepro.judge.clipping import without_hidden_clipping
from nnrepro.judge.command import is_plain, run_command
from nnrepro.judge.failures import failure, partial_fallback
from nnrepro.judge.fallbacks import with_nodes_named, without_hosts_fault
from nnrepro.judge.logged_errors import sought, with_logged_error
from nnrepro.judge.references import Expected, References
from nnrepro.runners.interface import COMPILE_ONLY, CPU, QUANTISED, SIMULATOR

QUICK_SECONDS = 0.2
MOST_DEFAULT_JOBS = 4
"""Most checks of a search need the one before, so more jobs than this gain little."""
BYTES_FOR_A_JOB = 7 << 30


class Judge:
    """Holds warm workers. Use it in a `with` block; any number of threads may share it."""

    def __init__(self, workers: Workers | None = None) -> None:
        self.workers = workers or Workers()
        self.references = References(self.workers)
        self.on_agreement: Tell = lambda rows: None
        """It hears how near a model's outputs are to the truth, before any slow step of the comparison."""
        self.on_slow_step: Callable[[str], None] = lambda step: None
        self._is_quick: dict[Compiler, bool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.workers.close()

    def default_jobs(self, subject: Subject) -> int:
        """Return how many checks to run at a time, unless the user says.

        A device has one memory, and a user's command may write to a fixed place. So those get one check at a time.
        """
        if (
            isinstance(subject, Command)
            or subject.is_described
            or subject.runs_on not in (CPU, SIMULATOR, COMPILE_ONLY)
        ):
            return 1
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return max(1, min(cores, MOST_DEFAULT_JOBS, psutil.virtual_memory().total // BYTES_FOR_A_JOB))

    def start(self, subject: Subject, kind: str) -> None:
        self.workers.start(subject if isinstance(subject, Compiler) else None, kind)

    def release(self, compiler: Compiler, kind: str = "") -> str:
        """The release that would run. Raises if the compiler is missing, or is not the release asked for."""
        release = str(self.workers.compiler(compiler, kind).info())
        require_release(compiler, release)
        return release

    def check(self, case: Case) -> Verdict:
        """Raises `NoVerdict` where the compiler cannot be judged on this model."""
        kind = case.fragment.kind
        self.start(case.subject, kind)
        if isinstance(case.subject, Command):
            return run_command(self.workers.command(), case)
        self.release(case.compiler, kind)
        if case.fragment.backward and not case.compiler.runner.taken(kind, {"backward": True}):
            raise NoVerdict(
                f"{case.compiler.name} gives no gradients; drop --backward, or choose inductor or torchscript"
            )
        try:
            with tempfile.TemporaryDirectory(prefix="nnrepro-") as folder:
                taken = _as_commands_take_it(self.as_taken(case, Path(folder)), Path(folder))
                verdict = without_hosts_fault(taken.fragment.form.verdict(taken, self), taken, self.check)
                if judged_again := without_hidden_clipping(verdict, taken, self.check):
                    return judged_again
        except Invalid as error:
            return invalid(error)
        return _noting_unused_samples(with_logged_error(with_nodes_named(verdict), taken), taken)

    def as_taken(self, case: Case, folder: Path) -> Case:
        """Return the case itself; or with its model exported into `folder`, if the compiler takes only that form."""
        kind = case.compiler.kind_for(case.fragment.kind) if isinstance(case.subject, Compiler) else None
        if kind is None or kind == case.fragment.kind:
            return case
        return replace(case, fragment=forms.form(kind).exported(case, self, folder))

    def run_once(self, case: Case, ours: bool = False, **options: Any) -> tuple[Verdict, Expected]:
        """Run a model once on a compiler that takes its form, and return the verdict with what was expected.

        With `ours`, the compiler is nnrepro's own, whatever `--python` says. `options` go to its compile function.
        """
        fragment, compiler, began = case.fragment, case.compiler, time.monotonic()
        with contextlib.ExitStack() as jobs:
            # The compiler starts beside the reference on the first model, which is the user's own, and for as long
            # as it answers in milliseconds. If the model is then refused, leaving this block stops it.
            is_early = self._is_quick.get(compiler, True) and not fragment.form.compiles_from_reference
            wait = jobs.enter_context(self._started(case, ours, options)) if is_early else None

            # 1. The references say what the model computes, or that it is invalid.
            expected, *others = self.references.expect(fragment)
            require_calibration(expected.before, compiler)
            expected = fragment.form.for_compiler(expected, compiler)
            timings = {"reference": time.monotonic() - began}

            # 2. The compiler compiles and runs it.
            if wait is None:
                if expected.variables:  # a worker imports its compiler before it reads the model's file
                    case = replace(case, subject=with_inherited(compiler, expected.variables))
                wait = jobs.enter_context(self._started(case, ours, options, **expected.for_the_job))
            reply = wait()
        self._is_quick[compiler] = reply.seconds < QUICK_SECONDS

        # 3. It may have failed outright, or have no device to run on.
        facts: dict[str, Any] = {"simulator": reply.simulator, "trace": reply.trace, "left_to_host": reply.left_to_host}
        facts |= {"notes": reply.notes, "nodes_on_host": reply.nodes_on_host}
        if not reply.returned:
            _require_answer(reply, compiler)
            verdict = failure(reply, compiler.runner, fragment.names(), [str(fragment.path.absolute())])
            place = f"in call {reply.call} of {len(expected.calls)}, " if reply.call > 1 else ""
            return replace(verdict, message=place + verdict.message, call=reply.call, **facts), expected
        if reply.value is None:
            signature = Signature(Outcome.COMPILED, Stage.COMPILE)
            verdict = Verdict(signature, "there is no device to run on", reply.log, reply.stages)
            return replace(partial_fallback(reply) if reply.left_to_host else verdict, **facts), expected

        # 4. Its results are held against the truth and the bounds. A wrong one outranks a fallback.
        began = time.monotonic()
        tell = (lambda rows: None) if ours else self.on_agreement
        verdict = compared(reply.value, [expected, *others], case, reply.arithmetic, tell)
        timings |= {**reply.stages, "compare": time.monotonic() - began}
        facts["notes"] += verdict.notes
        verdict = replace(verdict, log=reply.log, timings=timings, **facts)
        if verdict.outcome is Outcome.MISMATCH:
            return verdict, expected
        if reply.left_to_host:
            fallback = partial_fallback(reply)
            message = f"{fallback.message}; also, {verdict.message}" if verdict.loss else fallback.message
            return replace(verdict, signature=fallback.signature, message=message), expected
        return _as_only_compiled(verdict) if compiler.runner.runs_on_host and not verdict.loss else verdict, expected

    @contextlib.contextmanager
    def _started(
        self, case: Case, ours: bool, options: dict[str, Any], **arguments: Any
    ) -> Iterator[Callable[[], Reply]]:
        compiler, kind = case.compiler, case.fragment.kind
        arguments |= {"source": compiler.source, "kind": kind, "options": compiler.options_for(kind) | options}
        job = "nnrepro.runners.worker.jobs:run"
        if compiler.trial:
            job, arguments["trial"] = "nnrepro.runners.worker.trials:run", vars(compiler.trial)
        model = case.fragment.to_wire()
        if case.fragment.calibration and compiler.takes_samples(kind):
            model["calibration"] = case.fragment.calibration
        limits = case.settings.seconds, case.settings.memory_bytes
        pool = self.workers.compiler(compiler, kind, ours)
        with turn_on_board(compiler), pool.started(job, *limits, sought(case), model=model, **arguments) as wait:
            yield wait


def _as_commands_take_it(case: Case, folder: Path) -> Case:
    """A compiler's commands may copy the model's file alone, or hand its path on to another shell."""
    fragment = case.fragment
    if not case.compiler.is_described or (is_plain(fragment.path.absolute()) and not fragment.files_beside()):
        return case
    return replace(case, fragment=fragment.in_one_file(Path(tempfile.mkdtemp(dir=folder))))


def _require_answer(reply: Reply, compiler: Compiler) -> None:
    """From here, a board that hangs on a model looks the same as one that has lost its power."""
    if compiler.board is not None and reply.limit == "timeout" and Stage.RUN in reply.stages:
        raise BoardIsSilent(
            f"the board did not answer within the check's {reply.seconds:.0f} s, so there is no verdict; "
            "if it is only slow, raise --timeout"
        )


def require_calibration(inputs: list[Array], compiler: Compiler) -> None:
    is_finite = (np.isfinite(array).all() for array in inputs if is_float(array))
    if compiler.precision == QUANTISED and not all(is_finite):
        raise NoVerdict(f"{compiler} quantises, and inputs that hold NaN or an infinity give no scale")


def _noting_unused_samples(verdict: Verdict, case: Case) -> Verdict:
    compiler, fragment = case.compiler, case.fragment
    if not fragment.calibration or compiler.takes_samples(fragment.kind):
        return verdict
    why = "is calibrated on the first call alone" if compiler.precision == QUANTISED else "does not quantise"
    return replace(verdict, notes=(*verdict.notes, f"the calibration samples were not used: {compiler} {why}"))


def _as_only_compiled(verdict: Verdict) -> Verdict:
    """What ran was a model of the program. Where that could not be judged either, nothing has been compared."""
    stage = Stage.COMPARE if verdict.outcome is Outcome.PASS else Stage.COMPILE
    message = f"there is no device to run on; on the host, {verdict.message or 'it agrees with the reference'}"
    return replace(verdict, signature=Signature(Outcome.COMPILED, stage), message=message)
