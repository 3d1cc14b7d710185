"""Keeps idle workers busy with the checks that the search will probably ask for next.

A rehearsal runs the coming passes on a copy of the problem, and takes every check that has not ended for
one that passes. It only fills the journal, so it cannot change the result.
"""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import fields

from nnrepro.reducer.graph import Graph
from nnrepro.reducer.passes import Pass
from nnrepro.reducer.problem import STEP_FAULTS, Item, Problem
from nnrepro.runners.references import Invalid
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

_ASSUMED = Verdict(Signature(Outcome.PASS, Stage.COMPARE))


class _Busy(Exception):
    pass


class _Rehearsal(Problem):
    def judged(self, graph: Graph, first: "Future[Verdict] | None" = None) -> Verdict:
        if not self.checker.has_room:
            raise _Busy
        future = self.checker.submit(self.dialect, graph, self.settings())
        return future.result() if future.done() and not future.exception() else _ASSUMED

    def _first_failing(self, tagged: Iterator[tuple[Item, Graph]]) -> list[Item]:
        for tag, graph in tagged:
            if (
                graph.nodes
                and graph.sort_key < self.graph.sort_key
                and self.goal.matches(verdict := self.judged(graph))
            ):
                self.graph, self.verdict = graph, verdict
                return [tag]
        return []


def rehearse(problem: Problem, passes: Iterable[Pass]) -> None:
    state = {field.name: getattr(problem, field.name) for field in fields(problem)}
    rehearsal = _Rehearsal(**state | {"_visited": set(problem._visited)})
    with contextlib.suppress(_Busy):
        for run_pass in passes:
            with contextlib.suppress(Invalid, *STEP_FAULTS):  # the search will meet them itself
                run_pass(rehearsal)
