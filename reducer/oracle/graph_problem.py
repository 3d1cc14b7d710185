"""The one object that a pass works on: a `Problem` whose candidates are graphs."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome, Verdict
from nnrepro.judge.case import Look
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.checker import Checker
from nnrepro.reducer.oracle.problem import Problem

Guard = Callable[[Graph, Verdict], bool]
"""Says whether a candidate that fails as the goal does is clear of another bug that the search has met."""


@dataclass(kw_only=True)
class GraphProblem(Problem[Graph]):
    dialect: Dialect
    checker: Checker
    settings: Callable[[], Settings]
    """Returns the limits for the next check."""
    on_idle: Callable[[Future[Verdict]], None] = lambda awaited: None
    """This is called before waiting for a check, while there is room for more."""
    side_finds: dict[str, tuple[Graph, Verdict]] = field(default_factory=dict)
    """For each other failure seen, this holds the smallest graph that showed it."""
    visited: frozenset[object] = frozenset()
    guards: list[Guard] = field(default_factory=list)
    history: list[tuple[Graph, Verdict]] = field(default_factory=list)
    """This has each graph that was the best one, from the user's own on."""

    def __post_init__(self) -> None:
        self.history = [*self.history, (self.best, self.verdict)]

    @property
    def graph(self) -> Graph:
        return self.best

    def sort_key(self, candidate: Graph) -> tuple[float, ...]:
        return candidate.sort_key

    def submit(self, candidate: Graph, attempt: int = 0) -> Future[Verdict]:
        return self.submit_under(self.settings(), candidate, attempt)

    @property
    def look(self) -> Look:
        """A rough check looks only at the reference, which is no help against a fault that it has too."""
        difference = self.goal.verdict.difference
        return Look.CLOSE if difference and difference.is_the_references_too else Look.ROUGH

    def submit_under(self, limits: Settings, candidate: Graph, attempt: int = 0) -> Future[Verdict]:
        return self.checker.submit(self.dialect, candidate, limits, attempt, self.look)

    def _state(self, step: str) -> object:
        return step, self.repeats, tuple((node.key, node.op, node.inputs) for node in self.graph.nodes)

    def has_seen(self, step: str) -> bool:
        return self._state(step) in self.visited

    def is_new_to(self, step: str) -> bool:
        """Say whether `step` has yet to see these nodes, and note that it now has.

        Smaller sizes seldom change what a cut does.
        """
        is_new = not self.has_seen(step)
        self.visited |= {self._state(step)}
        return is_new

    def keeps_the_bug(self, candidate: Graph, verdict: Verdict) -> bool:
        return all(guard(candidate, verdict) for guard in self.guards)

    def adopt(self, graph: Graph, verdict: Verdict) -> None:
        """Make this graph the best one, though it is no smaller."""
        self.best, self.verdict = graph, verdict
        self.history.append((graph, verdict))

    def restart(self, graph: Graph, verdict: Verdict) -> None:
        self.adopt(graph, verdict)
        self.visited = frozenset()

    def go_back(self, guard: Guard) -> None:
        """Add a guard, and start again from a recent graph that all guards accept. The user's own needs no test."""
        self.guards.append(guard)
        earlier, step = self.history[:-1] or self.history, 1
        while len(earlier) > 1 and not self.keeps_the_bug(*earlier[-1]):
            # The user's own graph is far larger than the next, so it is the last resort.
            earlier, step = earlier[: max(2 if len(earlier) > 2 else 1, len(earlier) - step)], 2 * step
        self.history = earlier[:-1]
        self.restart(*earlier[-1])

    def _is_smaller(self, candidate: Graph) -> bool:
        return bool(candidate.nodes) and super()._is_smaller(candidate)

    def _wait_for(self, future: Future[Verdict]) -> Verdict:
        if not future.done() and self.checker.has_room:
            self.on_idle(future)
        return future.result()

    def _report(self, candidate: Graph, verdict: Verdict, accepted: bool) -> None:
        if accepted:
            self.history.append((candidate, verdict))
            self.checker.drop_waiting()
        elif self._is_side_find(verdict):
            known = self.side_finds.get(str(verdict.signature))
            if known is None or candidate.sort_key < known[0].sort_key:
                self.side_finds[str(verdict.signature)] = candidate, verdict
        super()._report(candidate, verdict, accepted)

    def _is_side_find(self, verdict: Verdict) -> bool:
        # Candidates run under a shortened timeout, and fall back where a cut has broken a pattern.
        # A mismatch that the goal refused is drift, and what a guard refused has been kept as a side find before.
        drifted = self.goal.matches(verdict) or verdict.outcome is self.goal.verdict.outcome is Outcome.MISMATCH
        is_our_doing = verdict.outcome in (Outcome.TIMEOUT, Outcome.FALLBACK)
        return verdict.outcome.is_failure and not drifted and not is_our_doing
