"""From the reducer's graph to an ONNX model that holds none of the user's names or notes."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from nnrepro.compare import Array
from nnrepro.onnx_files import declared_shape, given_names, nested_nodes, subgraphs
from nnrepro.reducer.graph import Graph, Source
from nnrepro.reducer.onnx.convert import Call, Functions, function_of
from nnrepro.reducer.store import INLINE_BYTES, raw_bytes
from nnrepro.runners.references import Invalid

Place = Callable[[Array], tuple[str, int]]
"""Stores a large tensor, and returns its file and offset."""


@dataclass(frozen=True)
class Style:
    """What the written model takes over from the user's."""

    ir_version: int
    opsets: Mapping[str, int]
    functions: Functions
    declared: Mapping[str, tuple[int | str, ...]]
    """The shapes that the user's model states for computed values."""
    verbatim: bool = False
    """Keep names, and `Constant` nodes, for a bug that needs them."""
    constant_nodes: frozenset[str] = field(default_factory=frozenset)


def element_type(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


def names_of(graph: Graph, style: Style) -> dict[str, str]:
    """Every name has a digit, so that signatures mask it."""
    if style.verbatim:
        return {name: name for name in ("", *graph.sources, *graph.producer)}
    names, counters = {"": ""}, {prefix: itertools.count() for prefix in "xwkty"}
    outputs = set(graph.outputs)
    for name in itertools.chain(*((*node.inputs, *node.outputs) for node in graph.nodes), graph.sources):
        if name not in names:
            source = graph.sources.get(name)
            if source:
                prefix = "x" if source.is_input else "k" if source.structural else "w"
            else:
                prefix = "y" if name in outputs else "t"
            names[name] = f"{prefix}{next(counters[prefix])}"
    return names


def ordered_sources(graph: Graph, style: Style) -> list[tuple[str, Source]]:
    return [(new, graph.sources[old]) for old, new in names_of(graph, style).items() if old in graph.sources]


def rename(
    nodes: Iterable[onnx.NodeProto], names: Mapping[str, str], fresh: Iterator[str] | None = None
) -> dict[str, str]:
    """Rename what these nodes read, in place; with `fresh`, also what they define. Returns all the names."""
    scope = dict(names)

    def define(old: str) -> str:
        if old:
            scope[old] = next(fresh) if fresh else old
        return scope.get(old, old)

    for node in nodes:
        node.input[:] = [scope.get(name, name) for name in node.input]
        for graph in subgraphs(node):
            own = {name: next(fresh) if fresh else name for name in given_names(graph)}
            inner = rename(graph.node, scope | own, fresh)
            for value in (*graph.input, *graph.output, *graph.value_info):
                value.name = inner.get(value.name, value.name)
            for tensor in graph.initializer:
                tensor.name = inner[tensor.name]
        node.output[:] = [define(name) for name in node.output]
    return scope


def _strip(nodes: Iterable[onnx.NodeProto], keep_names: bool = False) -> None:
    for node in nested_nodes(nodes):
        if not keep_names:
            node.ClearField("name")
        for name in ("doc_string", "metadata_props", "device_configurations"):
            node.ClearField(name)
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
            if attribute.HasField("t"):
                for name in ("name", "doc_string", "metadata_props"):
                    attribute.t.ClearField(name)
        for graph in subgraphs(node):
            graph.name = "body"
            graph.ClearField("value_info")
            for part in (graph, *graph.input, *graph.output, *graph.initializer):
                part.ClearField("doc_string")
                part.ClearField("metadata_props")
            for value in (*graph.input, *graph.output):
                for dim in value.type.tensor_type.shape.dim:
                    dim.ClearField("dim_param")


def _add_functions(model: onnx.ModelProto, calls: list[tuple[onnx.NodeProto, Call]], style: Style) -> None:
    """Add the functions in use. Each call site may have its own, reduced, body."""
    written: dict[int, onnx.FunctionProto] = {}

    def link(node: onnx.NodeProto, body: onnx.FunctionProto | None) -> None:
        if body is None:
            return
        if id(body) not in written:
            copy = written[id(body)] = onnx.FunctionProto()
            copy.CopyFrom(body)
            if style.verbatim:
                taken = sum(other.name.startswith(body.name) for other in written.values()) - 1
                copy.name += str(taken or "")
            else:
                copy.domain, copy.name = "local", f"Function{len(written)}"
                for name in ("doc_string", "overload", "metadata_props", "value_info"):
                    copy.ClearField(name)
                fresh = (f"v{number}" for number in itertools.count())
                names = rename(copy.node, {name: next(fresh) for name in copy.input}, fresh)
                copy.input[:], copy.output[:] = ([names[n] for n in side] for side in (copy.input, copy.output))
                _strip(copy.node)
            for inner in nested_nodes(copy.node):
                link(inner, function_of(inner, style.functions))
            _import_opsets(copy, nested_nodes(copy.node), {o.domain: o.version for o in body.opset_import})
        node.domain, node.op_type = written[id(body)].domain, written[id(body)].name
        if not style.verbatim:
            node.ClearField("overload")

    for node, call in calls:
        for inner in nested_nodes([node]):
            link(inner, call.function if inner is node else function_of(inner, style.functions))
    model.functions.extend(reversed(written.values()))


def _import_opsets(
    target: onnx.ModelProto | onnx.FunctionProto, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]
) -> None:
    domains = sorted({node.domain for node in nodes} | ({""} & opsets.keys()))
    target.ClearField("opset_import")
    target.opset_import.extend(helper.make_opsetid(domain, opsets.get(domain, 1)) for domain in domains)


