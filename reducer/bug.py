"""Reduces one failure, keeps the best result on disk, then verifies and explains it."""

import contextlib
import functools
import time
from pathlib import Path
from typing import Any

from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.explain import Explanation, explain
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.passes.values import seeded
from nnrepro.reducer.problem import OutOfBudget
from nnrepro.reducer.result import Reduction, StopReason
from nnrepro.reducer.run import Run
from nnrepro.reducer.search import Search
from nnrepro.verdict import Verdict

SAVING_SHARE = 0.1
"""Of the time. Only while the best graph is still large does this skip a step."""
MOST_SIDE_FINDS, SIDE_FIND_ELEMENTS = 5, 1 << 22


class Bug:
    """The reduction of one failure, with the best result so far on disk."""

    def __init__(self, run: Run, dialect: Dialect, graph: Graph, goal: Goal, folder: Path) -> None:
        self.run, self.dialect, self.folder = run, dialect, folder
        self.search = Search(dialect, graph, goal, run.checker, run.plan.settings, run.deadline, self._on_step)
        if run.rate:
            self.search.rate, self.search.problem.repeats = run.rate, run.rate.repeats
        self.stop_reason: StopReason = "minimal"
        self.notes = [f"Reduced as {dialect.name}, because {'; '.join(run.lost)}."] if run.lost else []
        self.saved: Reduction
        self._explanation, self._verified = Explanation(), False
        self._history = [self._size(graph)]
        self._next_save = 0.0
        self._on_disk: Graph | None = None
        self._first_check = 0 if folder.name == "bug-1" or folder == run.folder else run.checker.checks
        self._explain_checks = 0

    def _size(self, graph: Graph) -> tuple[float, int, int]:
        return round(time.monotonic() - self.run.saver.began, 2), graph.ops, int(graph.sort_key[1])

    def _on_step(self, step: str, shrank: bool) -> None:
        graph = self.search.problem.graph
        self.run.plan.progress(graph.ops, self.run.checker.checks, step)
        if shrank:
            self._history.append(self._size(graph))
        if graph is not self.search.whole and graph is not self._on_disk and time.monotonic() >= self._next_save:
            began = time.monotonic()
            self.save("running")
            took = time.monotonic() - began
            self._next_save = began + took / SAVING_SHARE if took > 0.1 else 0

    def reduce(self, unless_lost: bool) -> bool:
        """Returns `False`, with `unless_lost`, if this form of the model does not show the bug."""
        try:
            try:
                if not self.search.holds_the_bug() and unless_lost:
                    return False
                self.search.run()
            except OutOfBudget:
                self.stop_reason = "budget"
            self._finish()
        except KeyboardInterrupt:
            if self.search.problem.graph is not self.search.whole:
                self.save("interrupted")
            raise
        return True

    def _finish(self) -> None:
        search, run = self.search, self.run
        if search.near_limit:
            self.notes.append(
                "The model itself is close to the limit, so the result is too; lower the limit for a clearer one."
            )
        self.save("running")
        self._verified = run.verify(self.folder, search.problem.goal, search.problem.repeats)
        if not self._verified:
            self.notes.append("The written files did not fail the same way when checked again: do not rely on them.")
        if self.stop_reason == "minimal":
            before = run.checker.checks
            with search.step("explain"):
                self._explanation = explain(search.problem)
            self._explain_checks = run.checker.checks - before
        for step, fault in search.faults.items():
            self.notes.append(f"Internal error in '{step}' ({fault}); the result may not be minimal. Please report it.")
        self.save(self.stop_reason)

    def save(
        self,
        stop_reason: StopReason,
        folder: Path | None = None,
        graph: Graph | None = None,
        verdict: Verdict | None = None,
    ) -> Reduction:
        """Save the best graph so far; or, with the other arguments, a side find."""
        problem, rate, explanation = self.search.problem, self.search.rate, self._explanation
        shown = graph or problem.graph
        facts: dict[str, Any] = {
            "ops_before": self.run.ops_before,
            "ops_after": shown.ops,
            "checks": self.run.checker.checks - self._first_check - self._explain_checks,
            "stop_reason": stop_reason,
            "original_weights": shown.holds_users_values,
            "origins": [f"{node.op}: {node.origin}" for node in shown.nodes[:50] if node.origin],
        }
        twin = None
        if graph is None:
            facts |= {"conditions": explanation.conditions, "incidental": explanation.incidental, "notes": self.notes}
            facts |= {"verified": self._verified, "history": self._history, "explain_checks": self._explain_checks}
            facts["failure_rate"] = (rate.failures, rate.runs) if rate else None
            if explanation.twin and (shown.holds_users_values or not explanation.twin.holds_users_values):
                twin = functools.partial(self.dialect.save, explanation.twin)
        model, ops = functools.partial(self.dialect.save, shown), [node.op for node in shown.nodes[:6]]
        result = self.run.saver.save(folder or self.folder, model, twin, ops, verdict or problem.verdict, **facts)
        if graph is None:
            self.saved, self._on_disk = result, shown
        return result

    def _without_users_values(self, graph: Graph, verdict: Verdict) -> tuple[Graph, Verdict]:
        """People share the whole folder, so a side find loses the user's values too, if it can."""
        if graph.holds_users_values:
            with contextlib.suppress(OutOfBudget):
                filled = seeded(graph, graph.sources)
                if Goal(verdict).matches(again := self.search.problem.judged(filled)):
                    return filled, again
        return graph, verdict

    def with_side_finds(self) -> Reduction:
        finds = sorted(self.search.problem.side_finds.values(), key=lambda find: find[0].sort_key)
        for number, (graph, verdict) in enumerate(finds[:MOST_SIDE_FINDS], 1):
            folder = self.folder / "side-finds" / str(number)
            is_kept = graph.sort_key[1] <= SIDE_FIND_ELEMENTS
            where = "too large to keep"
            if is_kept:
                graph, verdict = self._without_users_values(graph, verdict)
                self.save("side find", folder, graph, verdict)
                where = (
                    f"kept unreduced in side-finds/{number}" + ", with some of your values" * graph.holds_users_values
                )
            self.notes.append(f"Another failure showed on the way ({where}; --all reduces it): {verdict.signature}")
        return self.save(self.stop_reason) if finds else self.saved
