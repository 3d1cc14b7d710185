"""ONNX, as the search sees it."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import onnx.parser
import onnx.printer
from onnx import helper

from nnrepro.core.arrays import Array, raw_bytes
from nnrepro.core.files import write_npz
from nnrepro.core.fragment import Fragment
from nnrepro.forms.onnx.dialect import attributes, audit, blanking, bodies, convert, variants
from nnrepro.forms.onnx.dialect.calls import require_calls_fit, sizes_by_axis
from nnrepro.forms.onnx.dialect.inference import output_specs
from nnrepro.forms.onnx.dialect.oddities import oddities
from nnrepro.forms.onnx.dialect.opsets import converted, is_valid_at, other_definitions
from nnrepro.forms.onnx.dialect.write import (
    Place,
    Storage,
    Style,
    appending_to,
    names_of,
    ordered_sources,
    storage_of,
    strictly_inferred,
    typed_model,
    untyped_model,
)
from nnrepro.forms.onnx.fragment import OnnxFragment
from nnrepro.forms.onnx.load.contrib_ops import CONTRIB_DOMAINS, STANDARD_DOMAINS
from nnrepro.forms.onnx.load.files import all_tensors, declared_shape
from nnrepro.forms.onnx.ops import OPS
from nnrepro.forms.onnx.reference.asking import record
from nnrepro.judge.references import References
from nnrepro.load.call_files import call_file, sample_file
from nnrepro.reducer.ir.dialect import (
    AtOpset,
    Convolution,
    Dialect,
    GraphRequest,
    Knob,
    Opsets,
    Quirk,
    Spec,
    data_file,
)
from nnrepro.reducer.ir.edits import trace_of
from nnrepro.reducer.ir.graph import Fill, Graph, Node, Source, Trace
from nnrepro.reducer.ir.samples import FEW_SAMPLES, deciding_samples
from nnrepro.reducer.ir.store import INLINE_BYTES, Store
from nnrepro.runners.reference.ops import Facts

TEXT_ELEMENTS = 5_000
"""A model with more numbers in it than this is no longer text that anyone reads."""
PROTOBUF_BYTES = 1 << 30
_KNOWN_DOMAINS = STANDARD_DOMAINS | CONTRIB_DOMAINS


def forms(fragment: OnnxFragment, references: References, store: Store) -> Iterator[tuple["OnnxDialect", Graph]]:
    """Yield the model without the user's names, and then with them, in case the bug needs them.

    Each is followed by the same with its tensors stored as the user's are, which ONNX text cannot express.
    """
    model = fragment.model
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import} or {"": 1}
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    stated = {value.name: declared_shape(value) for value in (*model.graph.value_info, *model.graph.output)}
    declared = {name: shape for name, shape in stated.items() if shape is not None}
    constants = frozenset(node.output[0] for node in model.graph.node if node.op_type == "Constant")
    storage = {tensor.name: storage_of(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and [one.name for one in node.attribute] == ["value"]:
            storage[node.output[0]] = storage_of(node.attribute[0].t)
    graph = convert.to_graph(fragment, functions)
    if sum(source.array.nbytes for source in graph.sources.values()) > PROTOBUF_BYTES:
        large = {name for name, source in graph.sources.items() if source.array.nbytes > INLINE_BYTES}
        storage = {name: how for name, how in storage.items() if name not in large}
    has_tensors = next(all_tensors(model), None) is not None
    for verbatim, kept in itertools.product((False, True), (None, storage) if has_tensors else (None,)):
        style = Style(model.ir_version, opsets, functions, declared, verbatim, constants, kept)
        if graph.samples == len(fragment.calibration) > FEW_SAMPLES:
            graph = graph.with_samples(deciding_samples(OnnxDialect(style, graph, fragment, references, store), graph))
        marked = convert.marked_structural(graph, opsets, unshare=not verbatim and kept is None)
        yield OnnxDialect(style, marked, fragment, references, store), marked


def graphs(fragment: OnnxFragment, request: GraphRequest) -> Iterator[tuple["OnnxDialect", Graph]]:
    return forms(fragment, request.references, request.store)


def describe(node: Node) -> Facts:
    return OPS[node.op]


def _in_style(function: Callable[..., Any]) -> Any:
    """Make a method of a function whose first argument is the dialect's `Style`."""
    return lambda self, *arguments: function(self.style, *arguments)


