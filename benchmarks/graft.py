"""Buries a small failing ONNX model in the middle of a whole one, as a user would meet it.

The case reads its float inputs from a tensor of the host, and its result is added back to it.
"""

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper, version_converter


def graft(case, case_inputs, host, position=0.5):
    opset = max(model.opset_import[0].version for model in (case, host))
    case, host = (
        model if model.opset_import[0].version == opset else version_converter.convert_version(model, opset)
        for model in (case, host)
    )
    case, graph, added = compose.add_prefix(case, "b_").graph, host.graph, []

    def emit(op_type, *inputs, output=None, **attributes):
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                graph.initializer.append(numpy_helper.from_array(value, f"k_{len(graph.initializer)}"))
                value = graph.initializer[-1].name
            names.append(value)
        added.append(helper.make_node(op_type, names, [output or f"t_{len(added)}"], **attributes))
        return added[-1].output[0]

    at = next(i for i in range(int(len(graph.node) * position), len(graph.node)) if graph.node[i].op_type == "Conv")
    joined, graph.node[at].output[0] = graph.node[at].output[0], "tapped"
    flat, offset, inputs = emit("Reshape", "tapped", np.array([-1])), 0, {}
    for declared, value in zip(case.input, case_inputs.values(), strict=True):
        if value.dtype.kind != "f":
            graph.input.append(declared)
            inputs[declared.name] = value
            continue
        part = emit("Slice", flat, np.array([offset]), np.array([offset + value.size]))
        if value.dtype != np.float32:
            part = emit("Cast", part, to=declared.type.tensor_type.elem_type)
        emit("Add", emit("Tanh", emit("Reshape", part, np.array(value.shape))), value, output=declared.name)
        offset += value.size
    added += case.node
    graph.initializer.extend(case.initializer)
    result = emit("Cast", case.output[0].name, to=TensorProto.FLOAT)
    emit("Add", "tapped", emit("ReduceMean", emit("Sin", result), keepdims=0), output=joined)

    nodes = [*graph.node[: at + 1], *added, *graph.node[at + 1 :]]
    graph.ClearField("node")
    graph.node.extend(nodes)
    image = graph.input[0]
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    inputs[image.name] = np.random.default_rng(0).random(shape, np.float32)
    onnx.checker.check_model(host, full_check=True)
    return host, inputs
