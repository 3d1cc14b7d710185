"""Walks an ONNX graph through a `Simulation`."""

import copy
import functools
import os
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from nnrepro.forms.onnx.load.files import nested_nodes
from nnrepro.forms.onnx.reference.calls import Method, NodeCall, dtype_name
from nnrepro.forms.onnx.reference.engines import Engines, operand_names
from nnrepro.runners.reference.arithmetic import Arithmetic
from nnrepro.runners.reference.measuring import measured
from nnrepro.runners.reference.simulation import Simulation
from nnrepro.runners.reference.values import Value
from nnrepro.runners.worker.jobs import flatten

_QUANTISED_OPS = ("Dequantize", "QLinear", "QGemm", "Integer")


class _Walk:
    def __init__(self, model: onnx.ModelProto, folder: str, simulation: Simulation, method: Method) -> None:
        self._folder, self._simulation, self._method = folder, simulation, method
        self._engines = Engines(model, threads=1 if method.is_small else 0)  # 0 is as many as there are cores
        nodes = nested_nodes(model.graph.node)
        self._dequantised = {node.input[0] for node in nodes if node.op_type == "DequantizeLinear"}
        self.disputes: list[dict[str, Any]] = []
        self.unchecked: set[str] = set()
        """The ops that only ONNX Runtime could compute."""

    def _weight(self, tensor: onnx.TensorProto, name: str) -> Value:
        # Loading external data writes it into the tensor, where it would stay to the end.
        loadable = copy.deepcopy(tensor) if tensor.external_data else tensor
        return self._simulation.source(numpy_helper.to_array(loadable, self._folder), True, name)

    def graph(self, graph: onnx.GraphProto, outer: dict[str, Value]) -> list[Value]:
        """Return the graph's outputs. A value is held only until its last reader has run."""
        values = dict(outer)
        weights = {tensor.name: tensor for tensor in graph.initializer}
        readers = Counter(name for node in graph.node for name in operand_names(node))
        readers.update(output.name for output in graph.output)

        def read(name: str) -> Value:
            if name not in values:
                values[name] = self._weight(weights[name], name)
            readers[name] -= 1
            return values[name] if readers[name] else values.pop(name)

        for node in _in_order(graph, {*outer, *weights}):
            names = operand_names(node)
            results = self._node(node, names, [read(name) for name in names])
            values.update(zip(filter(None, node.output), results, strict=True))
        return [read(output.name) for output in graph.output]

    def _node(self, node: onnx.NodeProto, names: list[str], operands: list[Value]) -> list[Value]:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            return [self._weight(attributes["value"].t, node.output[0])]
        if node.op_type == "If":
            results = self.graph(
                attributes["then_branch" if operands[0].truth.all() else "else_branch"].g,
                dict(zip(names, operands, strict=True)),
            )
            is_decided = all(np.array_equal(run, operands[0].truth) for run in operands[0].runs or ())
            return results if is_decided else [replace(result, shape_slack=1 << 30) for result in results]
        call = NodeCall(node, operands, self._engines, self._simulation.arithmetic, self._method)
        op, voices = call.op(not self._dequantised.isdisjoint(node.output)), call.voices
        results = self._simulation.apply(op, operands)
        if voices.dispute:
            self.disputes.append({"node": op.label, **voices.dispute})
        if not voices.is_checked:
            self.unchecked.add(node.op_type)
        return results


def _in_order(graph: onnx.GraphProto, given: set[str]) -> list[onnx.NodeProto]:
    """Return the nodes so that each follows those it reads. ONNX Runtime takes files in which they do not."""
    known, waiting, ordered = set(given), list(graph.node), []
    while waiting:
        later = []
        for node in waiting:
            if known.issuperset(operand_names(node)):
                ordered.append(node)
                known.update(node.output)
            else:
                later.append(node)
        if len(later) == len(waiting):
            raise ValueError(f"nothing computes an input of {later[0].op_type}")
        waiting = later
    return ordered


def _make_dense(model: onnx.ModelProto, folder: str) -> None:
    for sparse in model.graph.sparse_initializer:
        values, indices = (numpy_helper.to_array(tensor, folder) for tensor in (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = values
        model.graph.initializer.append(numpy_helper.from_array(dense, sparse.values.name))


def _tensors(value: Value) -> list[Value]:
    """Split a sequence or a map into tensors, as `flatten` does with a compiler's outputs."""
    if isinstance(value.truth, np.ndarray):
        return [value]
    runs = [flatten(run) for run in value.runs or ()]
    parts = []
    for position, truth in enumerate(flatten(value.truth)):
        own_runs = [run[position] for run in runs] or None
        parts.append(replace(value, truth=truth, runs=own_runs, extremes=None))
    return parts


def _dtype_of(value: Value, declared: onnx.TypeProto) -> str:
    code = declared.tensor_type.elem_type or declared.sequence_type.elem_type.tensor_type.elem_type
    if code:
        return dtype_name(code)
    is_plain_float = (
        value.storage and value.truth.dtype.kind == "f" and not declared.sequence_type.elem_type.HasField("map_type")
    )
    return value.storage if is_plain_float else str(value.truth.dtype.name)


def measure(
    path: str,
    inputs: dict[str, Any],
    arithmetic: dict[str, Any],
    runs: int,
    lossy: dict[str, Any] | None = None,
    first_inputs: dict[str, Any] | None = None,
    **how: bool,
) -> dict[str, Any]:
    """The job that gives each output's truth and bounds, and says on which nodes the references differ."""
    model, folder = onnx.load(path, format="protobuf", load_external_data=False), os.path.dirname(path)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    _make_dense(model, folder)
    rules = Arithmetic.of(arithmetic)
    is_quantised = any(word in node.op_type for node in nested_nodes(model.graph.node) for word in _QUANTISED_OPS)
    if rules.quantises and is_quantised and not rules.is_reported:
        rules = replace(rules, precision="float16")  # a runner that does not say is taken to keep the model's scales

    def walk(inputs: dict[str, Any], simulation: Simulation) -> dict[str, Any]:
        walker = _Walk(model, folder, simulation, Method(**how))
        given = {name: simulation.source(array, False, name) for name, array in inputs.items()}
        outputs = [
            simulation.expectation(tensor, _dtype_of(tensor, declared.type))
            for result, declared in zip(walker.graph(model.graph, given), model.graph.output, strict=True)
            for tensor in _tensors(result)
        ]
        return {"outputs": outputs, "disputes": walker.disputes, "unchecked": sorted(walker.unchecked)}

    calibrate = functools.partial(walk, first_inputs) if first_inputs else None
    return measured(functools.partial(walk, inputs), rules, runs, lossy, calibrate)
