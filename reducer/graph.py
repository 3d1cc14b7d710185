"""The graph that passes edit. ONNX and PyTorch models both take this form; see `dialect`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from nnrepro.compare import Array, is_float


@dataclass(frozen=True, eq=False)
class Node:
    key: int
    """Stays the same through edits."""
    op: str
    inputs: tuple[str, ...]
    """Value names; "" is an omitted optional input."""
    outputs: tuple[str, ...]
    call: Any
    """The dialect's own description of the call."""
    ops: int = 1
    """More than one with subgraphs."""
    complexity: float = 0
    """Of the op and its attributes; lower is simpler."""
    origin: str = ""
    """Where in the user's model it stood."""
    writes: tuple[int, ...] = ()
    """Positions of the inputs that it changes in place."""
    view_of: int | None = None
    """Position of the input whose memory its outputs share."""
    holds_data: bool = False
    """Some of the user's numbers are inside it, in a subgraph or an attribute."""

    def rewired(self, names: Mapping[str, str]) -> "Node":
        inputs = tuple(names.get(name, name) for name in self.inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)


@dataclass(frozen=True)
class Fill:
    """Values that owe nothing to the user: all `low`, or drawn from [low, high) with a seed."""

    low: float
    high: float | None = None
    seed: int = 0

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self.high is None:
            return np.full(shape, "a" if dtype.kind == "O" else self.low, dtype)
        rng = np.random.RandomState(self.seed)
        if is_float(np.empty(0, dtype)):
            return np.asarray(rng.uniform(self.low, self.high, shape)).astype(dtype)
        return np.asarray(rng.randint(int(self.low), int(self.high), shape)).astype(dtype)


@dataclass(frozen=True, eq=False)
class Source:
    """A value that no node computes: an input or a constant."""

    array: Array
    is_input: bool
    fill: Fill | None = None
    """`None` while it holds the user's values."""
    structural: bool = False
    """Part of an op's definition (a shape, axes, pads), not data."""
    dynamic: tuple[str, ...] = ()
    """For ONNX, each axis's symbol, or "" where it is static."""
    order: tuple[int, ...] = ()
    """For PyTorch, the axes from outermost in memory to innermost, unless it is contiguous."""

    @property
    def is_users(self) -> bool:
        return self.fill is None and not self.structural and self.array.size > 0

    def filled(self, fill: Fill) -> "Source":
        return replace(self, array=fill.array(self.array.shape, self.array.dtype), fill=fill)

    def resized(self, shape: tuple[int, ...], keep_end: bool = False) -> "Source":
        if self.fill:
            return replace(self, array=self.fill.array(shape, self.array.dtype))
        if not self.array.size:
            return replace(self, array=np.zeros(shape, self.array.dtype))
        array = self.array[tuple(slice(-size, None) if keep_end else slice(size) for size in shape)]
        for axis, size in enumerate(shape):
            if size > array.shape[axis]:
                array = array.take(np.arange(size), axis, mode="wrap")
        return replace(self, array=np.array(array, order="C"))

    @cached_property
    def value_complexity(self) -> float:
        if self.structural:
            return sum(magnitude(value) for value in self.array.ravel().tolist())
        if self.fill:
            return 0 if self.fill.high is None else 0.5
        return self.array.size + (
            int(np.count_nonzero(self.array != 1)) if self.array.size <= 1 << 16 else self.array.size
        )


def magnitude(number: float) -> float:
    """Grows with a number's size, slowly enough that "to the end" (2**63) does not swamp the rest."""
    return math.log2(1 + abs(number)) if math.isfinite(number) else 1024


@dataclass
class Trace:
    """What the reference computed."""

    values: dict[str, Array]
    """Each tensor as it was made. Values of other types are absent."""
    rewritten: dict[tuple[int, str], Array] = field(default_factory=dict)
    """A tensor as a node saw it, where something had written to it since."""
    orders: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    """In order of execution, which edits keep."""
    sources: Mapping[str, Source]
    outputs: tuple[str, ...]
    nesting: Any = None
    """For PyTorch, the containers around the outputs, with a name at each leaf; `None` if flat."""
    trace: list[Trace] = field(default_factory=list, repr=False)
    """Holds the trace once it is known. A cut with real values hands it on."""

    def edited(self, **changes: Any) -> "Graph":
        """A copy that may compute other values."""
        return replace(self, trace=[], **changes)

    def with_node(self, node: Node) -> "Graph":
        return self.edited(nodes=tuple(node if old.key == node.key else old for old in self.nodes))

    def with_sources(self, sources: Mapping[str, Source]) -> "Graph":
        return self.edited(sources={**self.sources, **sources})

    @cached_property
    def ops(self) -> int:
        return sum(node.ops for node in self.nodes)

    @cached_property
    def keys(self) -> list[int]:
        return [node.key for node in self.nodes]

    @cached_property
    def by_key(self) -> dict[int, Node]:
        return {node.key: node for node in self.nodes}

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return dict(found)

    @cached_property
    def roots(self) -> dict[str, str]:
        """For each view, the value that owns its memory."""
        found: dict[str, str] = {}
        for node in self.nodes:
            if node.view_of is not None:
                base = node.inputs[node.view_of]
                found.update(dict.fromkeys(node.outputs, found.get(base, base)))
        return found

    def root(self, name: str) -> str:
        return self.roots.get(name, name)

    def written_by(self, node: Node) -> list[str]:
        return [self.root(node.inputs[position]) for position in node.writes]

    @cached_property
    def parents(self) -> dict[int, list[Node]]:
        """For each node, those that made or last wrote to what it reads."""
        found: dict[int, list[Node]] = {}
        last_write: dict[str, Node] = {}
        for node in self.nodes:
            made = [self.producer[name] for name in node.inputs if name in self.producer]
            found[node.key] = made + [last_write[r] for r in map(self.root, node.inputs) if r in last_write]
            last_write.update(dict.fromkeys(self.written_by(node), node))
        return found

    def around(self, keys: Iterable[int], up: int, down: int = 0) -> set[int]:
        """These nodes, with their ancestors and descendants up to so many steps away."""
        start = set(keys)
        children = defaultdict(list)
        for key, parents in self.parents.items() if down else ():
            for parent in parents:
                children[parent.key].append(self.by_key[key])
        found = set(start)
        for steps, neighbours in ((up, self.parents), (down, children)):
            frontier, seen = start, set(start)
            while frontier and steps:
                frontier = {node.key for key in frontier for node in neighbours[key]} - seen
                seen |= frontier
                steps -= 1
            found |= seen
        return found

    @property
    def holds_users_values(self) -> bool:
        return any(s.is_users for s in self.sources.values()) or any(node.holds_data for node in self.nodes)

    @cached_property
    def sort_key(self) -> tuple[float, ...]:
        """What "smaller" means. Every accepted candidate lowers it, so the search ends."""
        sources = self.sources.values()
        data = [source for source in sources if not source.structural]
        return (
            self.ops,
            sum(source.array.size for source in data),
            len(self.outputs),
            self.nesting is not None,
            sum(bool(symbol) for source in sources for symbol in source.dynamic),
            sum(source.array.ndim + bool(source.order) for source in data),
            sum(is_float(source.array) and source.array.dtype != np.float32 for source in data),
            round(sum(n.complexity for n in self.nodes) + sum(s.value_complexity for s in sources if s.structural), 6),
            sum(source.value_complexity for source in data),
            sum(not source.is_input for source in data),
        )
