"""Reduces one failure, keeps the best result on disk, then verifies and explains it."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnrepro.core.errors import CannotWork
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome, Verdict
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Command
from nnrepro.reducer.driver.blaming import blame_result
from nnrepro.reducer.driver.blanking import without_private_data
from nnrepro.reducer.driver.folder import publish
from nnrepro.reducer.driver.result import Reduction, StopReason
from nnrepro.reducer.driver.run import Run
from nnrepro.reducer.driver.saving import SavableGraph
from nnrepro.reducer.driver.settings import needed
from nnrepro.reducer.driver.verifying import Reproduction, reproduction
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.oracle.problem import OutOfBudget
from nnrepro.reducer.passes.values import seeded
from nnrepro.reducer.search.explain import explain
from nnrepro.reducer.search.explainer import Explainer, Explanation
from nnrepro.reducer.search.search import Search

SAVING_SHARE = 0.1
"""Saving takes at most this share of the time, so steps go unsaved while the best graph is still large."""
SIDE_FINDS = "side-finds"
MOST_SIDE_FINDS, SIDE_FIND_ELEMENTS = 5, 1 << 22


class Bug:
    def __init__(self, run: Run, dialect: Dialect, graph: Graph, goal: Goal, folder: Path) -> None:
        self.run, self.dialect, self.folder = run, dialect, folder
        self.search = Search(dialect, graph, goal, run.checker, run.case.settings, run.deadline, self._on_step)
        if run.rate:
            self.search.rate = run.rate
            self.search.problem.repeats = run.rate.repeats
        self.stop_reason: StopReason = "minimal"
        self.notes = [f"Reduced as {dialect.name}, because {'; '.join(run.lost)}."] if run.lost else []
        self.saved: Reduction
        self._subject = run.case.subject
        """In the end, this has only the flags and variables that the failure needs."""
        self._explanation, self._on_settings = Explanation(), Explanation()
        self._blame: dict[str, Any] = {}
        self._reproduction = Reproduction.NEVER
        self._history = [self._size(graph)]
        self._next_save = 0.0
        self._on_disk: Graph | None = None
        self._first_check = 0 if folder.name == "bug-1" or folder == run.folder else run.checker.checks
        self._explain_checks = 0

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
                self.search.run(self._remove_private_data, self._verify)
                self._drop_settings()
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

    def _drop_settings(self) -> None:
        compiler, problem = self._subject, self.search.problem
        if isinstance(compiler, Command):
            return

        def result(other: Compiler) -> str | None:
            with self.run.under(other), contextlib.suppress(CannotWork):
                return Explainer(problem).described(problem.judged(problem.graph))
            return None

        with self.search.step("drop flags"):
            self._subject, self._on_settings = needed(compiler, self.run.saver.release or "", result)

    def _remove_private_data(self) -> None:
        problem = self.search.problem
        with self.search.step("remove your data"):
            for graph, verdict in without_private_data(self.dialect, problem.graph, problem.goal, problem.judged):
                problem.best, problem.verdict = graph, verdict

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
        """Remove what was saved on the way, since those files were never seen to fail either."""
        if self._on_disk is None:
            return
        if self.folder == self.run.folder:
            publish(self.folder, lambda staged: None)
        else:
            shutil.rmtree(self.folder)

    def _finish(self) -> None:
        search, run = self.search, self.run
        if search.near_limit:
            self.notes.append(
                "The model itself is close to the limit, so the result is too; lower the limit for a clearer one."
            )
        self.notes += self._reproduction.notes
        if self.stop_reason == "minimal":
            before = run.checker.checks
            with search.step("explain"):
                self._explanation = explain(search.problem)
            with search.step("blame"), self._on_trial(search.problem.graph, search.problem.verdict) as trial:
                self._blame = blame_result(run, trial.folder, search.problem.verdict, search.problem.repeats)
            self._explain_checks = run.checker.checks - before
        for step, fault in search.faults.items():
            self.notes.append(f"Internal error in '{step}' ({fault}); the result may not be minimal. Please report it.")
        self.save(self.stop_reason)

    def save(self, stop_reason: StopReason) -> Reduction:
        """Save the best graph so far."""
        graph, verdict = self.search.problem.graph, self.search.problem.verdict
        rate, explanation = self.search.rate, self._explanation
        if self._on_disk is None:  # an earlier run's side finds were weighed against another result
            shutil.rmtree(self.folder / SIDE_FINDS, ignore_errors=True)
        facts: dict[str, Any] = {
            "conditions": explanation.conditions + self._on_settings.conditions,
            "incidental": explanation.incidental + self._on_settings.incidental,
        }
        facts |= self._blame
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
            "origins": [f"{node.op}: {node.origin}" for node in graph.nodes[:50] if node.origin],
        }
        model = SavableGraph(self.dialect, graph)
        savable_twin = SavableGraph(self.dialect, twin) if twin else None
        ops = [self.dialect.op_name(node) for node in graph.nodes[:6]]
        return self.run.saver.save(folder, model, savable_twin, ops, verdict, **facts)

    def _anonymous(self, graph: Graph, verdict: Verdict) -> tuple[Graph, Verdict]:
        """Return a side find without the user's data, if it fails the same way then."""
        filled = seeded(graph, graph.sources)
        blank = self.dialect.blanked(filled, self.dialect.private_places(filled), 1)
        with contextlib.suppress(OutOfBudget):
            again = self.search.problem.judged(blank)
            if Goal(verdict).matches(again):
                return blank, again
        return graph, verdict

    def _keep_side_find(self, number: int, graph: Graph, verdict: Verdict) -> str:
        """Save a side find, and say what became of it. People share the whole folder, so it may not spoil that."""
        if graph.sort_key[1] > SIDE_FIND_ELEMENTS:
            return "too large to keep"
        graph, verdict = self._anonymous(graph, verdict)
        if not self.saved.original_weights:
            with self._on_trial(graph, verdict) as trial:
                if trial.original_weights:
                    return "not kept, since it holds some of your values"
        kept = self._write(self.folder / SIDE_FINDS / str(number), graph, verdict, None, stop_reason="side find")
        where = f"kept unreduced in {SIDE_FINDS}/{number}"
        return f"{where}, with some of your values" if kept.original_weights else where

    def with_side_finds(self) -> Reduction:
        finds = sorted(self.search.problem.side_finds.values(), key=lambda find: find[0].sort_key)
        for number, (graph, verdict) in enumerate(finds[:MOST_SIDE_FINDS], 1):
            where = self._keep_side_find(number, graph, verdict)
            self.notes.append(f"Another failure showed on the way ({where}; --all reduces it): {verdict.signature}")
        return self.save(self.stop_reason) if finds else self.saved
