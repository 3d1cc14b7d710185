"""Passes that shrink dimensions, sizes in attributes, and rank."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnrepro.reducer.dialect import Dialect, Knob
from nnrepro.reducer.graph import Graph, Source
from nnrepro.reducer.problem import Problem
from nnrepro.reducer.shapes import Solver

MOST_NODES = 80
"""Sizes are searched only once the graph is this small."""
UNBOUNDED = 1 << 30
"""Sizes past this mean "to the end"."""


def _turnable(solver: Solver) -> list[Knob]:
    """Largest first; inputs' dimensions before the attributes that follow from them."""
    knobs = [knob for knob, size in solver.sizes.items() if (knob.kind == "dim") < size < UNBOUNDED]
    return sorted(knobs, key=lambda knob: (knob.kind != "dim", -solver.sizes[knob]))


def squeezed(dialect: Dialect, graph: Graph, least: int) -> Graph:
    """With every size as near `least` as fits. It spends no checks."""
    for knob in _turnable(solver := Solver(dialect, graph)):
        if solver.sizes[knob] > least:
            smaller = solver.solve({knob: least})
            if smaller and smaller.sort_key < graph.sort_key:
                graph, solver = smaller, Solver(dialect, smaller)
    return graph


def shrink_all_sizes(problem: Problem) -> None:
    if len(problem.graph.nodes) <= MOST_NODES:
        problem.offer(lambda graph: (squeezed(problem.dialect, graph, least) for least in (1, 2, 4)))


def _shrink(problem: Problem, knobs: Sequence[Knob]) -> None:
    """Lower knobs of one size together."""

    def size() -> int:
        return Solver(problem.dialect, problem.graph).sizes[knobs[0]]

    def lower(*targets: int) -> bool:
        def candidates(graph: Graph) -> Iterator[Graph | None]:
            solver = Solver(problem.dialect, graph)
            for target in dict.fromkeys(targets):
                if (knobs[0].kind == "dim") <= target < solver.sizes[knobs[0]]:
                    yield solver.solve(dict.fromkeys(knobs, target))
                    if graph.holds_users_values:
                        yield solver.solve(dict.fromkeys(knobs, target), keep_end=True)

        return problem.offer(candidates)

    if lower(0, 1, 2):
        return
    while lower(size() // 2):
        pass
    # Stepping down by powers of two keeps the divisibility that sizes tend to need.
    now = size()
    if lower(now - (now & -now), now - 2, now - 1):
        for power in reversed(range((size() // 2).bit_length())):
            lower(size() - (1 << power))
    elif now > 16:
        lower(3, 5, 9, 17)  # some bugs need a remainder, not a threshold


def shrink_each_size(problem: Problem) -> None:
    if len(problem.graph.nodes) > MOST_NODES:
        return
    solver = Solver(problem.dialect, problem.graph)
    for knob in _turnable(solver):
        sizes = Solver(problem.dialect, problem.graph).sizes
        # Height and width, or a stride on each axis, usually matter together or not at all.
        twins = [other for other in sizes if other.owner == knob.owner and sizes[other] == sizes[knob]]
        if len(twins) > 1 and twins[0] == knob and sizes[knob] > 2:
            _shrink(problem, twins)
        _shrink(problem, [knob])


def _without_axis(source: Source, axis: int) -> Source:
    return replace(
        source,
        array=source.array.squeeze(axis),
        dynamic=source.dynamic[:axis] + source.dynamic[axis + 1 :],
        order=tuple(other - (other > axis) for other in source.order if other != axis),
    )


def drop_axes(problem: Problem) -> None:
    def candidates(graph: Graph) -> Iterator[Graph | None]:
        shapes = {name: s.array.shape for name, s in graph.sources.items() if not s.structural and s.array.ndim > 1}
        for rank in sorted(set(map(len, shapes.values())), reverse=True):
            names = [name for name, shape in shapes.items() if len(shape) == rank]
            tried = set()
            for axis in range(rank):
                if all(shapes[name][axis] == 1 for name in names):
                    edited = graph.with_sources({n: _without_axis(graph.sources[n], axis) for n in names})
                    edited = problem.dialect.without_axis(edited, rank, axis)
                    solver = Solver(problem.dialect, edited, before=graph)
                    sizes = tuple(solver.sizes.values())
                    if sizes not in tried and solver.fits():
                        tried.add(sizes)
                        yield solver.solve({})

    while len(problem.graph.nodes) <= MOST_NODES and problem.offer(candidates):
        pass
