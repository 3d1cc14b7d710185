"""Passes that remove nodes and outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import bypassed, cut_out, cut_to, depends_on_inputs, pruned
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.oracle.problem import Item
from nnrepro.reducer.passes.locate import SMALL


def _halves(items: Sequence[Item]) -> list[Sequence[Item]]:
    return [items[: len(items) // 2], items[len(items) // 2 :]] if len(items) > 1 else []


def keep_one_part(problem: GraphProblem) -> None:
    def parts(graph: Graph) -> Iterator[Graph | None]:
        leader = {key: key for key in graph.keys}

        def find(key: int) -> int:
            while leader[key] != key:
                leader[key] = leader[leader[key]]
                key = leader[key]
            return key

        for key, parents in graph.parents.items():
            for parent in parents:
                leader[find(key)] = find(parent.key)
        for half in _halves(list(dict.fromkeys(map(find, graph.keys)))):
            chosen = set(half)
            yield cut_to(problem.dialect, graph, [key for key in graph.keys if find(key) in chosen])

    while problem.offer(parts):
        pass


def _with_outputs(graph: Graph, outputs: Sequence[str]) -> Graph | None:
    return pruned(replace(graph, outputs=tuple(outputs))) if outputs else None


def fold_constants(problem: GraphProblem) -> None:
    def folded(graph: Graph, constant: Sequence[int]) -> Graph | None:
        varying = depends_on_inputs(replace(graph, nodes=tuple(n for n in graph.nodes if n.key not in constant)))
        keys = [n.key for n in graph.nodes if varying.intersection((*n.outputs, *graph.written_by(n)))]
        return _without_upstream(graph, cut_to(problem.dialect, graph, keys, as_inputs=False))

    def candidates(graph: Graph) -> Iterator[Graph | None]:
        if sizes := [node.key for node in graph.nodes if node.op in ("Shape", "Size")]:
            yield folded(graph, constant=sizes)
        yield folded(graph, constant=[])

    problem.offer(candidates)


def _without_upstream(graph: Graph, candidate: Graph | None) -> Graph | None:
    """Return `candidate` without the loose ends that the edit left."""
    if candidate is None:
        return None
    return _with_outputs(candidate, [name for name in candidate.outputs if name in graph.outputs])


def remove_chunks(problem: GraphProblem) -> None:
    def remove(graph: Graph, chunk: list[int]) -> Iterator[Graph | None]:
        yield from bypassed(problem.dialect, graph, chunk)
        yield cut_out(problem.dialect, graph, chunk)

    size = len(problem.graph.nodes) // 3
    while size > 1 and len(problem.graph.nodes) > SMALL:
        keys = problem.graph.keys
        problem.sweep([keys[start : start + size] for start in range(0, len(keys), size)], remove)
        size = min(size // 2, len(problem.graph.nodes) // 3)


def removals(dialect: Dialect, graph: Graph, key: int) -> Iterator[Graph | None]:
    """Yield the graph without one node, in each way."""
    if key not in graph.by_key:
        return
    cut = cut_out(dialect, graph, [key])
    yield _without_upstream(graph, cut)
    yield from bypassed(dialect, graph, [key], ways=2)
    yield cut
    if len(graph.nodes) <= SMALL // 3:
        yield cut_out(dialect, graph, [key], expose=True)
        for as_inputs in (False, True):
            yield _without_upstream(graph, cut_out(dialect, graph, [key], as_inputs=as_inputs))


def remove_single_nodes(problem: GraphProblem) -> None:
    may_cut = problem.is_new_to("single nodes")

    def remove(graph: Graph, key: int) -> Iterator[Graph | None]:
        return removals(problem.dialect, graph, key) if may_cut else bypassed(problem.dialect, graph, [key], ways=2)

    def remove_pair(graph: Graph, pair: tuple[int, int]) -> Iterator[Graph]:
        if not any(next(bypassed(problem.dialect, graph, [key]), None) for key in pair):
            yield from bypassed(problem.dialect, graph, pair)

    if not problem.sweep(reversed(problem.graph.keys), remove) and len(problem.graph.nodes) <= SMALL:
        # Two ops that undo each other, like a Cast there and back, can only go together.
        parents = problem.graph.parents
        pairs = {(parent.key, key): None for key in parents for parent in parents[key]}
        problem.sweep(pairs, remove_pair)


def open_bodies(problem: GraphProblem) -> None:
    def rewrite(graph: Graph, key: int) -> Iterator[Graph]:
        if key in graph.by_key:
            yield from problem.dialect.rewrites(graph, graph.by_key[key])

    while problem.sweep(problem.graph.keys, rewrite):
        pass
