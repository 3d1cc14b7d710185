"""Finds where a model fails, and the other places that are like it."""

import re
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import replace

from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome, Verdict, invalid
from nnrepro.judge.case import Look
from nnrepro.reducer.fix.progress import left_to_the_cpu
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import cut_to, pruned, with_their_weights
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.reducer.needs.facts import Facts
from nnrepro.reducer.oracle.checker import Checker
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.passes.locate import SMALL
from nnrepro.reducer.search.search import Search


def goal_for(verdict: Verdict, dialect: Dialect, graph: Graph, names: set[str]) -> Goal:
    """Ops that fall back are cured one type at a time."""
    if verdict.outcome is Outcome.FALLBACK:
        for op in filter(left_to_the_cpu(verdict).__contains__, map(dialect.op_name, graph.nodes)):
            return Goal(verdict, pattern=re.compile(rf"\A{Outcome.FALLBACK} at .*\b{re.escape(op)}\b"))
    return Goal(verdict, names)


class PieceChecker(Checker):
    """While it has a `whole`, it checks only true pieces of that model: its own ops, as they are wired there."""

    whole: Graph | None = None

    def submit(
        self, dialect: Dialect, graph: Graph, settings: Settings, attempt: int = 0, look: Look = Look.CLOSE
    ) -> Future[Verdict]:
        if self.whole is None:
            return super().submit(dialect, graph, settings, attempt, look)
        if piece := true_piece(dialect, self.whole, graph):
            return super().submit(dialect, piece, settings, attempt, look)
        refused: Future[Verdict] = Future()
        refused.set_result(invalid("it is no piece of the model"))
        return refused


def true_piece(dialect: Dialect, whole: Graph, graph: Graph) -> Graph | None:
    """Return the cut with the nodes that dequantise its weights, or `None` if its nodes were changed.

    A compiler treats float weights otherwise, so without those nodes the cut could have a fault of its own.
    """
    if any(whole.by_key.get(node.key) is not node for node in graph.nodes):
        return None
    keys = with_their_weights(whole, graph.keys)
    completed = cut_to(dialect, whole, keys) if len(keys) > len(graph.keys) else graph
    return completed and pruned(replace(completed, outputs=graph.outputs))


def failing_piece(
    dialect: Dialect,
    graph: Graph,
    goal: Goal,
    checker: PieceChecker,
    settings: Settings,
    deadline: float,
    on_step: Callable[[str], None],
) -> GraphProblem | None:
    """Return a problem whose graph is the fewest of the model's own ops that fail, at their real sizes and values."""
    search = Search(dialect, graph, goal, checker, settings, deadline, lambda step, shrank: on_step(step))
    checker.whole, problem = graph, search.problem
    try:
        if not search.holds_the_bug():
            return None
        search.drop_nodes()
    finally:
        checker.whole = None
    problem.history = [(true_piece(dialect, graph, one) or graph, verdict) for one, verdict in problem.history]
    problem.adopt(problem.history[-1][0], problem.verdict)
    return problem


def pieces_to_cure(problem: GraphProblem) -> list[tuple[Graph, Verdict]]:
    """Return the smallest failing piece with its verdict, and for wrong values also the one before it.

    Those have no message, so the last cut may have led to another fault, which the model does not have.
    """
    earlier = [(graph, verdict) for graph, verdict in problem.history if problem.graph.ops < graph.ops <= SMALL]
    return [(problem.graph, problem.verdict), *(earlier[-1:] if problem.verdict.difference else ())]


def alike(dialect: Dialect, graph: Graph, keys: set[int]) -> Iterator[set[int]]:
    """Yield ever wider sets of nodes that may have the fault of these.

    The first have the same attributes and sizes, the next the same attributes, and the last only the same ops.
    Where the fault takes several ops, they have to be wired in the same way too.
    """
    facts = Facts(dialect, graph)

    def types(node: Node) -> Hashable:
        return tuple(
            (array.dtype, array.ndim, node.inputs[at] in facts.varying) for at, _, array in facts.operands(node)
        )

    def options(node: Node) -> Hashable:
        return types(node), repr(facts.attributes(node))

    def sizes(node: Node) -> Hashable:
        return options(node), tuple(array.shape for _, _, array in facts.operands(node))

    def links(node: Node, among: set[int] | None = None) -> set[tuple[str, str]]:
        readers = [reader for name in node.outputs for reader in graph.consumers.get(name, [])]
        sides = (("from", graph.parents[node.key]), ("to", readers))
        return {(side, other.op) for side, others in sides for other in others if among is None or other.key in among}

    own = [node for node in graph.nodes if node.key in keys]
    pairs = [(n, other) for n in own for other in graph.nodes if other.op == n.op and links(n, keys) <= links(other)]
    for likeness in (sizes, options, lambda node: None):
        yield {other.key for node, other in pairs if likeness(other) == likeness(node)}
