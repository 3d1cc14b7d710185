"""Keeps idle workers busy with the checks that the search will most likely ask for next.

A rehearsal runs the search again from the start of the pass at work, on a copy of the problem. The journal
answers what is known; for a check that has not ended, it guesses. It only fills the journal, so it cannot
change the result.
"""

import contextlib
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import fields
from typing import Any

from nnrepro.reducer.explain import explain
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.passes import DETAIL, STRUCTURE, Pass
from nnrepro.reducer.problem import STEP_FAULTS, Item, Problem
from nnrepro.runners.references import Invalid
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

WORTHWHILE = 0.15
"""The least chance of being needed for which the search itself starts a check ahead of time."""
_PASSES = Verdict(Signature(Outcome.PASS, Stage.COMPARE))
Guesses = dict[Future[Verdict], bool]
"""For checks under way, whether each is taken to fail."""


class _Stop(Exception):
    pass


class _Rehearsal(Problem):
    fails: Callable[[Future[Verdict]], bool]
    may_go_on: Callable[[], bool]

    def judged(self, graph: Graph, first: "Future[Verdict] | None" = None) -> Verdict:
        if not self.may_go_on():
            raise _Stop
        future = self.checker.submit(self.dialect, graph, self.settings())
        if future.done() and not future.exception():
            return future.result()
        return self.verdict if self.fails(future) else _PASSES

    def _first_failing(self, tagged: Iterator[tuple[Item, Graph]]) -> list[Item]:
        for tag, graph in tagged:
            is_smaller = graph.nodes and graph.sort_key < self.graph.sort_key
            if is_smaller and self.goal.matches(verdict := self.judged(graph)):
                self.graph, self.verdict = graph, verdict
                return [tag]
        return []


class Rehearser:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._seen: Counter[tuple[Pass, bool]] = Counter()
        self.begin([], 0, problem.graph)

    def begin(self, passes: list[Pass], position: int, before: Graph) -> None:
        """The search is about to run `passes[position]`, and had `before` when it began the list."""
        self._passes, self._position, self._before = passes, position, before
        self._state: dict[str, Any] = {field.name: getattr(self._problem, field.name) for field in fields(Problem)}
        self._state["_visited"] = set(self._state["_visited"])

    def note(self, accepted: bool) -> None:
        for run_pass in self._passes[self._position :][:1]:
            self._seen[run_pass, accepted] += 1

    def _chance(self, run_pass: Pass) -> float:
        """That a candidate of this pass fails, by how its earlier ones did."""
        accepted, refused = self._seen[run_pass, True], self._seen[run_pass, False]
        return 0 if run_pass is explain else (accepted + 1) / (accepted + refused + 2.5)

    def candidates_ahead(self) -> int:
        """How many of one pass's candidates are worth checking at a time, before any rehearsal."""
        chance = sum(map(self._chance, self._passes[self._position :][:1]))
        return sum((1 - chance) ** earlier >= WORTHWHILE for earlier in range(self._problem.checker.jobs))

    def _coming(self, rehearsal: Problem) -> Iterator[Pass]:
        """In the order of `Search.run`."""
        passes, position, before = self._passes, self._position, self._before
        while passes:
            yield from passes[position:]
            is_settled = rehearsal.graph is before
            passes = (
                (DETAIL if passes is STRUCTURE else [] if passes is DETAIL else STRUCTURE) if is_settled else STRUCTURE
            )
            position, before = 0, rehearsal.graph
        yield explain

    def rehearse(self, awaited: Future[Verdict]) -> None:
        """Until the workers are busy or `awaited` ends, follow the likeliest guesses first."""
        order, chance = itertools.count(), -1.0  # negated, for the heap
        paths: list[tuple[float, int, Guesses]] = [(chance, next(order), {})]

        def may_go_on() -> bool:
            return self._problem.checker.has_room and not awaited.done()

        def fails(future: Future[Verdict]) -> bool:
            nonlocal chance
            if future not in guesses:
                likely, own = max(
                    (True, self._chance(run_pass)), (False, 1 - self._chance(run_pass)), key=lambda g: g[1]
                )
                if own < 1:
                    heapq.heappush(paths, (chance * (1 - own), next(order), guesses | {future: not likely}))
                guesses[future], chance = likely, chance * own
                if paths and paths[0][0] < chance:
                    heapq.heappush(paths, (chance, next(order), guesses))
                    raise _Stop
            return guesses[future]

        while paths and may_go_on():
            chance, _, guesses = heapq.heappop(paths)
            rehearsal = _Rehearsal(**self._state)
            rehearsal._visited = set(rehearsal._visited)
            rehearsal.fails, rehearsal.may_go_on = fails, may_go_on
            with contextlib.suppress(_Stop):
                for run_pass in self._coming(rehearsal):
                    with contextlib.suppress(Invalid, *STEP_FAULTS):  # the search will meet them itself
                        run_pass(rehearsal)
