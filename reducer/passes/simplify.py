"""Passes that make a small graph plainer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from nnrepro.core.arrays import is_float
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import array_of, observed, trace_of
from nnrepro.reducer.ir.graph import Graph, Node, Source
from nnrepro.reducer.ir.shapes import Solver
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.passes.sizes import MOST_NODES

MOST_SOURCES = 40
"""Past this, sources are changed only all together."""


def change_sources(
    problem: GraphProblem, applies: Callable[[Source], object], change: Callable[[Source], Source]
) -> None:
    """Change all the sources that the change applies to at once; failing that, each on its own."""

    def changed(graph: Graph, names: Sequence[str]) -> Iterator[Graph]:
        if sources := {n: graph.sources[n].in_each_call(change) for n in names if applies(graph.sources[n])}:
            yield graph.with_sources(sources)

    names = list(problem.graph.sources)
    if not problem.sweep([names], changed) and len(names) <= MOST_SOURCES:
        problem.sweep([[name] for name in names], changed)


def make_static(problem: GraphProblem) -> None:
    change_sources(problem, lambda source: any(source.dynamic), lambda source: replace(source, dynamic=()))

    def without_symbol(graph: Graph, symbol: str) -> list[Graph]:
        changed = {
            name: replace(source, dynamic=tuple("" if other == symbol else other for other in source.dynamic))
            for name, source in graph.sources.items()
        }
        return [graph.with_sources(changed)]

    symbols = {symbol: None for source in problem.graph.sources.values() for symbol in source.dynamic if symbol}
    problem.sweep(symbols, without_symbol)


def flatten_outputs(problem: GraphProblem) -> None:
    problem.offer(lambda graph: [replace(graph, nesting=None)])


def with_call(dialect: Dialect, graph: Graph, node: Node) -> Graph | None:
    """Return the graph with another call in one node's place, and shapes solved again."""
    return Solver(dialect, observed(graph.with_node(node), graph.outputs), before=graph).solve({})


def reset_attributes(problem: GraphProblem) -> None:
    def reset(graph: Graph, which: tuple[int, str | None]) -> Iterator[Graph | None]:
        key, wanted = which
        node = graph.by_key.get(key)
        if node and wanted is None:
            while simpler := next(problem.dialect.simpler_calls(node), None):
                node = simpler[1]
            yield with_call(problem.dialect, graph, node)
        elif node:
            for name, simpler_node in problem.dialect.simpler_calls(node):
                if name == wanted:
                    yield with_call(problem.dialect, graph, simpler_node)

    if len(problem.graph.nodes) <= MOST_NODES:
        calls = {node.key: [name for name, _ in problem.dialect.simpler_calls(node)] for node in problem.graph.nodes}
        problem.sweep([(key, name) for key, names in calls.items() if names for name in (None, *names)], reset)


def with_plain_ops(dialect: Dialect, graph: Graph, key: int) -> Iterator[tuple[Node, Graph | None]]:
    """Yield each of the plainest ops, and the graph with that op in one node's place."""
    node = graph.by_key.get(key)
    trace = trace_of(dialect, graph)
    if node is None or len(node.outputs) != 1 or node.writes or node.outputs[0] not in trace.values:
        return
    for operand in sorted(filter(None, node.inputs), key=lambda name: name not in graph.producer):
        array = array_of(graph, trace, operand)
        if array is not None and array.dtype == trace.values[node.outputs[0]].dtype and is_float(array):
            for plain in dialect.plain_ops(node, operand):
                yield plain, with_call(dialect, graph, plain) if plain.op != node.op else None
            return


def use_plain_ops(problem: GraphProblem) -> None:
    def plainer(graph: Graph, key: int) -> list[Graph | None]:
        return [candidate for _, candidate in islice(with_plain_ops(problem.dialect, graph, key), 1)]

    # Alone, the op is the culprit; and wrong values that move to another op would be another bug.
    if 1 < len(problem.graph.nodes) <= MOST_NODES:
        problem.sweep(problem.graph.keys, plainer)


def use_plain_tensors(problem: GraphProblem) -> None:
    def is_other_float(source: Source) -> bool:
        is_plain = source.array.dtype.name in ("float32", "complex64", "complex128")
        return is_float(source.array) and not is_plain and not source.structural

    def as_float32(source: Source) -> Source:
        changed = replace(source, array=source.array.astype(np.float32))
        return changed.filled(source.fill) if source.fill else changed

    change_sources(problem, is_other_float, as_float32)
    change_sources(problem, lambda source: source.order, lambda source: replace(source, order=()))


def turn_constants_into_inputs(problem: GraphProblem) -> None:
    def is_weight(source: Source) -> bool:
        return not source.is_input and not source.structural and source.array.size > problem.dialect.inline_elements

    change_sources(problem, is_weight, lambda source: replace(source, is_input=True))
