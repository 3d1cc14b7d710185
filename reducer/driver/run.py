"""What all the bugs of one reduction share: the user's model, its forms, and its failure."""

import contextlib
import functools
import hashlib
import itertools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nnrepro.core.errors import InputError, Invalid, NothingToReduce, NoVerdict
from nnrepro.core.fragment import Fragment
from nnrepro.core.settings import Settings
from nnrepro.core.text import one_line
from nnrepro.core.verdict import Outcome, Verdict
from nnrepro.entries.entry import load_entry
from nnrepro.judge.case import Case, Command, Look, Subject
from nnrepro.reducer.driver.pieces import Pieces, graphs_of, running
from nnrepro.reducer.driver.plan import Plan
from nnrepro.reducer.driver.saving import Saver
from nnrepro.reducer.driver.suspects import smallest_suspect
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.checker import Checker
from nnrepro.reducer.oracle.goal import CLEAR_EXCESS, Goal
from nnrepro.reducer.search.search import Rate, measure_rate

PASSING_RUNS, PASSING_SECONDS = 8, 10.0
"""A model that passes runs again up to so often, in case its failure is flaky."""


class Run:
    def __init__(self, case: Case, checker: Checker, plan: Plan, folder: Path, saver: Saver) -> None:
        fragment = case.fragment
        self.case, self.checker, self.plan, self.folder, self.saver = case, checker, plan, folder, saver
        self.deadline = saver.began + plan.budget if plan.budget else float("inf")
        self.lost: list[str] = []
        self.rate: Rate | None = None
        self.names = fragment.names()
        self.ops_before = fragment.count_ops() or 0
        self._first: Verdict | None = None
        """The first verdict on the user's model says which call failed, and whether that took autograd."""
        self._forms = self._capture()
        self._captured: list[tuple[Dialect, Graph]] = []
        self.piece: tuple[Dialect, Graph] | None = None
        """Where the reduction starts, if a piece of the model has been seen to show the failure."""
        self._piece_look = Look.CLOSE
        self._narrowed_from: Graph | None = None
        self._hasty = replace(case, look=Look.HASTY)
        self._may_suspect = not (plan.every_bug or plan.match or isinstance(case.subject, Command))
        """Whether wrong values may be narrowed down before they are measured."""

    @contextlib.contextmanager
    def under(self, subject: Subject) -> Iterator[None]:
        """Check and save with another choice of the compiler's options for a while."""

        def use(chosen: Subject) -> None:
            self.case = replace(self.case, subject=chosen)
            self.checker.subject = self.saver.subject = chosen

        before = self.case.subject
        use(subject)
        try:
            yield
        finally:
            use(before)

    def _capture(self) -> Iterator[tuple[Dialect, Graph]]:
        yield from graphs_of(self.case, self.checker.judge, self.checker.store, self._first, self.lost.append)

    def forms(self) -> Iterator[tuple[Dialect, Graph]]:
        yield from list(self._captured)
        for form in self._forms:
            self._captured.append(form)
            yield form

    @property
    def _original(self) -> Case:
        is_for_command = isinstance(self.case.subject, Command)
        return replace(self.case, fragment=self._for_command) if is_for_command else self.case

    @functools.cached_property
    def _for_command(self) -> Fragment:
        folder = self.checker.store.folder / "original"
        folder.mkdir()
        fragment = self.case.fragment
        return fragment.form.for_command(fragment, self.checker.judge.references, folder)

    def _check_original(self, attempt: int) -> Verdict:
        if self.piece:
            return self.checker.submit(*self.piece, self.case.settings, attempt, self._piece_look).result()
        look = Look.HASTY if self._may_suspect and attempt == 0 else Look.CLOSE
        subject = self.case.subject
        if self.case.fragment.is_taken_by(None if isinstance(subject, Command) else subject.runner):
            case = self._hasty if look is Look.HASTY else self._original
            return self.checker.check_file(case, f"original.{attempt}")
        self.checker.judge.references.expect(self.case.fragment)  # so that a bad model is refused by name
        form = next(self.forms(), None)
        if form is None:
            raise InputError(f"the model cannot be captured ({self.lost[0]}); pass it as a file.py with build()")
        return self.checker.submit(*form, self.case.settings, attempt, look).result()

    def check_users_file(self, look: Look) -> Verdict | None:
        """Check the user's model as it stands. Return `None` if the compiler takes it only as a captured graph."""
        if not self.case.fragment.is_taken_by(self.case.compiler.runner):
            return None
        return self.checker.check_file(replace(self.case, look=look), "again")

    def narrowed_from(self, graph: Graph) -> Graph | None:
        """Return the whole model's graph, if this is a part of it that was found by searching, not by a cut."""
        return self._narrowed_from if self.piece and graph is self.piece[1] else None

    def _settled(self, suspicion: Verdict) -> Verdict:
        """Measure the smallest part that is far off. If that is only rounding, measure the whole after all."""
        self._may_suspect = False

        def on_step(graph: Graph) -> None:
            self.plan.progress(graph.ops, self.checker.checks, "find where the values go wrong")

        if form := next(self.forms(), None):
            suspect = smallest_suspect(form, suspicion, self.checker, self.case.settings, self.deadline, on_step)
            verdict = self.checker.submit(form[0], suspect, self.case.settings, 0, Look.ROUGH).result()
            if verdict.difference and verdict.difference.excess >= CLEAR_EXCESS and not verdict.disputed:
                self.piece, self._piece_look = (form[0], suspect), Look.ROUGH
                self._narrowed_from = None if suspect is form[1] else form[1]
                return verdict
        return self._check_original(0)

    def _in_pieces(self, whole: Verdict, form: tuple[Dialect, Graph] | None) -> Verdict:
        if form is None:
            return whole
        dialect, graph = form
        self.plan.progress(graph.ops, self.checker.checks, "check the model in pieces")
        outputs = running(self.checker.judge, self.case, dialect, self.checker.store)
        verdict, piece = Pieces(dialect, graph, self.checker, self.case.settings, outputs).examined(whole)
        if piece:
            self.piece = dialect, piece
        return verdict

    def _looked_at_closely(self, whole: Verdict) -> Verdict:
        """Check the pieces that `check` does. If those are cut from an export and one is wrong, reduce the export."""
        judge, store = self.checker.judge, self.checker.store
        taken = judge.as_taken(self.case, Path(tempfile.mkdtemp(dir=store.folder)))
        if taken is self.case:
            return self._in_pieces(whole, next(self.forms(), None))
        graphs = graphs_of(taken, judge, store)
        first = list(itertools.islice(graphs, 1))
        verdict = self._in_pieces(whole, first[0] if first else None)
        if self.piece:
            fragment = taken.fragment
            self.case = replace(taken, subject=taken.compiler.for_kind(fragment.kind))
            self.checker.subject = self.case.subject
            self.saver = replace(self.saver, form=fragment.form, subject=self.case.subject, in_file=frozenset())
            self._captured, self._forms, self.names = first, graphs, fragment.names()
            self.lost.append(f"the failure shows only in a piece of its export to {fragment.form.label}")
        return verdict

    def _fails_as_matched(self, verdict: Verdict, pattern: re.Pattern[str]) -> bool:
        """A fallback or a loss of accuracy has nothing to do with what else is in its log."""
        unlogged = replace(verdict, log="") if verdict.outcome in (Outcome.FALLBACK, Outcome.LOSSY) else verdict
        return Goal(verdict, self.names, pattern).matches(unlogged)

    def goal(self) -> Goal:
        """Return the failure to reduce, and measure its rate if it is flaky."""
        self.plan.progress(self.ops_before, 0, "check the model")
        verdict = self._first = self._check_original(0)
        if self.plan.match and not self._fails_as_matched(verdict, self.plan.match):
            # The line may be in the log of a model that passes, or in the part of a long log that was not kept.
            self.saver.settings = replace(self.case.settings, match=self.plan.match.pattern)
            self.case = replace(self.case, settings=self.saver.settings)
            verdict = self._first = self._check_original(0)
        if verdict.is_suspicion:
            verdict = self._settled(verdict)
        if verdict.outcome is Outcome.INVALID:
            raise Invalid(verdict.message)
        if verdict.is_coarse:
            verdict = self._looked_at_closely(verdict)
        elif verdict.difference and verdict.difference.excess < CLEAR_EXCESS:
            self._in_pieces(verdict, next(self.forms(), None))  # an error that barely shows is plain in a piece
        spent = 0.0
        for attempt in range(PASSING_RUNS):
            found = self._check_original(attempt)
            goal = Goal(found, self.names, self.plan.match)
            if found.outcome.is_a_problem and goal.matches(found):
                if not goal.is_a_limit:
                    rate = measure_rate(self._check_original, goal, runs=4, seconds=0.5)
                    self.rate = rate if rate.failures < rate.runs else None
                return goal
            spent += sum(found.timings.values())
            if spent > PASSING_SECONDS:
                break
        subject = self.case.subject
        if verdict.outcome.is_a_problem:
            raise NothingToReduce(
                f"The model fails on {subject}, but --match is not in its output: {one_line(verdict.message)}"
            )
        if verdict.outcome is Outcome.INCONCLUSIVE:
            raise NoVerdict(f"the check on {subject} is inconclusive, so there is nothing to reduce: {verdict.message}")
        does = "passes" if verdict.outcome is Outcome.PASS else "compiles"
        sentence = f"The model {does} on {subject}, so there is nothing to reduce."
        if verdict.amplified_rounding:
            sentence += f" The difference is rounding that the model amplifies: {verdict.message}."
        raise NothingToReduce(sentence)

    def verify(self, folder: Path, goal: Goal, repeats: int, limits: Settings | None = None) -> Verdict | None:
        """Return the verdict on the written files, loaded as a user would, if they fail the same way twice."""
        fragment = load_entry(folder).fragment()
        if isinstance(self.case.subject, Command):
            fragment = fragment.copied(Path(tempfile.mkdtemp(dir=self.checker.store.folder)))
        digest = hashlib.sha256(fragment.path.read_bytes()).hexdigest()
        case = Case(fragment, self.saver.recorded, limits or self.case.settings)
        wanted = 1 if goal.is_a_limit or repeats > 1 else 2
        failures = 0
        for verdict in self.checker.check_file_often(case, digest, wanted * repeats):
            if goal.matches(verdict):
                failures += 1
            if failures == wanted:
                return verdict
        return None
