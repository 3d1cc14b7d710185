"""Holds a reduction to the user's own bug. `needs.same_bug` says what that means."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial

from nnrepro.core.errors import NoVerdict
from nnrepro.core.verdict import Outcome, Verdict
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Command
from nnrepro.reducer.blame.trials import under_trial
from nnrepro.reducer.driver.run import Run
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.needs.explainer import Explanation
from nnrepro.reducer.needs.look_back import Origin, Slide, backwards
from nnrepro.reducer.needs.place import Place
from nnrepro.runners.worker.trials import Trial

MOST_LOOKED_BACK_AT = 24
"""A part of the model with up to this many nodes is quick to check again."""


def slide_by_needs(run: Run, origin: Origin, explanation: Explanation) -> Slide | None:
    """Return the first sign that the best graph has another bug than the one that it came from.

    A compiler's own message is good evidence already, and each check of a hang takes the whole limit. For those,
    only the needs that are known by now are tested. A command may print the same for any wrong result.
    """
    problem = origin.problem
    if problem.goal.verdict.loss and not problem.goal.verdict.outcome.is_failure:
        return None  # a lossy model has no bug to slide from, and its signature holds the op and the cause
    is_thorough = not problem.goal.is_a_limit and (
        isinstance(run.case.subject, Command) or not problem.goal.names_its_cause
    )

    def forwards() -> Iterator[Slide]:
        if is_thorough:
            yield from Place(origin).forwards(explanation.needs)

    signs = itertools.chain(backwards(problem, origin, explanation, is_thorough), forwards())
    # A guard that accepts the result itself has found no difference, and the search would only end there again.
    return next((slide for slide in signs if not slide.guard(problem.graph, problem.verdict)), None)


def cures_the_users_model(run: Run, origin: Origin, cured: Compiler) -> bool:
    """Say whether the user's model passes on the compiler with a workaround, and so does a piece in which it failed."""
    with run.under(cured):
        try:
            own = run.check_users_file(origin.problem.look)
        except NoVerdict:
            return False
        if own and own.outcome is not Outcome.PASS:
            return False
        is_only_in_a_piece = run.piece and not run.narrowed_from(run.piece[1])
        return bool(own and not is_only_in_a_piece) or origin.problem.judged(origin.graph).outcome is Outcome.PASS


def slide_by_cure(run: Run, origin: Origin, cured: Compiler) -> Slide | None:
    """A workaround that cures the result has to cure the place that it came from, alone and among its neighbours.

    And if an earlier graph gets the very same wrong values under it, that graph did not show the result's bug.
    """
    problem = origin.problem

    def fails_all_the_same(graph: Graph, verdict: Verdict | None = None) -> bool:
        with run.under(cured):
            return problem.goal.matches(problem.judged(graph))

    place = Place(origin)
    if any(map(fails_all_the_same, filter(None, (place.graph, place.surrounded)))):
        return Slide("its workaround does not cure those ops in your model", fails_all_the_same)
    # A pattern with fewer ops can be another pass's, which the model's own pattern never reaches.
    earlier = [(graph, verdict) for graph, verdict in problem.history if len(graph.nodes) <= MOST_LOOKED_BACK_AT]
    for graph, verdict in earlier[:1]:
        with run.under(cured):
            if verdict.difference and problem.judged(graph).message == verdict.message:
                return Slide("its workaround changes nothing in a larger part of your model", fails_all_the_same)
    return None


def slide_by_levels(run: Run, origin: Origin, levels: Mapping[str, Outcome]) -> Slide | None:
    """A setting that cures the place has to cure the result. `levels` has the result's outcome under each."""
    problem, place = origin.problem, Place(origin)

    def passes(level: str, graph: Graph, verdict: Verdict | None = None) -> bool:
        with run.under(under_trial(run.case.compiler, Trial(level=level))):
            return problem.judged(graph).outcome is Outcome.PASS

    for level in [level for level, outcome in levels.items() if outcome is problem.verdict.outcome]:
        if place.graph and passes(level, place.graph) and problem.goal.matches(place.verdict(place.graph)):
            return Slide(f"yours passes with {level}, and it does not", partial(passes, level))
    return None
