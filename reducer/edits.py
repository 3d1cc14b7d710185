"""The two ways to take nodes out of a graph: cut them, or bypass them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.graph import Graph, Node, Source, Trace
from nnrepro.reducer.shapes import Solver

BYPASS_REACH = 4000
"""How many values upstream a bypass looks through for one to put in place."""


def trace_of(dialect: Dialect, graph: Graph) -> Trace:
    if not graph.trace:
        graph.trace.append(dialect.trace(graph))
    return graph.trace[0]


def pruned(graph: Graph) -> Graph:
    """Without dead nodes and unread sources. A write is alive while anything can see the memory it wrote to."""
    live = set(graph.outputs)
    visible = {graph.root(name) for name in live} | {name for name, s in graph.sources.items() if s.is_input}
    nodes = []
    for node in reversed(graph.nodes):
        if live.intersection(node.outputs) or visible.intersection(graph.written_by(node)):
            nodes.append(node)
            live.update(filter(None, node.inputs))
            visible.update(map(graph.root, node.inputs))
    sources = {name: source for name, source in graph.sources.items() if name in live}
    return replace(graph, nodes=tuple(reversed(nodes)), sources=sources)


def observed(graph: Graph, wanted: Iterable[str] = ()) -> Graph:
    """With outputs that show every node's effect: those of `wanted` that it computes, and all loose ends."""
    wanted = list(wanted)
    written = {root for node in graph.nodes for root in graph.written_by(node)}
    outputs = dict.fromkeys(name for name in wanted if name in graph.producer or name in written)
    read_later = {graph.root(name) for name in outputs}
    loose: list[str] = []
    for node in reversed(graph.nodes):
        made = [name for name in node.outputs if name]
        targets = graph.written_by(node)
        if not targets and not any(name in outputs or name in graph.consumers for name in made):
            loose += made[::-1]
            read_later.update(map(graph.root, made))
        loose += [root for root in targets if root not in read_later]
        read_later.update(targets)
        if node.view_of is None:
            read_later.update(map(graph.root, node.inputs))
    outputs.update(dict.fromkeys(reversed(loose)))
    # A constant that is written to would carry state from one run into the next.
    sources = {
        name: replace(source, is_input=True) if name in written and not source.is_input else source
        for name, source in graph.sources.items()
    }
    return pruned(replace(graph, sources=sources, outputs=tuple(outputs)))


def cut_to(
    dialect: Dialect, graph: Graph, keys: Collection[int], *, as_inputs: bool | None = None, expose: bool = False
) -> Graph | None:
    """Only these nodes; what they read from the others keeps its real value.

    A cut value becomes an input if `as_inputs`, a constant if not, and by default what it is most like.
    With `expose`, values that the others read become outputs.
    """
    trace, kept = trace_of(dialect, graph), set(keys)
    for node in reversed(graph.nodes):
        if node.key in kept:  # a sequence or a map cannot be cut
            kept.update(graph.producer[n].key for n in node.inputs if n in graph.producer and n not in trace.values)
    nodes = tuple(node for node in graph.nodes if node.key in kept)
    readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for position, name in enumerate(node.inputs):
            if name in graph.producer and graph.producer[name].key not in kept:
                readers[name].append((node, position))
    sources, varying = dict(graph.sources), depends_on_inputs(graph)
    for name, reading in readers.items():
        array = trace.rewritten.get((reading[0][0].key, name), trace.values[name])
        source = Source(array, name in varying, order=trace.orders.get(name, ()))
        source = dialect.cut_source(name, source, reading)
        sources[name] = source if as_inputs is None else replace(source, is_input=as_inputs)
    wanted = list(graph.outputs)
    if expose:
        wanted += [name for node in graph.nodes if node.key not in kept for name in node.inputs]
    # Dropping a write changes what later nodes see, so the trace no longer holds.
    holds = not any(node.writes for node in graph.nodes)
    result = observed(Graph(nodes, sources, (), graph.nesting, [trace] if holds else []), wanted)
    return result if result.nodes else None


def cut_out(dialect: Dialect, graph: Graph, keys: Collection[int], **how: bool) -> Graph | None:
    return cut_to(dialect, graph, set(graph.keys).difference(keys), **how)


def depends_on_inputs(graph: Graph) -> set[str]:
    varying = {name for name, source in graph.sources.items() if source.is_input}
    for node in graph.nodes:
        if varying.intersection(node.inputs) or varying.intersection(map(graph.root, node.inputs)):
            varying.update(node.outputs, graph.written_by(node))
    return varying


def rewired(graph: Graph, dropped: Collection[int], names: Mapping[str, str]) -> Graph:
    nodes = tuple(node.rewired(names) for node in graph.nodes if node.key not in dropped)
    return observed(graph.edited(nodes=nodes), (names.get(name, name) for name in graph.outputs))


def _stand_ins(graph: Graph, trace: Trace, name: str, dropped: Collection[int]) -> list[str]:
    """The values upstream of the dropped nodes that could take the place of `name`, best first."""
    wanted = trace.values.get(name)
    ranked, queue, seen = [], [name], {name}
    for distance, upstream in enumerate(queue):
        node = graph.producer.get(upstream)
        if node and node.key in dropped:
            fresh = [parent for parent in dict.fromkeys(node.inputs) if parent and parent not in seen]
            queue += fresh if len(queue) < BYPASS_REACH else []
            seen.update(fresh)
            continue
        source = graph.sources.get(upstream)
        array = source.array if source else trace.values.get(upstream)
        if array is None or wanted is None:
            ranked += [((0, False, False, distance), upstream)] if array is wanted else []
        elif array.dtype == wanted.dtype and not (source and source.structural):
            kind = 0 if source is None else 1 if source.is_input else 2
            ranked.append(((kind, array.shape != wanted.shape, array.ndim != wanted.ndim, distance), upstream))
    ranked.sort()
    # Between a computed value and a weight, only the former keeps two culprits connected.
    return [upstream for rank, upstream in ranked if rank[0] < 2 or ranked[0][0][0] == 2]


def _shape(graph: Graph, trace: Trace, name: str) -> tuple[int, ...] | None:
    array = graph.sources[name].array if name in graph.sources else trace.values.get(name)
    return None if array is None else array.shape


def bypassed(dialect: Dialect, graph: Graph, keys: Collection[int], ways: int = 1) -> Iterator[Graph]:
    """Without these nodes: their readers read values from upstream, and shapes are solved again."""
    trace, dropped = trace_of(dialect, graph), set(keys)
    read = {name for node in graph.nodes if node.key not in dropped for name in node.inputs}
    needed = [name for node in graph.nodes if node.key in dropped for name in node.outputs if name and name in read]
    options = {name: _stand_ins(graph, trace, name, dropped) for name in needed}
    if not needed or not all(options.values()):
        return
    for way in range(min(ways, max(map(len, options.values())))):
        names = {name: found[min(way, len(found) - 1)] for name, found in options.items()}
        candidate = rewired(graph, dropped, names)
        if all(_shape(graph, trace, old) == _shape(graph, trace, new) for old, new in names.items()):
            yield candidate
        elif solved := Solver(dialect, candidate, before=graph).solve({}):
            yield solved
