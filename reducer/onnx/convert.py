"""From ONNX protos to the reducer's graph."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

from nnrepro.compare import Array
from nnrepro.fragment import OnnxFragment
from nnrepro.onnx_files import all_tensors, declared_shape, fed_inputs, given_names, nested_nodes, subgraphs
from nnrepro.reducer.graph import Graph, Node, Source, magnitude

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]

_STRUCTURAL_INPUTS = {
    *("axes", "axis", "block_shape", "delta", "depth", "dft_length", "ends", "frame_length", "frame_step"),
    *("image_shape", "K", "k", "limit", "M", "output_shape", "pads", "repeats", "roi", "scales", "shape"),
    *("size", "sizes", "split", "start", "starts", "steps", "tiles", "training_mode"),
}
PLAIN_OPS = ("Relu", "Neg")


@dataclass(frozen=True, eq=False)
class Call:
    """A node's op and attributes. `Node.inputs` holds its `arity` own inputs, then those in `captured`."""

    proto: onnx.NodeProto
    arity: int
    captured: tuple[str, ...] = ()
    """The outer values that its subgraphs read, by the names that they use."""
    function: onnx.FunctionProto | None = None


def free_names(nodes: Iterable[onnx.NodeProto], bound: Iterable[str] = ()) -> list[str]:
    """What these nodes read, and neither they nor `bound` define."""
    defined, free = {"", *bound}, {}
    for node in nodes:
        free.update(dict.fromkeys(name for name in (*node.input, *captured_by(node)) if name not in defined))
        defined.update(node.output)
    return list(free)


def captured_by(node: onnx.NodeProto) -> list[str]:
    found: list[str] = []
    for graph in subgraphs(node):
        returned = onnx.NodeProto(input=[value.name for value in graph.output])
        found += free_names([*graph.node, returned], given_names(graph))
    return list(dict.fromkeys(found))


def function_of(proto: onnx.NodeProto, functions: Functions) -> onnx.FunctionProto | None:
    return functions.get((proto.domain, proto.op_type, proto.overload)) if functions else None


def _ops(nodes: Iterable[onnx.NodeProto], functions: Functions) -> int:
    return sum(
        (node.op_type != "Constant") + (_ops(body.node, functions) if (body := function_of(node, functions)) else 0)
        for node in nested_nodes(nodes)
    )


def blank_like(array: Array) -> Array:
    """Values that say nothing. Strings are often keys, so they differ."""
    if array.dtype.kind == "O":
        return np.arange(array.size).astype(str).astype(object).reshape(array.shape)
    return np.ones_like(array)


def inner_data(call: Call) -> Iterator[onnx.TensorProto]:
    """The tensors inside a node's attributes and bodies that may be the user's own numbers."""
    for inner in nested_nodes([call.proto, *(call.function.node if call.function else ())]):
        tensors = [attribute.t for attribute in inner.attribute if attribute.HasField("t")]
        for tensor in tensors + [tensor for body in subgraphs(inner) for tensor in body.initializer]:
            array = numpy_helper.to_array(tensor)
            is_structural = array.dtype == np.int64 and array.size <= 8
            if not is_structural and not ((array == 0) | (array == blank_like(array))).all():
                yield tensor


def with_call(node: Node, call: Call, functions: Functions) -> Node:
    """`node` with this call, and its size worked out again."""
    proto = call.proto
    inner = [inner for graph in subgraphs(proto) for inner in graph.node]
    inner += call.function.node if call.function else []
    complexity = float(proto.op_type not in PLAIN_OPS) + sum(map(bool, node.inputs)) + len(node.outputs)
    for attribute in proto.attribute:
        complexity += 1 + sum(map(magnitude, attribute.ints)) + magnitude(attribute.i)
    complexity += sum(len(graph.input) + len(graph.output) for graph in subgraphs(proto))
    # Classical ML operators keep their weights in lists of floats, and a nested function may hold any.
    opaque = any(len(a.floats) > 4 for n in nested_nodes([proto, *inner]) for a in n.attribute)
    opaque |= any(function_of(n, functions) for n in nested_nodes(inner))
    holds_data = opaque or next(inner_data(call), None) is not None
    ops = 1 + _ops(inner, functions)
    return replace(
        node, op=proto.op_type, call=call, ops=ops, complexity=complexity + holds_data, holds_data=holds_data
    )


def to_node(key: int, proto: onnx.NodeProto, functions: Functions) -> Node:
    call = Call(proto, len(proto.input), tuple(captured_by(proto)), function_of(proto, functions))
    inputs = (*proto.input, *call.captured)
    node = Node(
        key, proto.op_type, inputs, tuple(proto.output), call, origin=proto.name or next(iter(proto.output), "")
    )
    return with_call(node, call, functions)