class OnnxDialect(Dialect):
    inline_elements = 16
    numbers = staticmethod(attributes.numbers)
    with_numbers = _in_style(attributes.with_numbers)
    simpler_calls = _in_style(attributes.simpler_calls)
    without_operands = _in_style(attributes.without_operands)
    without_axis = _in_style(attributes.without_axis)
    attributes = _in_style(variants.attributes)
    with_attribute = _in_style(variants.with_attribute)
    with_axis = _in_style(variants.with_axis)
    oddities = staticmethod(oddities)
    private_places = _in_style(blanking.private_places)
    blanked = _in_style(blanking.blanked)

    def __init__(
        self, style: Style, whole: Graph, fragment: OnnxFragment, references: References, store: Store
    ) -> None:
        self.style, self._whole, self._references, self._store = style, whole, references, store
        self._engine, self.reference_seconds = fragment.required_engine, fragment.reference_seconds
        graph = fragment.model.graph
        self._stated = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        self._numbers = itertools.count()
        kept = {"its own names": style.verbatim, "its tensors stored as they were": style.storage is not None}
        self.name = f"the model with {' and '.join(filter(kept.get, kept))}" if any(kept.values()) else "the model"

    def _fragment(self, path: Path, model: onnx.ModelProto, graph: Graph) -> OnnxFragment:
        """Write a model. The engine that ran the first trace has to accept all later ones."""
        path.write_bytes(model.SerializeToString())
        inputs, seconds = dict(self.inputs(graph)), self.reference_seconds
        return OnnxFragment(path, model, required_engine=self._engine, inputs=inputs, reference_seconds=seconds)

    def _stored(self, array: Array) -> tuple[str, int]:
        return self._store.file(array, ".bin", lambda path: path.write_bytes(raw_bytes(array))), 0

    def _is_custom(self, node: Node) -> bool:
        return not node.call.function and node.call.proto.domain not in _KNOWN_DOMAINS

    def _runnable(self, graph: Graph) -> Graph:
        """Put made-up values in place of custom ops, which only the user's own command can run."""
        sources = dict(graph.sources)
        nodes: list[Node] = []
        for node in graph.nodes:
            if not self._is_custom(node):
                nodes.append(node)
                continue
            for name in filter(None, node.outputs):
                shape = self.style.declared.get(name)
                if shape is not None and self._stated.get(name):
                    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(self._stated[name]))
                    sizes = tuple(size if isinstance(size, int) else 1 for size in shape)
                    sources[name] = Source(Fill(1).array(sizes, dtype), True)
                elif node.inputs:  # with nothing declared, the best guess is the shape of its input
                    identity = helper.make_node("Identity", node.inputs[:1], [name])
                    nodes.append(convert.to_node(-1 - len(nodes), identity, {}))
        return replace(graph, nodes=tuple(nodes), sources=sources)

    def trace(self, graph: Graph) -> Trace:
        runnable = self._runnable(graph)
        made_up = {name: source.array for name, source in runnable.sources.items() if name not in graph.sources}
        if not runnable.nodes:
            return Trace(made_up)
        path = self._store.folder / f"trace{next(self._numbers)}.onnx"
        fragment = self._fragment(path, untyped_model(runnable, self.style, self._stored), runnable)
        try:
            self._engine, values = record(fragment, self._references)
        finally:
            path.unlink()
        names = names_of(runnable, self.style)
        return Trace(made_up | {name: values[names[name]] for name in runnable.producer if names[name] in values})

    @cached_property
    def _symbols(self) -> Mapping[str, tuple[int | str, ...]]:
        """The shapes of the whole model's values, with symbols where they follow its dynamic inputs."""
        if not any(source.dynamic for source in self._whole.sources.values()):
            return {}
        model = untyped_model(self._whole, replace(self.style, verbatim=True), lambda array: ("absent", 0))
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return {value.name: declared_shape(value) or () for value in model.graph.value_info}

    @cached_property
    def _is_strict(self) -> bool:
        model = untyped_model(self._whole, self.style, lambda array: ("absent", 0))
        try:
            strictly_inferred(model, self._whole, self.style)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return False
        return True

    def cut_source(self, name: str, source: Source, readers: Sequence[tuple[Node, int]]) -> Source:
        array = source.array
        is_small = array.size <= convert.STRUCTURAL_ELEMENTS
        if is_small and all(convert.is_structural(*reader, self.style.opsets) for reader in readers):
            source = source.in_each_call(lambda one: replace(one, structural=True))
        is_shape = source.structural or (array.dtype == np.int64 and array.ndim <= 1 and array.size <= 8)
        if is_shape and not source.later:
            return replace(source, is_input=False)
        inferred = self._symbols.get(name, ())
        symbols = []
        for axis, sizes in enumerate(sizes_by_axis(source)):
            size = inferred[axis] if len(inferred) == array.ndim else ""
            symbol = size if isinstance(size, str) else ""
            symbols.append(symbol or (f"sizes {sizes}" if len(set(sizes)) > 1 else ""))
        if source.is_input and any(symbols):
            return source.in_each_call(lambda one: replace(one, dynamic=tuple(symbols)))
        return source

    def inputs(self, graph: Graph) -> Mapping[str, Array]:
        return {name: source.array for name, source in ordered_sources(graph, self.style) if source.is_input}

    def _later_inputs(self, graph: Graph) -> tuple[dict[str, Array], ...]:
        return tuple(dict(self.inputs(graph.with_calls([position]))) for position in range(1, graph.calls))

    def _calibration(self, graph: Graph) -> tuple[dict[str, Array], ...]:
        samples = (graph.with_calls([graph.calls + sample], ()) for sample in range(graph.samples))
        return tuple(inputs for sample in samples if (inputs := dict(self.inputs(sample))))

    def _model(self, graph: Graph, place: Place | None) -> onnx.ModelProto:
        require_calls_fit(graph)
        return typed_model(graph, self.style, place, lambda: trace_of(self, graph).values, lambda: self._is_strict)

    def write(self, graph: Graph, stem: Path, store: Store) -> Fragment:
        fragment = self._fragment(stem.with_suffix(".onnx"), self._model(graph, self._stored), graph)
        return replace(fragment, later_inputs=self._later_inputs(graph), calibration=self._calibration(graph))

    def validate(self, graph: Graph, written: Fragment) -> None:
        is_known_to_run = graph.calls == 1 and (graph.trace or graph in self.traces)
        if not is_known_to_run and not any(map(self._is_custom, graph.nodes)):
            self._references.expect(written)

    def save(self, graph: Graph, folder: Path, stem: str) -> Path:
        constants = [source.array for source in graph.sources.values() if not source.is_input]
        is_huge = sum(array.nbytes for array in constants) > PROTOBUF_BYTES
        keeps_storage = self.style.storage is not None
        model = self._model(graph, appending_to(folder / f"{stem}.onnx.data") if is_huge or keeps_storage else None)
        binary = folder / f"{stem}.onnx"
        binary.write_bytes(model.SerializeToString())
        write_npz(data_file(binary), self.inputs(graph))
        for number, inputs in enumerate(self._later_inputs(graph), 2):
            write_npz(call_file(binary, number), inputs)
        for number, inputs in enumerate(self._calibration(graph), 1):
            write_npz(sample_file(binary, number), inputs)
        fits_text = not keeps_storage or all(storage_of(one) is Storage.TYPED_FIELD for one in all_tensors(model))
        text = as_text(model) if fits_text and sum(array.size for array in constants) <= TEXT_ELEMENTS else None
        if text is None:
            return binary
        binary.with_suffix(".onnxtxt").write_text(text, encoding="utf-8")
        return binary.with_suffix(".onnxtxt")

    def infer(self, node: Node, inputs: Sequence[Spec | None]) -> tuple[Node, Sequence[Spec | None]]:
        if node.op in attributes.REPEATS_KERNEL and (weight := inputs[1]):
            kernel = {("kernel_shape", axis): size for axis, size in enumerate(weight.shape[2:])}
            node = attributes.with_numbers(self.style, node, dict[Hashable, int](kernel.items()))
        proto = bodies.copied(node.call.proto)
        proto.input[:] = [str(position) if name else "" for position, name in enumerate(node.inputs[: node.call.arity])]
        proto.output[:] = [f"output{position}" if name else "" for position, name in enumerate(node.outputs)]
        return node, output_specs(proto, inputs, self.style.opsets)

    def number_name(self, node: Node, place: Hashable) -> str:
        assert isinstance(place, tuple)
        name, index = place
        return str(name) if index is None else f"{name}[{index}]"

    def rounds_to_integers(self, node: Node) -> bool:
        return node.op == "QuantizeLinear"

    def op_name(self, node: Node) -> str:
        return "Function" if node.call.function else node.op

    def operand_name(self, node: Node, position: int) -> str:
        schema = convert.schema_for(node.call.proto, self.style.opsets)
        if schema and position < len(schema.inputs) and node.op != "Concat":  # all of its inputs have one name
            return schema.inputs[position].name
        return f"input {position}"

    def convolution(self, node: Node) -> Convolution | None:
        if node.op != "Conv":
            return None
        groups = Knob("attribute", node.key, ("group", None))
        return Convolution(groups if groups.place in self.numbers(node) else None)

    def reshape_target(self, graph: Graph, node: Node) -> Sequence[Knob]:
        target = graph.sources.get(node.inputs[1]) if node.op == "Reshape" and len(node.inputs) > 1 else None
        return [Knob("item", node.inputs[1], index) for index in range(target.array.size)] if target else []

    def plain_ops(self, node: Node, operand: str) -> Sequence[Node]:
        protos = [helper.make_node(op, [operand], node.outputs) for op in convert.PLAIN_OPS]
        origin = f"in place of {node.op} {node.origin}"
        return [replace(convert.to_node(node.key, proto, {}), origin=origin) for proto in protos]

    def rewrites(self, graph: Graph, node: Node) -> Iterator[Graph]:
        return bodies.rewrites(self, self.style, graph, node)

    def quirks(self, graph: Graph, node: Node) -> Iterator[Quirk]:
        if copied := variants.with_results_copied(self.style, graph, node):
            unusual = "a value that the body only passes through"
            yield Quirk("a result of its body", unusual, "an Identity of that value", self, copied)
        for position, opset, shorter in variants.without_empty_operands(self.style, graph, node):
            is_own = opset == self.style.opsets.get("", 1)
            dialect = self if is_own else self._at_opset(opset, shorter)
            also = "" if is_own else f"opset {opset}, which allows that"
            yield Quirk(self.operand_name(node, position), "an empty tensor", "left out", dialect, shorter, also)

    def _at_opset(self, opset: int, graph: Graph) -> "OnnxDialect":
        """Return a dialect that writes the same text, but for the number of the opset."""
        other = copy.copy(self)
        other.style = replace(self.style, opsets={**self.style.opsets, "": opset})
        other._whole, other.traces = graph, WeakKeyDictionary()
        return other

    def opsets(self, graph: Graph) -> Opsets:
        own = self.style.opsets.get("", 1)
        fragment = self.write(graph, self._store.folder / "opsets", self._store)
        assert isinstance(fragment, OnnxFragment)

        def convert(opset: int) -> AtOpset | None:
            if is_valid_at(fragment.model, opset):
                return AtOpset(self._at_opset(opset, graph), graph, is_same_text=True)
            model = converted(fragment.model, opset)
            found = forms(replace(fragment, model=model), self._references, self._store) if model else ()
            alike = (one for one in found if one[0].name == self.name)  # with the same things kept
            return next((AtOpset(*one, is_same_text=False) for one in alike), None)

        return Opsets(own, *other_definitions(fragment.model, own), convert)

    def private_data(self, saved: Path, graph: Graph) -> Iterator[str]:
        return audit.private_data(saved.with_suffix(".onnx"), graph)


def _comparable(model: onnx.ModelProto) -> tuple[str, list[bytes]]:
    """Text keeps numbers in other fields than `raw_data`, so tensors are compared by value."""
    return onnx.printer.to_text(model), [bytes(raw_bytes(onnx.numpy_helper.to_array(t))) for t in all_tensors(model)]


def as_text(model: onnx.ModelProto) -> str | None:
    """Return the model as ONNX text, if that parses back to the same model."""
    try:
        text = onnx.printer.to_text(model)
        return text + "\n" if _comparable(onnx.parser.parse_model(text)) == _comparable(model) else None
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError, TypeError):
        return None
