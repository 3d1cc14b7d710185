"""Which models run, in which dtypes and on which compilers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from verdict_cases import onnx_models as graphs

SINGLE = ("float32",)
HALF = ("float32", "float16")
FLOATS = ("float32", "float16", "bfloat16")
INT8 = ("int8",)
INTEGERS = ("integers",)


@dataclass(frozen=True)
class Model:
    source: Callable | str
    """A function of `onnx_models`, or the name of a class of `torch_models`."""
    dtypes: tuple[str, ...]
    also: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The slower compilers that it runs on, each with its dtypes."""
    kernels: tuple[str, ...] = ()
    """The kernels to plant faults in: an op and its weight's shape for ONNX, and the shape alone for PyTorch."""
    cancels: bool = False
    """Whether honest errors far exceed the dtype's spacing, so that a small change is no fault."""
    has_free_order: bool = False

    @property
    def is_torch(self):
        return isinstance(self.source, str)

    @property
    def name(self):
        return self.source if self.is_torch else self.source.__name__

    def compilers(self, dtype):
        if self.is_torch:
            quick = ["torchscript"]
        elif dtype == "bfloat16":
            quick = ["openvino"]  # ONNX Runtime's CPU provider has next to no bfloat16 kernels
        else:
            quick = ["onnxruntime", "openvino"]
        return quick + [compiler for compiler, dtypes in self.also.items() if dtype in dtypes]


F16, BF16 = ("float16",), ("bfloat16",)

MODELS = [
    Model(graphs.long_sum, FLOATS, {"tvm": SINGLE, "iree": SINGLE}),
    Model(graphs.long_mean_down_columns, HALF, {"tvm": SINGLE}),
    Model(graphs.long_dot, FLOATS, {"tvm": HALF, "iree": F16}),
    Model(graphs.running_sum, HALF),
    Model(graphs.variance_by_cancellation, HALF, {"tvm": HALF}, cancels=True),
    Model(graphs.added_and_taken_away, FLOATS, {"tvm": F16}, cancels=True),
    Model(graphs.masked_scores, ("float32", "bfloat16"), {"tvm": SINGLE}),
    Model(graphs.masked_softmax, FLOATS, {"tvm": F16}),
    Model(graphs.tiny_scale, ("float32", "bfloat16")),
    Model(graphs.rows_of_many_scales, FLOATS),
    Model(graphs.wide_softmax, FLOATS, {"tvm": SINGLE, "iree": SINGLE}),
    Model(graphs.sharp_log_softmax, HALF, {"tvm": SINGLE}),
    Model(graphs.layer_norm_with_large_mean, HALF, {"tvm": SINGLE, "iree": SINGLE}, cancels=True),
    Model(graphs.instance_norm, HALF, {"tvm": SINGLE}),
    Model(graphs.activation_tails, HALF, {"tvm": SINGLE, "iree": SINGLE}),
    Model(graphs.near_poles, HALF),
    Model(graphs.rotary_angles, HALF, {"tvm": F16}, cancels=True),
    Model(graphs.half_side_output, SINGLE),
    Model(graphs.floor_after_product, FLOATS, {"tvm": F16}),
    Model(graphs.round_after_division, HALF),
    Model(graphs.threshold_after_matmul, FLOATS),
    Model(graphs.argmax_with_ties, HALF, {"tvm": HALF}),
    Model(graphs.top_classes, HALF),
    Model(graphs.unsorted_top, HALF, has_free_order=True),
    Model(graphs.nonzero_after_sigmoid, HALF),
    Model(graphs.resize_and_pool, HALF),
    Model(graphs.small_cnn, FLOATS, {"tvm": HALF}, ("Conv@8x3x3x3", "Conv@8x8x1x1", "Conv@16x8x3x3")),
    Model(graphs.transformer_block, FLOATS, {"tvm": HALF, "iree": F16}, ("MatMul@32x24", "MatMul@64x32")),
    Model(graphs.deep_residual, HALF, kernels=("MatMul@24x32", "MatMul@36x24", "MatMul@24x39")),
    Model(graphs.qdq_pool_on_ties, INT8, {"tvm": INT8}),
    Model(graphs.qdq_add, INT8, {"tvm": INT8}),
    Model(graphs.qdq_softmax, INT8),
    Model(graphs.qdq_cnn, INT8, {"tvm": INT8}, ("Conv@8x3x3x3", "Conv@12x8x3x3")),
    Model(graphs.qdq_perceptron, INT8, {"iree": INT8}, ("MatMul@64x48", "MatMul@48x16")),
    Model(graphs.qlinear_conv, INT8),
    Model(graphs.qlinear_matmuls, INT8),
    Model(graphs.integer_matmul, INTEGERS),
    Model(graphs.integer_arithmetic, INTEGERS, {"tvm": INTEGERS}),
    Model(graphs.large_integers, INTEGERS, {"tvm": INTEGERS}),
    Model(graphs.lookup_and_count, INTEGERS),
    Model("ConvNet", FLOATS, {"openvino": HALF, "executorch": SINGLE}, ("8x3x3x3", "12x8x3x3")),
    Model("Attention", FLOATS, {"openvino": SINGLE, "executorch": F16, "inductor": BF16}, ("32x96", "64x32")),
    Model("LongReductions", FLOATS, {"openvino": SINGLE, "inductor": F16}),
    Model("NormWithLargeMean", ("float32", "bfloat16"), {"openvino": SINGLE, "executorch": SINGLE}, cancels=True),
    Model("Ranking", FLOATS, {"openvino": F16}),
    Model("WritesToInput", HALF, {"inductor": F16}),
    Model("WritesToBuffer", ("float32", "bfloat16")),
    Model("Positions", INTEGERS, {"openvino": INTEGERS}),
]

_LOW_PRECISION = "OpenVINO 2026.5 is off by over 100 steps, and within one with LP_TRANSFORMS_MODE off"

NOT_HEALTHY = {
    ("qdq_perceptron", "int8", "openvino"): _LOW_PRECISION,
    ("qlinear_matmuls", "int8", "openvino"): _LOW_PRECISION,
    ("NormWithLargeMean", "float32", "executorch"): "ExecuTorch 1.4 delegates none of it to XNNPACK",
}
"""The cases that a compiler refuses or truly gets wrong, by model, dtype and compiler, with the reason."""

WHOLE_MODEL_FAULTS = {
    "resnext": ["Conv@256x256x1x1@swap", "Conv@512x512x1x1@x1.1", "Conv@1024x1024x1x1@swap"],
    "minilm": ["MatMul@1536x384@x1.01"],
}