@cache
def schema_of(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def is_structural(node: Node, position: int, opsets: Mapping[str, int]) -> bool:
    proto = node.call.proto
    schema = schema_of(proto.op_type, proto.domain, opsets.get(proto.domain, 1))
    if schema is None or position >= min(len(schema.inputs), node.call.arity):
        return False
    return proto.op_type == "ConstantOfShape" or schema.inputs[position].name in _STRUCTURAL_INPUTS


def to_array(tensor: onnx.TensorProto, folder: str) -> Array:
    """External data is mapped, not read."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    import onnx_ir

    return onnx_ir.serde.deserialize_tensor(tensor, folder).numpy()


def constant_of(proto: onnx.NodeProto, folder: str = "") -> Array | None:
    if proto.op_type != "Constant" or len(proto.attribute) != 1 or proto.attribute[0].ref_attr_name:
        return None
    attribute = proto.attribute[0]
    if attribute.name == "value":
        return to_array(attribute.t, folder)
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(attribute.name.rstrip("s"))
    return None if dtype is None else np.array(onnx.helper.get_attribute_value(attribute), dtype)


def split_constants(
    protos: Iterable[onnx.NodeProto], keys: Iterator[int], functions: Functions, folder: str = ""
) -> tuple[list[Node], dict[str, Source]]:
    """Nodes, with those that are `Constant` as sources."""
    nodes, sources = [], {}
    for proto in protos:
        if (array := constant_of(proto, folder)) is not None:
            sources[proto.output[0]] = Source(array, is_input=False)
        else:
            nodes.append(to_node(next(keys), proto, functions))
    return nodes, sources


def marked_structural(graph: Graph, opsets: Mapping[str, int], unshare: bool) -> Graph:
    """With shapes, axes and the like marked. With `unshare` each reader gets its own copy, free to change."""
    sources, nodes = dict(graph.sources), []
    as_data = set(graph.outputs)
    for node in graph.nodes:
        inputs = list(node.inputs)
        for position, name in enumerate(inputs):
            source = graph.sources.get(name)
            if source and source.array.size <= 64 and is_structural(node, position, opsets):
                if unshare and not source.is_input and len(graph.consumers[name]) > 1:
                    inputs[position] = f"{name}@{node.key}.{position}"
                sources[inputs[position]] = replace(source, structural=True)
            else:
                as_data.add(name)
        nodes.append(replace(node, inputs=tuple(inputs)) if tuple(inputs) != node.inputs else node)
    read = as_data.union(*(node.inputs for node in nodes))
    sources = {n: graph.sources[n] if n in as_data else s for n, s in sources.items() if n in read or s.is_input}
    return replace(graph, nodes=tuple(nodes), sources=sources)


def _in_order(model: onnx.ModelProto) -> Iterable[onnx.NodeProto]:
    """ONNX demands sorted nodes, but ONNX Runtime does not, so some models are not."""
    if not free_names(model.graph.node, given_names(model.graph)):
        return model.graph.node
    import onnx_ir

    unsorted = onnx_ir.serde.deserialize_graph(model.graph)
    unsorted.sort()
    return onnx_ir.serde.serialize_graph(unsorted).node


def to_graph(fragment: OnnxFragment, functions: Functions) -> Graph:
    model, folder = fragment.model, os.fspath(fragment.path.absolute().parent)
    sources = {}
    for value in fed_inputs(model):
        shape = declared_shape(value) or ("",) * fragment.inputs[value.name].ndim
        symbols = tuple(
            (size or f"{value.name}.{axis}") if isinstance(size, str) else "" for axis, size in enumerate(shape)
        )
        sources[value.name] = Source(fragment.inputs[value.name], True, dynamic=symbols if any(symbols) else ())
    sources |= {tensor.name: Source(to_array(tensor, folder), False) for tensor in model.graph.initializer}
    for sparse in model.graph.sparse_initializer:
        values, indices = to_array(sparse.values, folder), to_array(sparse.indices, folder)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
        sources[sparse.values.name] = Source(dense, False)
    for tensor in itertools.islice(all_tensors(model), len(model.graph.initializer), None):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:  # inside a node, where it has to travel with it
            tensor.CopyFrom(numpy_helper.from_array(to_array(tensor, folder), tensor.name))
    nodes, constants = split_constants(_in_order(model), itertools.count(), functions, folder)
    return Graph(tuple(nodes), sources | constants, tuple(output.name for output in model.graph.output))
