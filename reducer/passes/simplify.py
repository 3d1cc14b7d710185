"""Passes that make a small graph plainer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnrepro.compare import is_float
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.edits import observed, trace_of
from nnrepro.reducer.graph import Graph, Node, Source
from nnrepro.reducer.passes.sizes import MOST_NODES
from nnrepro.reducer.problem import Problem
from nnrepro.reducer.shapes import Solver

MOST_SOURCES = 40
"""Past this, sources are changed only all together."""


def change_sources(problem: Problem, change: Callable[[Source], Source | None]) -> None:
    """Change every source that `change` applies to; failing that, each on its own."""

    def changed(graph: Graph, names: Sequence[str]) -> list[Graph]:
        sources = {name: new for name in names if name in graph.sources and (new := change(graph.sources[name]))}
        return [graph.with_sources(sources)] if sources else []

    names = list(problem.graph.sources)
    if not problem.sweep([names], changed) and len(names) <= MOST_SOURCES:
        problem.sweep([[name] for name in names], changed)


def make_static(problem: Problem) -> None:
    change_sources(problem, lambda source: replace(source, dynamic=()) if any(source.dynamic) else None)

    def without_symbol(graph: Graph, symbol: str) -> list[Graph]:
        changed = {
            name: replace(source, dynamic=tuple("" if other == symbol else other for other in source.dynamic))
            for name, source in graph.sources.items()
        }
        return [graph.with_sources(changed)]

    symbols = {symbol: None for source in problem.graph.sources.values() for symbol in source.dynamic if symbol}
    problem.sweep(symbols, without_symbol)


def flatten_outputs(problem: Problem) -> None:
    problem.offer(lambda graph: [replace(graph, nesting=None)])


def with_call(dialect: Dialect, graph: Graph, node: Node) -> Graph | None:
    """The graph with another call in one node's place, and shapes solved again."""
    return Solver(dialect, observed(graph.with_node(node), graph.outputs), before=graph).solve({})


def reset_attributes(problem: Problem) -> None:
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
    """The graph with each of the plainest ops in one node's place."""
    node, values = graph.by_key.get(key), trace_of(dialect, graph).values
    if node is None or len(node.outputs) != 1 or node.writes or node.outputs[0] not in values:
        return
    result = values[node.outputs[0]]
    for operand in sorted(filter(None, node.inputs), key=lambda name: name not in graph.producer):
        array = graph.sources[operand].array if operand in graph.sources else values.get(operand)
        if array is not None and array.dtype == result.dtype and is_float(array):
            for plain in dialect.plain_ops(node, operand):
                yield plain, with_call(dialect, graph, plain) if plain.op != node.op else None
            return


def use_plain_ops(problem: Problem) -> None:
    def plainer(graph: Graph, key: int) -> Iterator[Graph | None]:
        for _, candidate in with_plain_ops(problem.dialect, graph, key):
            yield candidate
            return

    # Alone, the op is the culprit; and wrong values that move to another op would be another bug.
    if 1 < len(problem.graph.nodes) <= MOST_NODES:
        problem.sweep(problem.graph.keys, plainer)


def use_plain_tensors(problem: Problem) -> None:
    def as_float32(source: Source) -> Source | None:
        if (
            source.structural
            or not is_float(source.array)
            or source.array.dtype.name in ("float32", "complex64", "complex128")
        ):
            return None
        changed = replace(source, array=source.array.astype(np.float32))
        return changed.filled(source.fill) if source.fill else changed

    change_sources(problem, as_float32)
    change_sources(problem, lambda source: replace(source, order=()) if source.order else None)


def turn_constants_into_inputs(problem: Problem) -> None:
    def as_input(source: Source) -> Source | None:
        is_weight = (
            not source.is_input and not source.structural and source.array.size > problem.dialect.inline_elements
        )
        return replace(source, is_input=True) if is_weight else None

    change_sources(problem, as_input)
