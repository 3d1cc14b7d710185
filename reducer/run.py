"""What all the bugs of one reduction share: the user's model, its forms, and its failure."""

import functools
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nnrepro.corpus.entry import load_entry
from nnrepro.errors import InputError, NothingToReduce
from nnrepro.fragment import Fragment, OnnxFragment, TorchFragment
from nnrepro.onnx_files import all_names, count_ops
from nnrepro.reducer.checker import Checker
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.originals import beside_its_inputs, copy_for_command
from nnrepro.reducer.plan import Plan
from nnrepro.reducer.rounding import amplifier
from nnrepro.reducer.saving import Saver
from nnrepro.reducer.search import Rate, measure_rate
from nnrepro.runners.command import Command
from nnrepro.runners.references import Invalid
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Verdict

PASSING_RUNS, PASSING_SECONDS = 8, 10.0
"""A model that passes runs again up to so often, in case its failure is flaky."""


class Run:
    def __init__(self, fragment: Fragment, checker: Checker, plan: Plan, folder: Path, saver: Saver) -> None:
        self.fragment, self.checker, self.plan, self.folder, self.saver = (fragment, checker, plan, folder, saver)
        self.deadline = saver.began + plan.budget if plan.budget else float("inf")
        self.lost: list[str] = []
        self.rate: Rate | None = None
        self.names = all_names(fragment.model) if isinstance(fragment, OnnxFragment) else set()
        self.ops_before = count_ops(fragment.model) if isinstance(fragment, OnnxFragment) else 0
        self._forms = self._capture()
        self._captured: list[tuple[Dialect, Graph]] = []

    def _capture(self) -> Iterator[tuple[Dialect, Graph]]:
        if isinstance(self.fragment, OnnxFragment):
            from nnrepro.reducer.onnx.dialect import forms

            yield from forms(self.fragment, self.checker.judge.references, self.checker.store)
        else:
            from nnrepro.reducer.torch import capture

            yield from capture.forms(self.fragment, self.lost.append)

    def forms(self) -> Iterator[tuple[Dialect, Graph]]:
        yield from list(self._captured)
        for form in self._forms:
            self._captured.append(form)
            yield form

    def _runs_as_it_is(self) -> bool:
        """A command takes only `.py` files with `build()`, and few compilers take TorchScript."""
        subject, fragment = self.checker.subject, self.fragment
        if isinstance(fragment, OnnxFragment):
            return True
        if isinstance(subject, Command):
            return fragment.path.suffix == ".py" and fragment.function == "build" and fragment.inputs is None
        return not fragment.is_torchscript or subject.runner.takes_torchscript

    @functools.cached_property
    def _original(self) -> Fragment:
        if not isinstance(self.checker.subject, Command):
            return self.fragment
        return copy_for_command(self.fragment, self.checker.judge.references, self.checker.store.folder / "original")

    def _check_original(self, attempt: int) -> Verdict:
        if self._runs_as_it_is():
            return self.checker.check_file(f"original.{attempt}", self._original, self.plan.settings)
        assert isinstance(self.fragment, TorchFragment)
        self.checker.judge.references.for_torch(self.fragment)  # so that a bad model is refused by name
        form = next(self.forms(), None)
        if form is None:
            raise InputError(f"the model cannot be captured ({self.lost[0]}); pass it as a file.py with build()")
        return self.checker.submit(*form, self.plan.settings, attempt).result()

    def goal(self) -> Goal:
        """The failure to reduce, with its rate measured if it is flaky."""
        self.plan.progress(self.ops_before, 0, "check the model")
        spent, verdict = 0.0, self._check_original(0)
        if verdict.outcome is Outcome.INVALID:
            raise Invalid(verdict.message)
        for attempt in range(PASSING_RUNS):
            found = self._check_original(attempt)
            goal = Goal(found, self.names, self.plan.match)
            if found.outcome.is_failure and goal.matches(found):
                if not goal.is_a_limit:
                    rate = measure_rate(self._check_original, goal, runs=4, seconds=0.5)
                    self.rate = rate if rate.failures < rate.runs else None
                return goal
            spent += sum(found.timings.values())
            if spent > PASSING_SECONDS:
                break
        subject = self.checker.subject
        if verdict.outcome.is_failure:
            raise NothingToReduce(
                f"The model fails on {subject}, but --match is not in its output: {one_line(verdict.message)}"
            )
        does = "passes" if verdict.outcome is Outcome.PASS else "compiles"
        sentence = f"The model {does} on {subject}, so there is nothing to reduce."
        if verdict.amplified_rounding:
            sentence += f" The difference is rounding that the model amplifies: {verdict.message}."
            sentence += f" {amplifier(*form)}" if (form := next(self.forms(), None)) else ""
        raise NothingToReduce(sentence)

    def verify(self, folder: Path, goal: Goal, repeats: int) -> bool:
        """Whether the written files, loaded as a user would, fail the same way twice."""
        fragment = load_entry(folder).fragment()
        if isinstance(self.checker.subject, Command):
            fragment = beside_its_inputs(load_entry(folder), Path(tempfile.mkdtemp(dir=self.checker.store.folder)))
        digest = hashlib.sha256(fragment.path.read_bytes()).hexdigest()
        wanted = 1 if goal.is_a_limit or repeats > 1 else 2
        failures = 0
        for verdict in self.checker.check_file_often(digest, fragment, self.plan.settings, wanted * repeats):
            failures += goal.matches(verdict)
            if failures == wanted:
                return True
        return False
