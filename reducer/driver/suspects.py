"""Narrows a large model whose values are far off, before any time goes into measuring its rounding.

Measuring costs many runs of the model, and most of a search's time if it is done on the whole and on its halves.
Here candidates only get a glance. So what comes out is a suspect, and no failure until it has been measured.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future

from nnrepro.core.errors import Invalid
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Verdict
from nnrepro.judge.case import Look
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.checker import Checker
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.oracle.problem import STEP_FAULTS, OutOfBudget
from nnrepro.reducer.passes import GUESSES, STRUCTURE
from nnrepro.reducer.passes.locate import SMALL


class _CheapToMeasure(Exception):
    pass


class _Glancing(GraphProblem):
    def submit(self, candidate: Graph, attempt: int = 0) -> Future[Verdict]:
        return self.checker.submit(self.dialect, candidate, self.settings(), attempt, Look.GLANCE)


def smallest_suspect(
    form: tuple[Dialect, Graph],
    suspicion: Verdict,
    checker: Checker,
    settings: Settings,
    deadline: float,
    on_step: Callable[[Graph], None],
) -> Graph:
    """Return a part of the graph that is as far off as the whole, or the whole if none is found."""
    dialect, whole = form
    problem = _Glancing(
        best=whole,
        verdict=suspicion,
        goal=Goal(suspicion),
        dialect=dialect,
        checker=checker,
        settings=lambda: settings,
        deadline=deadline,
    )

    def stop_when_small(*_: object) -> None:
        on_step(problem.graph)
        if len(problem.graph.nodes) <= SMALL or not problem.verdict.is_suspicion:
            raise _CheapToMeasure

    problem.on_verdict = stop_when_small
    with contextlib.suppress(_CheapToMeasure, OutOfBudget):
        stop_when_small()
        for run_pass in (*GUESSES, *STRUCTURE):
            with contextlib.suppress(Invalid, *STEP_FAULTS):  # the search proper meets them too, and reports them
                run_pass(problem)
    return problem.graph
