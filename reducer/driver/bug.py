"""Reduces one failure, keeps the best result on disk, then verifies and explains it."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnrepro.core.errors import CannotWork
from nnrepro.core.fragment import Fragment
from nnrepro.core.settings import Settings
from nnrepro.core.text import counted
from nnrepro.core.verdict import Outcome, Verdict
from nnrepro.entries.entry import load_entry
from nnrepro.entries.known import Known
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Command
from nnrepro.reducer.blame.finding import Blame, Finding
from nnrepro.reducer.blame.trials import under_trial
from nnrepro.reducer.driver import holding, side_finds
from nnrepro.reducer.driver.blaming import blame_result
from nnrepro.reducer.driver.blanking import remove_private_data
from nnrepro.reducer.driver.folder import publish
from nnrepro.reducer.driver.result import Reduction, StopReason
from nnrepro.reducer.driver.run import Run
from nnrepro.reducer.driver.saving import savable
from nnrepro.reducer.driver.settings import needed
from nnrepro.reducer.driver.side_finds import SideFind
from nnrepro.reducer.driver.verifying import Reproduction, reproduction
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.needs.explain import explain
from nnrepro.reducer.needs.explainer import Explainer, Explanation, Seen
from nnrepro.reducer.needs.facts import Facts
from nnrepro.reducer.needs.look_back import Origin, Slide
from nnrepro.reducer.needs.place import Place
from nnrepro.reducer.needs.same_bug import Failing
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.oracle.problem import OutOfBudget
from nnrepro.reducer.search.search import Search

SAVING_SHARE = 0.1
"""Saving takes at most this share of the time, so steps go unsaved while the best graph is still large."""
MOST_SLIDES = 8
"""After this many slides to other bugs, the result is what the search has gone back to."""
_NO_BLAME = Blame(Finding.UNKNOWN, "")


class Bug:
    def __init__(
        self, run: Run, dialect: Dialect, graph: Graph, goal: Goal, folder: Path, is_the_users: bool = True
    ) -> None:
        """Unless `is_the_users`, the graph is a side find, which only the search has made."""
        self.run, self.dialect, self.folder, self._is_the_users = run, dialect, folder, is_the_users
        limits, cut_from = run.case.settings, run.narrowed_from(graph)
        self.search = Search(dialect, graph, goal, run.checker, limits, run.deadline, self._on_step, cut_from)
        self.origin = Origin(self.search.problem)
        if run.rate:
            self.search.rate = run.rate
            self.search.problem.repeats = run.rate.repeats
        self.stop_reason: StopReason = "minimal"
        self.notes = [f"Reduced as {dialect.name}, because {'; '.join(run.lost)}."] if run.lost else []
        if not is_the_users:
            self.notes.append("This failure showed in a simplified model. Your own was not seen to have it.")
        self.saved: Reduction
        self._forget_findings()
        self._slid_to: list[SideFind] = []
        self._known: list[Known] = []
        self._cure: list[str] = []
        self._reproduction = Reproduction.NEVER
        self._history = [self._size(graph)]
        self._next_save = 0.0
        self._on_disk: Graph | None = None
        self._first_check = 0 if folder.name == "bug-1" or folder == run.folder else run.checker.checks
        self._first_own_fault = len(run.checker.own_faults)
        self._explain_checks = 0

    def _forget_findings(self) -> None:
        self._subject = self.run.case.subject
        """In the end, this has only the flags and variables that the failure needs."""
        self.explanation, self._blame = Explanation(), _NO_BLAME
        self._cures_the_users = self._is_held = False

    @property
    def failing(self) -> Failing:
        problem = self.search.problem
        signatures = [str(problem.verdict.signature)]
        return Failing(signatures, Facts(self.dialect, problem.graph), self.explanation.needs, self._blame.passes)

    @property
    def side_finds(self) -> list[SideFind]:
        """The bugs that the search slid to, and then other failures, the smallest first."""
        others = [SideFind(*find) for find in self.search.problem.side_finds.values()]
        slid_to = {find.reason: find for find in self._slid_to}.values()
        return [*slid_to, *sorted(others, key=lambda find: find.graph.sort_key)]

    def _size(self, graph: Graph) -> tuple[float, int, int]:
        return round(time.monotonic() - self.run.saver.began, 2), graph.ops, int(graph.sort_key[1])

    @property
    def _is_known_to_fail(self) -> bool:
        """The whole graph is the best one before any check, and one that is taken to hang may only be slow."""
        if self._reproduction is not Reproduction.NEVER:
            return True
        problem = self.search.problem
        return problem.graph is not self.search.whole and problem.verdict.outcome is not Outcome.TIMEOUT

    def _on_step(self, step: str, shrank: bool) -> None:
        graph = self.search.problem.graph
        self.run.plan.progress(graph.ops, self.run.checker.checks, step)
        if shrank:
            self._history.append(self._size(graph))
        if self._is_known_to_fail and graph is not self._on_disk and time.monotonic() >= self._next_save:
            began = time.monotonic()
            self.save("running")
            took = time.monotonic() - began
            self._next_save = began + took / SAVING_SHARE if took > 0.1 else 0

    def reduce(self) -> bool:
        """Search, verify and explain. Return `False`, with nothing saved, if this form does not show the bug.

        Raises `OutOfBudget`, with nothing saved, if the budget ends before any written model has shown it.
        """
        try:
            try:
                if not self.search.holds_the_bug():
                    return False
                self._search()
            except OutOfBudget:
                self.stop_reason = "budget"
            with self.run.under(self._subject):
                if self._reproduces():
                    self._finish()
                    return True
        except KeyboardInterrupt:
            if self._is_known_to_fail:
                self.save("interrupted")
            raise
        self._withdraw()
        if self.stop_reason == "budget":
            raise OutOfBudget
        return False

    def _search(self) -> None:
        """Shrink and explain the model. Whenever the result turns out to be another bug, go back."""
        problem = self.search.problem
        while len(self._slid_to) < MOST_SLIDES:
            self.search.run(self._remove_private_data, self._verify)
            settings = self._drop_settings()
            before = self.run.checker.checks
            try:
                slide = self._examine(settings)
            finally:
                self._explain_checks += self.run.checker.checks - before
            if slide is None:
                return
            self._slid_to.append(SideFind(problem.graph, problem.verdict, slide.reason))
            self._withdraw()
            self._forget_findings()
            self.search.go_back(slide.guard)
            self._history.append(self._size(problem.graph))
        self.stop_reason = "unsettled"
        self.notes.append("Simplifying it further led to other bugs again and again, so it is not minimal.")

    def _examine(self, settings: Explanation) -> Slide | None:
        """Blame and explain the best graph, and hold both against the user's model.

        The cure comes first: it takes fewer checks, and tells two bugs apart even where each comes and goes by chance.
        """
        search, run, problem = self.search, self.run, self.search.problem
        with search.step("blame"), run.under(self._subject), self._on_trial(problem.graph, problem.verdict) as trial:
            self._blame = blame_result(run, trial.folder, problem.verdict, problem.repeats)
        if self._blame.trial and self._is_the_users:
            with search.step("try the workaround on your model"):
                cured = under_trial(run.case.compiler, self._blame.trial)
                slide = holding.slide_by_cure(run, self.origin, cured)
                self._cures_the_users = not slide and holding.cures_the_users_model(run, self.origin, cured)
                if slide:
                    return slide
        with search.step("compare with your model"):
            if slide := holding.slide_by_levels(run, self.origin, self._blame.levels):
                return slide
        with search.step("explain"), run.under(self._subject):
            self.explanation = explain(problem)
        self.explanation.found += settings.found
        self.explanation.incidental += settings.incidental
        with search.step("compare with your model"):
            if slide := holding.slide_by_needs(run, self.origin, self.explanation):
                return slide
            self._is_held = True
        return None

    def _drop_settings(self) -> Explanation:
        compiler, problem, found = self._subject, self.search.problem, Explanation()
        if isinstance(compiler, Command):
            return found

        def result(other: Compiler) -> Seen:
            with self.run.under(other), contextlib.suppress(CannotWork):
                return Explainer(problem).seen(problem.judged(problem.graph))
            return Seen.UNJUDGED

        with self.search.step("drop flags"):
            self._subject, found = needed(compiler, self.run.saver.release or "", result)
        return found

    def _remove_private_data(self) -> None:
        with self.search.step("remove your data"):
            remove_private_data(self.search.problem)

    def _verify(self, limits: Settings) -> Verdict | None:
        problem = self.search.problem
        with self._on_trial(problem.graph, problem.verdict) as trial:
            return self.run.verify(trial.folder, problem.goal, repeats=1, limits=limits)

    def _reproduces(self) -> bool:
        """Say whether the best graph fails once it is written. That is tried away from the output folder."""
        problem, run = self.search.problem, self.run
        if self._is_known_to_fail:
            self.save("running")
        elif not problem.goal.is_a_limit:
            # The verdict so far is on the user's own file, whose names its message may hold.
            verdict = run.checker.submit(self.dialect, problem.graph, run.case.settings).result()
            if problem.goal.matches(verdict):
                problem.verdict = verdict
        with self._on_trial(problem.graph, problem.verdict) as trial:
            self._reproduction = reproduction(run, trial.folder, problem.goal, problem.repeats)
        return self._reproduction is not Reproduction.NEVER

    @contextlib.contextmanager
    def _on_trial(self, graph: Graph, verdict: Verdict) -> Iterator[Reduction]:
        with tempfile.TemporaryDirectory(dir=self.run.checker.store.folder) as scratch:
            yield self._write(Path(scratch, "trial"), graph, verdict, None, stop_reason="running")

    def _withdraw(self) -> None:
        """Remove what was saved on the way, since those files are not known to show the user's failure."""
        if self._on_disk is None:
            return
        if self.folder == self.run.folder:
            publish(self.folder, lambda staged: None)
        else:
            shutil.rmtree(self.folder)
        self._on_disk = None

    def _finish(self) -> None:
        search, run, problem = self.search, self.run, self.search.problem
        if search.near_limit:
            self.notes.append(
                "The model itself is close to the limit, so the result is too; lower the limit for a clearer one."
            )
        self.notes += self._reproduction.notes
        if self.explanation.first_wrong_op:
            self.notes.append(f"The values are already wrong after its {self.explanation.first_wrong_op}.")
        if not self._is_held and not problem.goal.names_its_cause:
            self.notes.append("It has not been compared with your model, so it may show another bug than yours.")
        if (faults := run.checker.own_faults[self._first_own_fault :]) and self.stop_reason == "minimal":
            self.stop_reason = "unsettled"
            self.notes.append(f"{counted(len(faults), 'check')} had no verdict, so it may not be minimal: {faults[0]}")
        for step, fault in search.faults.items():
            self.notes.append(f"Internal error in '{step}' ({fault}); the result may not be minimal. Please report it.")
        if self.stop_reason != "budget":
            with search.step("look in the corpus"), contextlib.suppress(OutOfBudget):
                self._known = self._recognised()
        self.save(self.stop_reason)

    def _recognised(self) -> list[Known]:
        """Try the result, and then the user's own ops, since an entry may need sizes that the result has lost."""
        run, problem = self.run, self.search.problem

        def known(fragment: Fragment) -> list[Known]:
            return run.plan.recognise(run.checker.judge, replace(run.case, fragment=fragment), problem.verdict)

        with self._on_trial(problem.graph, problem.verdict) as trial:
            found = known(load_entry(trial.folder).fragment())
        self._cure = found[0].cure if found else []
        if found or problem.goal.is_a_limit or not (place := Place(self.origin).graph):
            return found
        found = known(self.dialect.write(place, run.checker.store.folder / "place", run.checker.store))
        return found if found and problem.goal.matches(problem.judged(place)) else []

    def save(self, stop_reason: StopReason) -> Reduction:
        """Save the best graph so far."""
        graph, verdict = self.search.problem.graph, self.search.problem.verdict
        rate, explanation, blame = self.search.rate, self.explanation, self._blame
        if self._on_disk is None:  # an earlier run's side finds were weighed against another result
            shutil.rmtree(self.folder / side_finds.FOLDER, ignore_errors=True)
        facts: dict[str, Any] = {"needs": explanation.needs, "incidental": explanation.incidental}
        facts["conditions"] = [need.sentence for need in explanation.needs]
        facts |= {"passes": blame.passes, "blame": blame.summary, "levels": blame.levels}
        facts |= {"known": [entry.name for entry in self._known], "entries": self._known, "cure": self._cure}
        facts["reduced_workaround"] = blame.workaround
        facts["workaround"] = blame.workaround if self._cures_the_users else None
        if self._is_the_users:
            facts["origins"] = [f"{node.op}: {node.origin}" for node in graph.nodes[:50] if node.origin]
        facts["verified"] = self._reproduction is Reproduction.ALWAYS
        facts |= {"history": self._history, "explain_checks": self._explain_checks}
        facts |= {"notes": self.notes, "failure_rate": (rate.failures, rate.runs) if rate else None}
        with self.run.under(self._subject):
            self.saved = self._write(self.folder, graph, verdict, explanation.twin, stop_reason=stop_reason, **facts)
        self._on_disk = graph
        return self.saved

    def _write(self, folder: Path, graph: Graph, verdict: Verdict, twin: Graph | None, **facts: Any) -> Reduction:
        facts |= {
            "ops_before": self.run.ops_before,
            "ops_after": graph.ops,
            "checks": self.run.checker.checks - self._first_check - self._explain_checks,
        }
        model = savable(self.dialect, graph)
        savable_twin = savable(self.dialect, twin) if twin else None
        ops = [self.dialect.op_name(node) for node in graph.nodes[:6]]
        return self.run.saver.save(folder, model, savable_twin, ops, verdict, **facts)

    def _keep_side_find(self, number: int, find: SideFind) -> str:
        """Save a side find, and say what became of it. People share the whole folder, so it may not spoil that."""
        if find.graph.sort_key[1] > side_finds.MOST_ELEMENTS:
            return "too large to keep"
        graph, verdict, _ = find if find.reason else find.anonymous(self.search.problem)
        if not self.saved.original_weights:
            with self._on_trial(graph, verdict) as trial:
                if trial.original_weights:
                    return "not kept, since it holds some of your values"
        folder = f"{side_finds.FOLDER}/{number}"
        kept = self._write(self.folder / folder, graph, verdict, None, stop_reason="side find")
        where = f"kept in {folder}" if find.reason else f"kept unreduced in {folder}"
        return f"{where}, with some of your values" if kept.original_weights else where

    def with_side_finds(self) -> Reduction:
        finds = self.side_finds[: side_finds.MOST_KEPT]
        self.notes += [find.note(self._keep_side_find(number, find)) for number, find in enumerate(finds, 1)]
        return self.save(self.stop_reason) if finds else self.saved
