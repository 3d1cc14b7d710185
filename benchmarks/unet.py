"""Writes the demo's network, a U-Net of 20 ops with random weights: `python benchmarks/unet.py FILE.onnx`.

Its image has odd sides, so the decoder resizes by a factor that is not a whole number.
"""

import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
unet (float[1,3,23,27] image) => (float[1,2,23,27] mask) <int64[4] size = {1,16,23,27}> {
    c1 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (image, w1)
    r1 = Relu (c1)
    c2 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (r1, w2)
    skip = Relu (c2)
    pooled = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1], strides = [2,2]> (skip)
    c3 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (pooled, w3)
    r3 = Relu (c3)
    c4 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (r3, w4)
    r4 = Relu (c4)
    c5 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (r4, w5)
    residual = Add (c5, r3)
    r5 = Relu (residual)
    resized = Resize <mode = "nearest"> (r5, , , size)
    joined = Concat <axis = 1> (resized, skip)
    c6 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (joined, w6)
    r6 = Relu (c6)
    c7 = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (r6, w7)
    r7 = Relu (c7)
    scores = Conv <kernel_shape = [3,3], pads = [1,1,1,1]> (r7, w8)
    mask = Sigmoid (scores)
}
"""
CHANNELS = [(3, 8), (8, 8), (8, 16), (16, 16), (16, 16), (24, 8), (8, 8), (8, 2)]
"""These are the input and output channels of each convolution."""


def unet():
    model = onnx.parser.parse_model(GRAPH)
    random = np.random.RandomState(0)
    for number, (inputs, outputs) in enumerate(CHANNELS, 1):
        weights = random.standard_normal((outputs, inputs, 3, 3)) * np.sqrt(2 / (9 * inputs))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), f"w{number}"))
    return model


if __name__ == "__main__":
    onnx.save(unet(), sys.argv[1])
