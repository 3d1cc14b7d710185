"""Varies each part of a reduced case, and says what the failure needs.

Every sentence reports checks that were run; none is inferred.
"""

import contextlib
import itertools
import time
from dataclasses import replace

from nnrepro.core.errors import Invalid
from nnrepro.core.text import counted
from nnrepro.core.verdict import Outcome
from nnrepro.reducer.ir.dialect import Opsets, Versioned
from nnrepro.reducer.ir.edits import cut_to
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.oracle.problem import OutOfBudget
from nnrepro.reducer.passes.nodes import removals
from nnrepro.reducer.passes.simplify import with_call, with_plain_ops
from nnrepro.reducer.search.explain_sizes import vary_sizes
from nnrepro.reducer.search.explain_values import vary_dtypes, vary_ordinary_values, vary_special_values
from nnrepro.reducer.search.explainer import FAILS, PASSES, Explainer, Explanation

MOST_NODES = 24


def vary_attributes(explainer: Explainer) -> None:
    for node in explainer.graph.nodes:
        for name, simpler in explainer.dialect.simpler_calls(node):
            result = explainer.result(with_call(explainer.dialect, explainer.graph, simpler))
            explainer.report(result, f"{explainer.title(node)}:", f"without its {name}")
    sources = explainer.graph.sources
    if any(any(source.dynamic) for source in sources.values()):
        static = {name: replace(source, dynamic=()) for name, source in sources.items()}
        explainer.report(explainer.result(explainer.graph.with_sources(static)), "the model", "with static shapes")
    if any(any(source.order) for source in sources.values()):
        contiguous = {name: replace(source, order=()) for name, source in sources.items()}
        explainer.report(
            explainer.result(explainer.graph.with_sources(contiguous)), "the model", "with contiguous inputs"
        )
    if explainer.graph.nesting is not None:
        explainer.report(explainer.result(replace(explainer.graph, nesting=None)), "the model", "with flat outputs")


def find_first_wrong_op(explainer: Explainer) -> None:
    if explainer.problem.verdict.outcome is not Outcome.MISMATCH or len(explainer.graph.nodes) <= 1:
        return
    for count, node in enumerate(explainer.graph.nodes, 1):
        verdict = explainer.problem.judged(
            cut_to(explainer.dialect, explainer.graph, explainer.graph.keys[:count]) or explainer.graph
        )
        if verdict.outcome is Outcome.MISMATCH:
            explainer.found.conditions.insert(
                0, f"{explainer.title(node)}: the first op after which the values are wrong"
            )
            return


def _variants(explainer: Explainer, node: Node) -> list[Graph]:
    """Return graphs without the node, those with the least else changed first."""
    found = filter(None, itertools.islice(removals(explainer.dialect, explainer.graph, node.key), 4))
    return sorted(found, key=lambda graph: (-graph.ops, len(graph.outputs)))


def vary_ops(explainer: Explainer) -> None:
    if len(explainer.graph.nodes) <= 1:
        return  # that a lone op matters goes without saying
    for node in explainer.graph.nodes:
        result = next(filter(None, map(explainer.result, _variants(explainer, node))), None)
        explainer.report(result, f"{explainer.title(node)}:", "without it")
        for plain, candidate in with_plain_ops(explainer.dialect, explainer.graph, node.key):
            if candidate:
                swapped = explainer.result(candidate)
                if swapped == FAILS or not result:
                    explainer.report(swapped, f"{explainer.title(node)}:", f"with {plain.op} in its place")
                break


def vary_calls(explainer: Explainer) -> None:
    graph = explainer.graph
    for mode in sorted(graph.modes):
        explainer.report(explainer.result(graph.edited(modes=graph.modes - {mode})), "the model", f"without {mode}")
    if graph.calls == 1:
        return
    last = graph.calls - 1
    explainer.report(explainer.result(graph.with_calls([last])), f"call {graph.calls}", "without those before it")
    if any(source.later for source in graph.sources.values()):
        result = explainer.result(graph.with_calls(range(last, -1, -1)))
        explainer.report(result, "the model", f"with its {graph.calls} calls in the opposite order")


def _result_at(explainer: Explainer, opsets: Opsets, version: int) -> str | None:
    """Return `None` also for another failure, which mostly means that the compiler lacks that opset."""
    problem = explainer.problem
    if time.monotonic() > problem.deadline:
        raise OutOfBudget
    if (converted := opsets.convert(version)) is None:
        return None
    result = explainer.described(problem.checker.submit(*converted, problem.settings()).result())
    return result if result in (FAILS, PASSES) else None


def vary_opset(explainer: Explainer) -> None:
    if not isinstance(explainer.dialect, Versioned):
        return
    opsets = explainer.dialect.opsets(explainer.graph)
    before = f"the model, at opset {opsets.own},"
    for version in opsets.older[:1]:
        explainer.report(_result_at(explainer, opsets, version), before, f"at opset {version}")
    if not opsets.newer:
        return
    # Most failures are the same in the newest opset, and then those between need no check.
    if _result_at(explainer, opsets, opsets.newer[-1]) == FAILS:
        explainer.report(FAILS, before, f"at opset {opsets.newer[-1]}")
        return
    for version in opsets.newer:
        if _result_at(explainer, opsets, version) == PASSES:
            explainer.report(PASSES, before, f"at opset {version}")
            return


_STEPS = (
    vary_special_values,
    vary_sizes,
    vary_attributes,
    vary_calls,
    vary_ops,
    vary_ordinary_values,
    vary_dtypes,
    vary_opset,
    find_first_wrong_op,
)
"""In this order, the first variant that passes is the nearest."""


def explain(problem: GraphProblem) -> Explanation:
    if len(problem.graph.nodes) > MOST_NODES:
        return Explanation(incidental=[f"not varied: it still has {counted(problem.graph.ops, 'op')}"])
    explainer = Explainer(problem)
    for vary in _STEPS:
        with contextlib.suppress(OutOfBudget, Invalid):
            vary(explainer)
    return explainer.found
