"""The one object that a pass works on: the smallest failing graph so far, and ways to offer smaller ones."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from nnrepro.reducer.checker import Checker
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.graph import Graph
from nnrepro.runners.references import Invalid
from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict

Item = TypeVar("Item")
Candidates = Iterable[Graph | None]
STEP_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""A fault of ours in one step should not cost the user a night's reduction."""


class OutOfBudget(Exception):
    pass


def _valid(candidates: Callable[[], Candidates]) -> Iterator[Graph]:
    """An edit that has to run its candidate may find it invalid; that ends its candidates, not the search."""
    with contextlib.suppress(Invalid):
        yield from filter(None, candidates())


@dataclass
class Problem:
    dialect: Dialect
    checker: Checker
    goal: Goal
    graph: Graph
    verdict: Verdict
    settings: Callable[[], Settings]
    """The limits for the next check."""
    deadline: float = float("inf")
    repeats: int = 1
    """How often a candidate runs before it counts as passing; more than once for a flaky failure."""
    on_verdict: Callable[[Graph, Verdict, bool], None] = lambda graph, verdict, accepted: None
    on_idle: Callable[["Future[Verdict]"], None] = lambda awaited: None
    """Called before waiting for a check, while there is room for more."""
    most_ahead: Callable[[], int] = lambda: 1
    """How many of a pass's candidates to check at a time."""
    side_finds: dict[str, tuple[Graph, Verdict]] = field(default_factory=dict)
    """For each other failure seen, the smallest graph that showed it."""

    _visited: set[object] = field(default_factory=set)

    def is_new_to(self, step: str) -> bool:
        """Whether `step` has yet to see these nodes. Smaller sizes seldom change what a cut does."""
        state = (step, self.repeats, tuple((node.key, node.op, node.inputs) for node in self.graph.nodes))
        is_new = state not in self._visited
        self._visited.add(state)
        return is_new

    def restart(self, graph: Graph, verdict: Verdict) -> None:
        self.graph, self.verdict = graph, verdict
        self._visited.clear()

    def judged(self, graph: Graph, first: "Future[Verdict] | None" = None) -> Verdict:
        """The verdict on any graph. Of several runs, a failure is the one that counts."""
        for attempt in range(self.repeats):
            if time.monotonic() > self.deadline:
                raise OutOfBudget
            future, first = first or self.checker.submit(self.dialect, graph, self.settings(), attempt), None
            if not future.done() and self.checker.has_room:
                self.on_idle(future)
            verdict = future.result()
            if self.goal.matches(verdict) or verdict.outcome is Outcome.INVALID:
                break
        return verdict

    def _first_failing(self, tagged: Iterator[tuple[Item, Graph]]) -> list[Item]:
        """Adopt the first smaller candidate that fails the same way, and return its tag in a list.

        Later ones are checked ahead of time, but read in order: the result is the same for any `-j`.
        """
        smaller = ((tag, graph) for tag, graph in tagged if graph.nodes and graph.sort_key < self.graph.sort_key)
        ahead: deque[tuple[Item, Graph, Future[Verdict]]] = deque()
        while True:
            while len(ahead) < self.most_ahead() and (offer := next(smaller, None)):
                ahead.append((*offer, self.checker.submit(self.dialect, offer[1], self.settings())))
            if not ahead:
                return []
            tag, graph, future = ahead.popleft()
            verdict = self.judged(graph, future)
            accepted = self.goal.matches(verdict)
            if accepted:
                self.graph, self.verdict = graph, verdict
                self.checker.drop_waiting()
            elif self._is_side_find(verdict):
                known = self.side_finds.get(str(verdict.signature))
                if known is None or graph.sort_key < known[0].sort_key:
                    self.side_finds[str(verdict.signature)] = graph, verdict
            self.on_verdict(graph, verdict, accepted)
            if accepted:
                return [tag]

    def _is_side_find(self, verdict: Verdict) -> bool:
        """Candidates run under a shortened timeout, and a mismatch that the goal refused is drift."""
        drifted = verdict.outcome is Outcome.MISMATCH and self.goal.verdict.outcome is Outcome.MISMATCH
        return verdict.outcome.is_failure and not drifted and verdict.outcome is not Outcome.TIMEOUT

    def offer(self, edit: Callable[[Graph], Candidates]) -> bool:
        """Adopt the first of an edit's candidates that will do, and say whether one did."""
        graph = self.graph
        return bool(self._first_failing((None, candidate) for candidate in _valid(lambda: edit(graph))))

    def sweep(self, items: Iterable[Item], edit: Callable[[Graph, Item], Candidates]) -> bool:
        """`offer` for each item in turn, on the graph as it is by then."""
        pending, before = list(items), self.graph

        def tagged(graph: Graph, start: int) -> Iterator[tuple[int, Graph]]:
            for position in range(start, len(pending)):
                for candidate in _valid(lambda: edit(graph, pending[position])):  # noqa: B023
                    yield position, candidate

        start = 0
        while adopted := self._first_failing(tagged(self.graph, start)):
            start = adopted[0] + 1
        return self.graph is not before
