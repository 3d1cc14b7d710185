"""Cuts a graph into short runs of ops, each fed the values that the reference computed."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

from nnrepro.core.arrays import is_float
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import cut_out, cut_to, depends_on_inputs, observed, trace_of
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.runners.reference.ops import SHARED_OPS, Kind

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_PATTERN_RADIUS = 3
_OF_A_GELU = ("Div", "Erf", "Add", "Mul")


def working_keys(graph: Graph) -> list[int]:
    """Return the nodes that compute something from the inputs. Views and changes of representation do not count."""
    varying = depends_on_inputs(graph)
    return [
        node.key
        for node in graph.nodes
        if varying.intersection((*node.outputs, *graph.written_by(node)))
        and node.op not in (_QUANTISE, _DEQUANTISE)
        and (node.view_of is None or node.writes)
    ]


def with_sizes_folded(dialect: Dialect, graph: Graph) -> Graph:
    """Make constants of what the graph computes from shapes alone.

    A compiler folds those sums. Cut apart, they would give a piece inputs and outputs that it refuses.
    """
    from_values = {name for name, source in graph.sources.items() if source.is_input}
    for node in graph.nodes:
        if SHARED_OPS[node.op].kind is not Kind.SHAPE and from_values.intersection(node.inputs):
            from_values.update(node.outputs, graph.written_by(node))
    from_shapes = depends_on_inputs(graph) - from_values
    keys = [node.key for node in graph.nodes if from_shapes.intersection(node.outputs)]
    if not keys or graph.calls > 1 or any(node.writes for node in graph.nodes):
        return graph
    return cut_out(dialect, graph, keys, as_inputs=False) or graph


def _with_wrappers(graph: Graph, keys: set[int]) -> set[int]:
    """Add what makes these ops what they are: the views that they read and write, and their quantisation."""
    kept = set(keys)
    for node in reversed(graph.nodes):
        if node.key in kept:
            made_by = [graph.producer[name] for name in node.inputs if name in graph.producer]
            kept.update(
                parent.key
                for parent in made_by
                if parent.op == _DEQUANTISE or (parent.view_of is not None and not parent.writes)
            )
    for node in graph.nodes:
        if node.op == _QUANTISE and any(parent.key in keys for parent in graph.parents[node.key]):
            kept.add(node.key)
    return kept


def _with_folds(graph: Graph, keys: set[int]) -> set[int]:
    """Add the convolution before each batch norm, and the arithmetic of a GELU around each Erf.

    Compilers make one op of each, so a part of it would get another kernel, or none.
    """
    nodes = [graph.by_key[key] for key in keys]
    norms = [node for node in nodes if "batchnorm" in node.op.lower().replace("_", "")]
    folded = {one.key for node in norms for one in graph.parents[node.key] if one.op.lower().startswith("conv")}
    from_erfs = graph.around([node.key for node in nodes if node.op == "Erf"], 0, _PATTERN_RADIUS)
    gelus = {key for key in from_erfs if graph.by_key[key].op in _OF_A_GELU}
    return keys | folded | {key for key in graph.around(gelus, 1) if graph.by_key[key].op in _OF_A_GELU}


def _with_what_is_quantised(graph: Graph, keys: set[int]) -> set[int]:
    """Add the op that computed what is only moved and then quantised.

    A quantiser behind such an op may be a step off. Behind an input it may not, so the cut would make it look wrong.
    """
    kept, waiting = set(keys), [one for node in graph.nodes if node.op == _QUANTISE for one in graph.parents[node.key]]
    for node in waiting:
        if node.key in kept and SHARED_OPS[node.op].kind is Kind.MOVE:
            parents = [one for one in graph.parents[node.key] if one.op != _DEQUANTISE]
            waiting += [one for one in parents if one not in waiting]
            kept.update(one.key for one in parents)
    return kept


def with_patterns_whole(dialect: Dialect, graph: Graph, piece: Graph, ops: Collection[str]) -> Graph | None:
    """Widen a piece around these ops. A compiler may take an op only inside a pattern, such as the Erf of a Gelu."""
    centres = [node.key for node in piece.nodes if node.op in ops]
    if not centres:
        return None
    with_readers = graph.around(centres, 0, _PATTERN_RADIUS)
    pattern = (graph.around(centres, _PATTERN_RADIUS) | with_readers) & set(working_keys(graph))
    return cut_to(dialect, graph, _with_wrappers(graph, pattern | set(piece.keys)), expose=True)


def windows(dialect: Dialect, graph: Graph, width: int, most_ops: int | None = None) -> Iterator[Graph]:
    """Yield a few graphs that together hold every run of `width` ops, or at least its greater half.

    Each holds many windows side by side, with gaps between them, since starting a compiler costs more than an op does.
    With `most_ops`, a graph holds no more than about that many.
    """
    keys, stride = working_keys(graph), max(1, width // 2)
    period = 2 * width if width > 1 else 3
    seen: list[set[int]] = []
    for shift in range(0, period, stride):
        groups: dict[int, set[int]] = defaultdict(set)
        for position, key in enumerate(keys):
            window, place = divmod(position - shift + period, period)
            if place < width:
                groups[window * width // most_ops if most_ops else 0].add(key)
        for chosen in groups.values():
            if not any(chosen <= earlier for earlier in seen):
                seen.append(chosen)
                whole = _with_what_is_quantised(graph, _with_folds(graph, chosen))
                if piece := cut_to(dialect, graph, _with_wrappers(graph, whole), expose=True):
                    yield piece


def stored_result(dialect: Dialect, graph: Graph, node: Node) -> str:
    """Return the value that holds an op's real result, after any quantisation; or "" if it has no such result."""
    if dialect.rounds_to_integers(node):
        return node.outputs[0]
    values = trace_of(dialect, graph).values
    name = next((name for name in node.outputs if name in values and is_float(values[name])), "")
    quantised = [reader.outputs[0] for reader in graph.consumers.get(name, ()) if reader.op == _QUANTISE]
    after = [reader for value in quantised for reader in graph.consumers.get(value, ()) if reader.op == _DEQUANTISE]
    return after[0].outputs[0] if after else name


def lone_ops(dialect: Dialect, graph: Graph) -> Iterator[Graph]:
    """Yield a few graphs that together hold every op, and in which no op reads the result of another."""
    graph = with_sizes_folded(dialect, graph)
    working = set(working_keys(graph))
    groups: dict[int, list[Node]] = defaultdict(list)
    nearest: dict[int, set[int]] = {}  # for each node, the groups of the last working ops up to it
    for node in graph.nodes:
        nearest[node.key] = {group for parent in graph.parents[node.key] for group in nearest[parent.key]}
        if node.key in working:
            group = next(number for number in itertools.count() if number not in nearest[node.key])
            groups[group].append(node)
            nearest[node.key] = {group}
    for nodes in groups.values():
        results = [name for node in nodes if (name := stored_result(dialect, graph, node))]
        keys = _with_wrappers(graph, {node.key for node in nodes}) | {graph.producer[name].key for name in results}
        if results and (piece := cut_to(dialect, graph, keys)):
            yield observed(piece, results)
