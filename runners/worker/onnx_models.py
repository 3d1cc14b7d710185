"""Fits an ONNX model and its results to what compilers for NPUs take and give. It runs in the worker."""

from __future__ import annotations

from typing import Any


def with_fixed_shapes(path: str, inputs: dict[str, Any]) -> Any:
    """Load the model with its dynamic dimensions set to those of the inputs, as an NPU needs."""
    import onnx

    model = onnx.load(path)
    for port in model.graph.input:
        if port.name in inputs:
            shape = onnx.helper.make_tensor_type_proto(0, inputs[port.name].shape).tensor_type.shape
            port.type.tensor_type.shape.CopyFrom(shape)
    return model


def is_quantised(model: Any) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in model.graph.node)