def _tensor(name: str, array: Array, place: Place | None) -> onnx.TensorProto:
    is_packed = any(mark in array.dtype.name for mark in ("int4", "int2", "float4", "float6"))
    if place is None or array.nbytes <= INLINE_BYTES or array.dtype.kind == "O" or is_packed:
        return numpy_helper.from_array(array, name)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in zip(("location", "offset", "length"), (*place(array), array.nbytes), strict=True):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def untyped_model(graph: Graph, style: Style, place: Place | None) -> onnx.ModelProto:
    """The model, with nothing stated about its outputs but their names."""
    names = names_of(graph, style)
    model = onnx.ModelProto(ir_version=max(style.ir_version, 4))
    model.graph.name = "main"
    symbols: dict[str, str] = {}
    for name, source in ordered_sources(graph, style):
        if source.is_input:
            dynamic = source.dynamic or ("",) * source.array.ndim
            shape: list[int | str] = [
                (symbol if style.verbatim else symbols.setdefault(symbol, f"n{len(symbols)}")) if symbol else size
                for symbol, size in zip(dynamic, source.array.shape, strict=True)
            ]
            model.graph.input.append(helper.make_tensor_value_info(name, element_type(source.array), shape))
        elif style.verbatim and name in style.constant_nodes:
            model.graph.node.append(helper.make_node("Constant", [], [name], value=_tensor(name, source.array, None)))
        else:
            model.graph.initializer.append(_tensor(name, source.array, place))
    fresh = None if style.verbatim else (f"v{number}" for number in itertools.count())
    calls = []
    for node in graph.nodes:
        call: Call = node.call
        proto = model.graph.node.add()
        proto.CopyFrom(call.proto)
        if call.captured or node.ops > 1 or next(subgraphs(proto), None):
            outer = [names[name] for name in node.inputs[call.arity :]]
            rename([proto], dict(zip(call.captured, outer, strict=True)), fresh)
        proto.input[:] = [names[name] for name in node.inputs[: call.arity]]
        proto.output[:] = [names[name] for name in node.outputs]
        calls.append((proto, call))
    if style.functions:
        _add_functions(model, calls, style)
    _strip(model.graph.node, keep_names=style.verbatim)
    everywhere = itertools.chain(model.graph.node, *(function.node for function in model.functions))
    _import_opsets(model, nested_nodes(everywhere), style.opsets)
    model.graph.output.extend(onnx.ValueInfoProto(name=names[name]) for name in dict.fromkeys(graph.outputs))
    return model


def typed_model(
    graph: Graph,
    style: Style,
    place: Place | None,
    values: Callable[[], Mapping[str, Array]],
    is_strict: Callable[[], bool],
) -> onnx.ModelProto:
    """The whole model. `values` runs the graph, and is called only where inference falls short.

    `is_strict` says whether the user's model passes strict inference; this one then has to.
    """
    model, names = untyped_model(graph, style, place), names_of(graph, style)
    try:
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        # References overlook some contradictions, such as a body that declares other shapes than it gets.
        if is_strict():
            raise Invalid(str(error)) from error
        inferred = model.graph
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {
        value.name: value
        for value in (*inferred.output, *inferred.value_info, *inferred.input)
        if value.HasField("type")
    }
    symbols = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim}

    def stated(name: str) -> onnx.ValueInfoProto | None:
        """A type for `name`, if the user's model or a run says more than inference."""
        known = types.get(names[name])
        if known and known.type.WhichOneof("value") != "tensor_type":
            return None
        shape, declared = declared_shape(known) if known else None, style.declared.get(name, ())
        hinted = [isinstance(size, int) for size in declared]
        if shape is not None and not any(
            h and isinstance(s, str) and s not in symbols for h, s in zip(hinted, shape, strict=False)
        ):
            return None
        if (shape is None and not declared and name not in graph.outputs) or (array := values().get(name)) is None:
            return None
        shape = shape if shape is not None and len(shape) == array.ndim else ("",) * array.ndim
        hinted = hinted if len(hinted) == array.ndim else [False] * array.ndim
        sizes = [
            s if s in symbols - {""} else n if h or s == n else None
            for s, n, h in zip(shape, array.shape, hinted, strict=True)
        ]
        return helper.make_tensor_value_info(names[name], element_type(array), sizes)

    for name, output in zip(dict.fromkeys(graph.outputs), model.graph.output, strict=True):
        output.CopyFrom(stated(name) or types.get(output.name, output))
        for dim in output.type.tensor_type.shape.dim:
            if dim.HasField("dim_param") and dim.dim_param not in symbols:
                dim.ClearField("dim_param")
    outputs = set(graph.outputs)
    inner = (stated(name) for name in graph.producer if name in style.declared and name not in outputs)
    model.graph.value_info.extend(filter(None, inner))
    return model


def appending_to(path: Path) -> Place:
    def place(array: Array) -> tuple[str, int]:
        with path.open("ab") as file:
            offset = file.tell()
            file.write(raw_bytes(array))
        return path.name, offset

    return place
