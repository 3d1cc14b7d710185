"""Draws valid neighbours of entries, with Hypothesis."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir

from nnrepro.core.arrays import Array, is_float
from nnrepro.core.errors import Invalid
from nnrepro.hunt.hazards import arrays_of, hazard
from nnrepro.hunt.vocabulary import SIZES, Choices, Unfit, Vocabulary, fill_for
from nnrepro.judge.references import SMALL_ELEMENTS
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import observed, trace_of
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.reducer.ir.shapes import Solver
from nnrepro.reducer.oracle.problem import STEP_FAULTS
from nnrepro.reducer.passes.sizes import UNBOUNDED

BATCH, CHOICE_BYTES = 100, 1024
"""Examples in one run of Hypothesis, and the size of each."""
MOST_CHANGES, TRIES, MOST_NODES, MOST_RANK = 6, 3, 16, 5
MOST_BARREN = 100
"""So many draws in a row with nothing new mean that there are no more neighbours."""


@dataclass(frozen=True)
class Seed:
    name: str
    dialect: Dialect
    graph: Graph
    vocabulary: Vocabulary
    draw: Callable[[Dialect, Choices], Graph] | None = None
    """If this is set, each neighbour is a model that it draws, and `graph` is not changed."""


class Neighbour(NamedTuple):
    seed: Seed
    graph: Graph
    changes: list[str]


class _Changer:
    """Each public method gives a changed graph, which may not be valid, or raises `Unfit`."""

    def __init__(self, seed: Seed, graph: Graph, choose: Choices, others: Sequence[Seed]) -> None:
        self._seed, self._graph, self._choose, self._others = seed, graph, choose, others
        self._arrays = arrays_of(graph, trace_of(seed.dialect, graph))
        self._data = [name for name, source in graph.sources.items() if not source.structural]
        weights = seed.vocabulary.weights(graph)
        self._free = [name for name in self._data if name not in weights]

    def _solved(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph | None:
        graph = self._graph.edited(nodes=tuple(nodes), nesting=None).with_sources(self._choose.sources)
        return Solver(self._seed.dialect, observed(graph, outputs), before=self._graph).solve({})

    def _tensor(self, names: Sequence[str]) -> tuple[str, Array]:
        name = self._choose.of([name for name in names if name in self._arrays])
        return name, self._arrays[name]

    def _new_op(self, operands: Sequence[str]) -> tuple[Node, str, str]:
        """Draw an op on one of `operands`. Return it, that operand, and the value that holds its result."""
        name, array = self._tensor(operands)
        new = self._seed.vocabulary.new_node(self._choose, name, array)
        return new, name, new.outputs[0] if new.outputs else name

    def another_size(self) -> Graph | None:
        solver = Solver(self._seed.dialect, self._graph)
        knob = self._choose.of([knob for knob, size in solver.sizes.items() if abs(size) < UNBOUNDED])
        size = solver.sizes[knob]
        return solver.solve({knob: self._choose.of(SIZES if knob.kind == "dim" else (size + 1, size - 1, 2 * size))})

    def another_attribute(self) -> Graph | None:
        node = self._choose.of([node for node in self._graph.nodes if node.inputs])
        varied = self._seed.vocabulary.varied(self._choose, self._graph, node, self._tensor(node.inputs[:1])[1])
        return self._solved(self._graph.with_node(varied).nodes, self._graph.outputs)

    def another_dtype(self) -> Graph | None:
        numeric = [name for name in self._data if self._arrays[name].dtype.kind in "iuf"]
        old = self._tensor(numeric)[1].dtype
        new = np.dtype(self._choose.of(self._seed.vocabulary.dtypes))
        changed = {}
        for name in self._data:
            source = self._graph.sources[name]
            if source.array.dtype == old:
                changed[name] = replace(source, array=np.array(np.abs(source.array).clip(max=100), new))
                if is_float(source.array) or new.kind == "f":
                    fill = fill_for(changed[name].array, bool((source.array > 0).all()), self._choose.number(1000))
                    changed[name] = changed[name].filled(fill)
        return self._graph.with_sources(changed)

    def another_layout(self) -> Graph | None:
        name = self._choose.of(self._free)
        source = self._graph.sources[name]
        changed = replace(source, is_input=not source.is_input, dynamic=(), order=())
        if source.is_input:
            changed = self._choose.one(self._seed.vocabulary.laid_out(self._choose, source), changed)
        return observed(self._graph.with_sources({name: changed}), self._graph.outputs)

    def another_rank(self) -> Graph | None:
        name = self._choose.of(self._data)
        source = self._graph.sources[name]
        array = source.array[None] if not source.array.ndim or self._choose.one(True, False) else source.array[0]
        changed = replace(source, array=np.array(array), fill=None, dynamic=(), order=())
        return Solver(self._seed.dialect, self._graph.with_sources({name: changed}), before=self._graph).solve({})

    def an_op_after(self) -> Graph | None:
        new, name, result = self._new_op(self._graph.outputs)
        return self._solved([*self._graph.nodes, new], [result if old == name else old for old in self._graph.outputs])

    def an_op_before(self) -> Graph | None:
        position = self._choose.number(len(self._graph.nodes))
        reader = self._graph.nodes[position]
        new, name, result = self._new_op([n for n in reader.inputs if n in self._free or n in self._graph.producer])
        nodes = list(self._graph.nodes)
        nodes[position : position + 1] = [new, reader.rewired({name: result})]
        return self._solved(nodes, self._graph.outputs)

    def another_op(self) -> Graph | None:
        node = self._choose.of([node for node in self._graph.nodes if len(node.outputs) == 1])
        new, _, result = self._new_op(node.inputs[:1])
        names = {node.outputs[0]: result}
        nodes = [new if old is node else old.rewired(names) for old in self._graph.nodes]
        return self._solved(nodes, [names.get(output, output) for output in self._graph.outputs])

    def a_second_output(self) -> Graph | None:
        """Return an inner value too, since a fusion has to keep a value that something else reads."""
        name, _ = self._tensor([name for name in self._graph.producer if name not in self._graph.outputs])
        return self._solved(self._graph.nodes, [*self._graph.outputs, name])

    def another_entry(self) -> Graph | None:
        """Append another entry, which reads one of this graph's outputs in place of one of its inputs."""
        fitting = [seed for seed in self._others if self._seed.vocabulary.can_hold(seed.vocabulary, seed.graph)]
        other = self._choose.of(fitting).graph
        output, array = self._tensor(self._graph.outputs)
        fed = self._choose.of([n for n, s in other.sources.items() if s.is_input and s.array.dtype == array.dtype])
        names = {name: self._choose.name() for name in (*other.sources, *other.producer)} | {fed: output}
        self._choose.sources |= {names[name]: source for name, source in other.sources.items() if name != fed}
        nodes = [
            replace(node.rewired(names), key=self._choose.key(), outputs=tuple(names.get(n, n) for n in node.outputs))
            for node in other.nodes
        ]
        return self._solved([*self._graph.nodes, *nodes], [names[name] for name in other.outputs])


