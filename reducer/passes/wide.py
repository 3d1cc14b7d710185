"""Passes for graphs with many parallel branches, such as detection heads and mixtures of experts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from nnrepro.reducer.ir.edits import pruned
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.ir.shapes import Solver
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.passes.locate import SMALL

Names = Sequence[str]


def _thin(
    problem: GraphProblem,
    listed: Callable[[Graph], Names],
    without: Callable[[Graph, Collection[str]], Graph | None],
) -> None:
    """Remove all that can go from a list of values, of which at least one has to stay.

    Each chunk that has to stay is split in two. So k culprits among n values take about 1.5 k log2(n / k) checks.
    """

    def remove(graph: Graph, halves: tuple[Names, Names]) -> Iterator[Graph | None]:
        half, other = halves
        if set(listed(graph)).intersection(other):  # or else this half holds what the chunk was needed for
            yield without(graph, set(half))

    chunks: list[Names] = [list(dict.fromkeys(listed(problem.graph)))]
    while chunks:
        pairs = [(chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]) for chunk in chunks if len(chunk) > 1]
        problem.sweep([halves for first, last in pairs for halves in ((last, first), (first, last))], remove)
        left = set(listed(problem.graph))
        chunks = [half for pair in pairs for half in pair if left.intersection(half)]


def drop_operands(problem: GraphProblem) -> None:
    def thin(key: int) -> None:
        def without(graph: Graph, names: Collection[str]) -> Graph | None:
            narrower = problem.dialect.without_operands(graph.by_key[key], names)
            if narrower is None:
                return None
            return Solver(problem.dialect, pruned(graph.with_node(narrower)), before=graph).solve({})

        _thin(problem, lambda graph: graph.by_key[key].inputs if key in graph.by_key else (), without)

    for key in reversed(problem.graph.keys):
        node = problem.graph.by_key.get(key)
        if node and len(node.inputs) > SMALL:
            thin(key)


def drop_outputs(problem: GraphProblem) -> None:
    def without(graph: Graph, names: Collection[str]) -> Graph:
        return pruned(replace(graph, outputs=tuple(name for name in graph.outputs if name not in names)))

    _thin(problem, lambda graph: graph.outputs, without)
