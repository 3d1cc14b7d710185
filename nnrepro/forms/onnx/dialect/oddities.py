"""Names the rare relations between an op's numbers. A need is about one property, and so cannot tell of them."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import helper

from nnrepro.core.arrays import Array
from nnrepro.reducer.ir.graph import Node


def _of_a_window(node: Node, operands: Sequence[Array | None]) -> Iterator[str]:
    given = {one.name: helper.get_attribute_value(one) for one in node.call.proto.attribute}
    weights = [array.shape[2:] for array in operands[1:2] if array is not None]
    kernel = np.array(given.get("kernel_shape") or weights[0])
    spans = (kernel - 1) * given.get("dilations", 1) + 1
    begins, ends = np.reshape(given.get("pads", [0] * 2 * len(kernel)), (2, -1))
    if (np.maximum(begins, ends) >= spans).any():
        yield "its padding is as wide as its kernel"
    if (begins != ends).any():
        yield "its two sides have other paddings"
    if (given.get("strides", 1) > spans).any():
        yield "its stride is longer than its kernel"


def _of_a_resize(operands: Sequence[Array | None], old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[str]:
    if len(old) > 2 and old[:2] != new[:2]:
        yield "it resizes the batch or the channels"
    scales = next((one for one in operands[2:3] or operands[1:2] if one is not None and one.size == len(old)), None)
    if scales is not None and not np.allclose(scales * old, new):
        yield "its scale does not give a whole size"


def oddities(node: Node, operands: Sequence[Array | None], result: Array | None) -> Iterator[str]:
    if node.op in ("Conv", "ConvTranspose", "AveragePool", "MaxPool"):
        yield from _of_a_window(node, operands)
    elif node.op == "Resize" and operands[0] is not None and result is not None:
        yield from _of_a_resize(operands, operands[0].shape, result.shape)
    elif node.op.startswith(("Gather", "Scatter")) and operands[1] is not None and (operands[1] < 0).any():
        yield "some of its indices count from the end"
    elif node.op == "Pad" and any(node.inputs[3:]):
        yield "it lists the axes that it pads"
