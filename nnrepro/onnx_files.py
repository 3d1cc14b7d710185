"""Reads ONNX models, and walks what is nested inside them."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from nnrepro.errors import InputError
from nnrepro.files import require_content
from nnrepro.text import one_line

MOST_TEXT_DEPTH = 100
_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*|([{(])|([})])', re.DOTALL)


def parse_text(text: str) -> onnx.ModelProto:
    """Raises `ValueError` for anything but ONNX text."""
    # ONNX's parser recurses without a bound, and would take the process down with it.
    steps = (1 if found[1] else -1 if found[2] else 0 for found in _BRACKET.finditer(text))
    if max(accumulate(steps), default=0) > MOST_TEXT_DEPTH:
        raise ValueError(f"brackets nest more than {MOST_TEXT_DEPTH} deep")
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, IndexError, RuntimeError) as error:
        raise ValueError(str(error)) from error


def read_model(path: Path) -> onnx.ModelProto:
    """The model in a `.onnx` or `.onnxtxt` file. External data is checked, but stays on disk."""
    require_content(path)
    if path.suffix.lower() == ".onnxtxt":
        try:
            return parse_text(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{path} is not valid ONNX text; fix this: {one_line(error)}") from error
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path} is truncated or not an ONNX model; download or export it again") from error
    if not model.graph.output or not (model.opset_import or 0 < model.ir_version < 3):
        raise InputError(f"{path} is truncated, or has no outputs or opset; download or export it again")
    for tensor in all_tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _require_external_data(path, tensor)
    return model


def _require_external_data(path: Path, tensor: onnx.TensorProto) -> None:
    where = {entry.key: entry.value for entry in tensor.external_data}
    location = where.get("location", "")
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise InputError(f"{path}: external data {location!r} is outside the model's folder; move it there")
    data = path.parent / location
    if not data.is_file():
        raise InputError(f"{path}: its external data file {location!r} is missing; put it beside the model")
    if data.is_symlink() or data.stat().st_nlink > 1:
        raise InputError(f"{data} is a link, which ONNX refuses as external data; copy the file there")
    extent = [where.get("offset", "0"), where.get("length", "0")]
    if not all(map(str.isdecimal, extent)) or data.stat().st_size < sum(map(int, extent)):
        require_content(data)
        raise InputError(f"{data} is truncated: it ends before tensor {tensor.name!r}; download it again")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for graph in subgraphs(node):
            yield from graph.initializer


def all_names(model: onnx.ModelProto) -> set[str]:
    return {name for node in all_nodes(model) for name in (node.name, *node.input, *node.output) if name}


def count_ops(model: onnx.ModelProto) -> int:
    return sum(node.op_type != "Constant" for node in all_nodes(model))


def given_names(graph: onnx.GraphProto) -> list[str]:
    """The names of a graph's inputs and initializers."""
    return [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The graph inputs that have no initializer to fall back on."""
    given = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in given]


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """Sizes, with a name (or "") for each dynamic dimension; `None` where even the rank is unknown."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim)