_CHANGES: list[Callable[[_Changer], Graph | None]] = [
    *[_Changer.an_op_after, _Changer.an_op_before] * 4,
    *[_Changer.another_size, _Changer.another_attribute, _Changer.another_op] * 2,
    _Changer.another_dtype,
    _Changer.another_layout,
    _Changer.another_rank,
    _Changer.a_second_output,
    _Changer.another_entry,
]


def is_fair(dialect: Dialect, graph: Graph) -> bool:
    """Return whether the reference runs the graph, and nothing in it lets a compiler rightly differ."""
    try:
        return bool(graph.nodes) and not hazard(graph, trace_of(dialect, graph))
    except Invalid:
        return False


def _is_small(dialect: Dialect, graph: Graph) -> bool:
    arrays = [source.array for source in graph.sources.values()]
    if len(graph.nodes) > MOST_NODES or sum(array.size for array in arrays) > SMALL_ELEMENTS:
        return False
    arrays += trace_of(dialect, graph).values.values()
    return all(array.ndim <= MOST_RANK and array.size <= SMALL_ELEMENTS for array in arrays)


def _neighbour(seed: Seed, choose: Choices, others: Sequence[Seed], keeps_ops: bool) -> Neighbour | None:
    if seed.draw:
        with contextlib.suppress(Unfit, Invalid, *STEP_FAULTS):
            drawn = seed.draw(seed.dialect, choose)
            if _is_small(seed.dialect, drawn) and is_fair(seed.dialect, drawn):
                return Neighbour(seed, drawn, ["drawn afresh"])
        return None
    changes = [change for change in _CHANGES if not (keeps_ops and change is _Changer.another_op)]
    graph = seed.graph
    made: list[str] = []
    for _ in range(1 + choose.number(MOST_CHANGES)):
        for change in (choose.of(changes) for _ in range(TRIES)):
            with contextlib.suppress(Unfit, Invalid, *STEP_FAULTS):  # such as no axis to pick
                changed = change(_Changer(seed, graph, choose, others))
                has_input = changed and any(source.is_input for source in changed.sources.values())
                if changed and has_input and _is_small(seed.dialect, changed) and is_fair(seed.dialect, changed):
                    graph = changed
                    made.append(change.__name__.replace("_", " "))
                    break
    return Neighbour(seed, graph, made) if made else None


def _batch(seed: int) -> list[bytes]:
    """The choices of each neighbour are one draw. Drawn one by one, most examples would repeat an earlier one's."""
    drawn: list[bytes] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=BATCH,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.binary(min_size=CHOICE_BYTES, max_size=CHOICE_BYTES))
    def draw(choices: bytes) -> None:
        drawn.append(choices)

    with tempfile.TemporaryDirectory(prefix="nnrepro-") as home:
        set_hypothesis_home_dir(home)  # or it leaves a folder wherever the user is
        try:
            draw()
        finally:
            set_hypothesis_home_dir(None)
    return drawn


def _identity(graph: Graph) -> int:
    sources = [
        (s.array.shape, s.array.dtype, s.is_input, s.dynamic, s.order, s.value_complexity)
        for s in graph.sources.values()
    ]
    return hash((tuple(sources), tuple((node.op, node.complexity, node.inputs) for node in graph.nodes), graph.outputs))


def neighbours(
    seeds: Sequence[Seed], others: Sequence[Seed], seed: int, keeps_ops: bool, may_go_on: Callable[[], bool]
) -> Iterator[Neighbour]:
    """Yield new neighbours of `seeds`, in a sequence that `seed` decides.

    Entries among `others` may be appended to them. With `keeps_ops`, no op is replaced.
    """
    seen = {_identity(one.graph) for one in seeds}
    barren = 0
    for drawn in itertools.chain.from_iterable(_batch(seed << 32 | batch) for batch in itertools.count()):
        if barren == MOST_BARREN or not may_go_on():
            return
        barren += 1
        choose = Choices(drawn)
        neighbour = _neighbour(choose.of(seeds), choose, others, keeps_ops)
        if neighbour and _identity(neighbour.graph) not in seen:
            seen.add(_identity(neighbour.graph))
            barren = 0
            yield neighbour
