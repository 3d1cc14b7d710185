"""Changes one size, and finds the others that have to change with it.

No table says which dimensions are tied. The solver infers shapes node by node; at the first node that
does not fit, it tries the changes that usually mend such a node, and searches on, best first.
"""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from nnrepro.core.arrays import Array, is_float
from nnrepro.reducer.ir.dialect import Dialect, Knob, Misfit, Spec
from nnrepro.reducer.ir.graph import Graph, Node, Source

TRIES = 250
"""One search may look at this many assignments, plus a few for each node."""
MOST_ITEMS = 16
GROWTH = 4
"""A solution may hold this many times the elements that the graph had, and `SLACK_ELEMENTS` more."""
SLACK_ELEMENTS = 1 << 16

Sizes = Mapping[Knob, int]


def spec_of(array: Array, structural: bool = False) -> Spec:
    telling = array.size <= MOST_ITEMS and (structural or not is_float(array))
    return Spec(array.shape, array.dtype, tuple(array.ravel().tolist()) if telling else None)


class _State(NamedTuple):
    fitted: int
    """This many nodes fit, counted from the first."""
    specs: dict[str, Spec | None]
    nodes: list[Node]


class Solver:
    def __init__(self, dialect: Dialect, graph: Graph, before: Graph | None = None) -> None:
        """`before` is the valid graph that `graph` was edited from, if `graph` itself may not fit."""
        self._dialect = dialect
        self._graph = graph
        self._before = Solver(dialect, before) if before else self
        self._inferred: dict[Any, tuple[Node, Sequence[Spec | None]] | None] = {}
        self._own: dict[str | int, list[Knob]] = {}
        self.sizes: dict[Knob, int] = {}
        for name, source in graph.sources.items():
            if not source.structural:
                self._add("dim", name, dict(enumerate(source.array.shape)))
            elif source.array.size <= MOST_ITEMS:
                items = enumerate(source.array.ravel().tolist())
                self._add("item", name, {i: int(item) for i, item in items if float(item).is_integer()})
        for node in graph.nodes:
            self._add("attribute", node.key, dialect.numbers(node))
        self._source_specs = {name: spec_of(s.array, s.structural) for name, s in graph.sources.items()}

    def _add(self, kind: str, owner: str | int, sizes: Mapping[Any, int]) -> None:
        self._own[owner] = [Knob(kind, owner, place) for place in sizes]
        self.sizes.update(zip(self._own[owner], sizes.values(), strict=True))

    @cached_property
    def _baseline(self) -> _State:
        return self._state({}, lenient=True)

    @cached_property
    def _reshape_knobs(self) -> set[Knob]:
        return {knob for node in self._graph.nodes for knob in self._dialect.reshape_target(self._graph, node)}

    def fits(self) -> bool:
        return self._state({}).fitted == len(self._graph.nodes)

    def solve(self, fixed: Sizes, keep_end: bool = False) -> Graph | None:
        """Return the graph with these sizes and others changed to fit, or `None` if no such graph was found."""
        sizes = self.assignment(fixed)
        return None if sizes is None else self.applied(sizes, keep_end)

    def assignment(self, fixed: Sizes) -> Sizes | None:
        """Return these sizes together with the other changes that make every node fit, or `None`."""
        if any(size == 0 and knob in self._reshape_knobs for knob, size in fixed.items()):
            return None  # there, 0 is no size but "as the input"
        order = itertools.count()
        first = self._state(fixed)
        if first.fitted == len(self._graph.nodes):
            return fixed if self._is_modest(first) else None
        queue = [(-first.fitted, len(fixed), next(order), fixed, first, self._moves(fixed, first))]
        seen = {frozenset(fixed.items())}
        tries = TRIES + 8 * len(self._graph.nodes)
        while queue and len(seen) < tries:
            *_, sizes, state, moves = queue[0]
            move = next(moves, None)
            if move is None:
                heapq.heappop(queue)
                continue
            tried = {**sizes, **move}
            if frozenset(tried.items()) in seen:
                continue
            seen.add(frozenset(tried.items()))
            after = self._state(tried)
            if after.fitted == len(self._graph.nodes):
                if self._is_modest(after):
                    return tried
            elif after.fitted != state.fitted:
                heapq.heappush(queue, (-after.fitted, len(tried), next(order), tried, after, self._moves(tried, after)))
        return None

    def _is_modest(self, state: _State) -> bool:
        def elements(specs: Mapping[str, Spec | None]) -> int:
            return sum(math.prod(spec.shape) for spec in specs.values() if spec)

        return elements(state.specs) <= GROWTH * elements(self._before._baseline.specs) + SLACK_ELEMENTS

    def _changes(self, sizes: Sizes) -> dict[str | int, dict[Hashable, int]]:
        by_owner: dict[str | int, dict[Hashable, int]] = {}
        for knob, size in sizes.items():
            if size != self.sizes[knob]:
                by_owner.setdefault(knob.owner, {})[knob.place] = size
        return by_owner

    def _state(self, sizes: Sizes, lenient: bool = False) -> _State:
        changes = self._changes(sizes)
        specs: dict[str, Spec | None] = dict(self._source_specs)
        for name, places in changes.items():
            if isinstance(name, str):
                spec = self._source_specs[name]
                if self._graph.sources[name].structural:
                    specs[name] = spec._replace(items=tuple(places.get(i, v) for i, v in enumerate(spec.items or ())))
                else:
                    specs[name] = Spec(tuple(places.get(i, v) for i, v in enumerate(spec.shape)), spec.dtype)
        nodes: list[Node] = []
        for node in self._graph.nodes:
            numbers = changes.get(node.key, {})
            inputs = tuple(specs.get(name) for name in node.inputs)
            key = (node.key, frozenset(numbers.items()), inputs)
            if key not in self._inferred:
                try:
                    turned = self._dialect.with_numbers(node, numbers) if numbers else node
                    self._inferred[key] = self._dialect.infer(turned, inputs)
                except (Misfit, OverflowError):  # the latter: a multiple of "to the end"
                    self._inferred[key] = None
            result = self._inferred[key]
            if result is not None:
                updated, outputs = result
                nodes.append(updated)
                specs.update(zip(node.outputs, outputs, strict=False))
            elif lenient or node.key in self._before._unreadable:
                nodes.append(node)  # inference refuses a node that is known to run, so only the reference can tell
            else:
                break
            specs.pop("", None)
        return _State(len(nodes), specs, nodes)

    @cached_property
    def _unreadable(self) -> set[int]:
        """Return the keys of the nodes that inference refuses as they stand."""
        specs = self._baseline.specs
        keys = [(n.key, frozenset[Any](), tuple(specs.get(name) for name in n.inputs)) for n in self._graph.nodes]
        return {key[0] for key in keys if self._inferred[key] is None}

    def applied(self, sizes: Sizes, keep_end: bool = False) -> Graph:
        """Return the graph with these sizes. The user's tensors keep their first elements, or their last."""
        state = self._state(sizes)
        sources: dict[str, Source] = dict(self._graph.sources)
        for name, places in self._changes(sizes).items():
            if isinstance(name, str) and sources[name].structural:
                array = sources[name].array.copy()
                array.reshape(-1)[list(places)] = list(places.values())  # type: ignore[index]
                sources[name] = replace(sources[name], array=array)
            elif isinstance(name, str) and (spec := state.specs[name]):
                sources[name] = sources[name].resized(spec.shape, keep_end)
        return self._graph.edited(nodes=tuple(state.nodes), sources=sources)

    def _local(self, node: Node) -> list[Knob]:
        """Return a node's own knobs, those of its weights before those of its data."""
        owners: list[str | int] = [*reversed(dict.fromkeys(node.inputs)), node.key]
        return [knob for owner in owners for knob in self._own.get(owner, ())]

    def _moves(self, sizes: Sizes, state: _State) -> Iterator[Sizes]:
        """Yield changes that may mend the first misfit, likeliest first. None overrides an earlier choice."""
        node = self._graph.nodes[state.fitted]
        now = {**self.sizes, **sizes}
        inputs = [state.specs.get(name) for name in node.inputs]
        for move in itertools.chain(self._convolution(node, inputs, now), self._reshape(node, inputs, now, sizes)):
            move = {knob: size for knob, size in move.items() if knob in now and size != now[knob]}
            if move and not move.keys() & sizes.keys():
                yield move

        # What changed on the way into this node, as pairs of old and new size.
        pairs = {(self.sizes[knob], sizes[knob]): None for knob in self._local(node) if knob in sizes}
        old_node = self._before._graph.by_key.get(node.key, node)
        for old_name, after in zip(old_node.inputs, inputs, strict=False):
            before = self._before._baseline.specs.get(old_name)
            if before and after:
                pairs.update(dict.fromkeys(zip(before.shape[::-1], after.shape[::-1], strict=False)))
        changed = [(old, new) for old, new in pairs if old != new]
        present = list(dict.fromkeys(size for spec in inputs if spec for size in spec.shape))

        def proposals(size: int) -> list[int]:
            found = [size * new // old for old, new in changed if old and size * new % old == 0]
            found += [size + new - old for old, new in changed] + [1, *present]
            return [other for other in dict.fromkeys(found) if other > 0 and other != size]

        ancestors = self._graph.around([node.key], up=len(self._graph.nodes)) - {node.key}
        near_first = [n for n in reversed(self._graph.nodes) if n.key in ancestors]
        local = [knob for knob in self._local(node) if knob not in sizes]
        upstream = [k for k in dict.fromkeys(k for n in near_first for k in self._local(n)) if k not in sizes]
        for old, new in changed:
            for scope in (local, local + upstream):
                same = [knob for knob in scope if now[knob] == old and (old > 1 or knob.kind == "dim")]
                if scope is local:
                    yield from ({knob: new} for knob in same)
                if same:
                    yield dict.fromkeys(same, new)
            # Stacked gates and heads make sizes that are multiples of the one that changed.
            if multiples := [knob for knob in local if old > 1 and now[knob] >= old and now[knob] % old == 0]:
                yield {knob: now[knob] // old * new for knob in multiples}
        for knob in dict.fromkeys(local + upstream):
            if now[knob] > 1 or (knob.kind == "dim" and knob in local):
                twins = [other for other in self._own[knob.owner] if now[other] == now[knob] and other not in sizes]
                for size in proposals(now[knob]):
                    yield {knob: size}
                    yield dict.fromkeys(twins, size)

    def _convolution(self, node: Node, inputs: Sequence[Spec | None], now: Sizes) -> Iterator[Sizes]:
        convolution = self._dialect.convolution(node)
        data, weight = [*inputs, None, None][:2]
        if not convolution or not data or not weight or len(data.shape) != len(weight.shape):
            return
        channels = data.shape[1]
        groups = now[convolution.groups] if convolution.groups else 1
        if groups < 1:
            return
        x, w, bias = (*node.inputs, "")[:3]
        # Stay grouped if the channels allow it at all: the bug may well need that.
        grouped = [g for g in range(2, 17) if channels % g == 0][:1] if groups > 1 else []
        counts = [g for g in (groups, *grouped, math.gcd(groups, channels)) if channels % g == 0]
        layouts = [(g, channels) for g in counts] + [(groups, groups * weight.shape[1])]
        if weight.shape[0] % groups:
            layouts.append((math.gcd(groups, weight.shape[0]), channels))
        for count, width in layouts:
            filters = weight.shape[0] if weight.shape[0] % count == 0 else count
            move = {Knob("dim", x, 1): width, Knob("dim", w, 0): filters, Knob("dim", w, 1): width // count}
            move[Knob("dim", bias, 0)] = filters
            if convolution.groups:
                move[convolution.groups] = count
            yield move
            yield move | {Knob("dim", w, axis): 1 for axis in range(2, len(weight.shape))}

    def _reshape(self, node: Node, inputs: Sequence[Spec | None], now: Sizes, fixed: Sizes) -> Iterator[Sizes]:
        target = self._dialect.reshape_target(self._graph, node)
        if not target or not inputs[0] or not all(knob in now for knob in target):
            return
        free = [knob for knob in target if knob not in fixed and now[knob] > 0]
        left, rest = divmod(math.prod(inputs[0].shape), math.prod(max(1, now[k]) for k in target if k not in free))
        if rest or not free or not left:
            return
        for ordered in (free, free[::-1]):
            move = {}
            remaining = left
            for knob in ordered:
                move[knob] = math.gcd(now[knob], remaining)
                remaining //= move[knob]
            if all(now[knob] != -1 for knob in target):
                move[max(ordered, key=lambda knob: now[knob])] *= remaining
            yield move
