"""Finds the ops whose result the specification leaves open on these values. A difference there is no bug.

The rules go by the names of ops, which ONNX and PyTorch mostly share. In doubt, they call a result open.
"""

import math
from collections.abc import Iterator

import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.hunt.hazards import arrays_of, op_names, plain_name, repeats_an_index
from nnrepro.reducer.ir.graph import Graph, Node, Trace

_CASTS = op_names("cast castlike to tocopy type typeas int long short char byte copy setitem")
_DIVIDES = op_names("div divide truediv rtruediv floordiv floordivide mod remainder fmod reciprocal rsqrt")
_SHIFTS = op_names("bitshift lshift rshift bitwiseleftshift bitwiserightshift")
_SUMS = op_names("add radd iadd sub rsub isub neg abs sum reducesum reducel1 reducemean mean cumsum")
_PRODUCTS = op_names("mul rmul imul square matmul mm bmm gemm einsum reducel2 reducesumsquare prelu")
_POWERS = op_names("pow rpow prod reduceprod cumprod")
_SCATTERS = op_names("scatter scatternd scatterelements indexput indexcopy setitem")
_UNSTABLE_ORDERS = op_names("sort argsort median mode kthvalue")
_ORDERS = op_names(
    "max min maximum minimum amax amin reducemax reducemin argmax argmin hardmax topk sort argsort unique "
    "nonmaxsuppression clip clamp clampmin clampmax relu relu6 thresholdedrelu hardtanh hardsigmoid hardswish "
    "shrink celu elu selu"
)
_INDETERMINATE_AT_INFINITY = op_names("gelu fastgelu quickgelu biasgelu silu swish hardswish mish softsign")
_SPREAD = ("conv", "resize", "upsample", "interpolate", "gridsample", "roialign", "fft", "dft", "stft", "lrn")
"""Their kernels may multiply a neighbour by zero, as padding and Winograd's transform do, and so spread a NaN."""


def _largest(arrays: list[Array]) -> int:
    return max((max(int(array.max()), -int(array.min())) for array in arrays if array.size), default=0)


def _may_overflow(name: str, integers: list[Array], result: Array) -> bool:
    largest, terms = _largest(integers), max(2, *(array.size for array in integers))
    limit = int(np.iinfo(result.dtype).max)
    if name in _SUMS:
        is_elementwise = result.size >= terms and name != "cumsum"
        return largest * (2 if is_elementwise else terms) > limit
    if name in _PRODUCTS:
        return largest**2 * terms > limit
    return name in _POWERS and largest > 1 and max(largest, terms) * math.log(largest) > math.log(limit)


def _of_integers(name: str, inputs: list[Array], result: Array) -> Iterator[str]:
    limits = np.iinfo(result.dtype)
    integers = [array for array in inputs if array.dtype.kind in "iu"]
    for array in filter(is_float, inputs):
        wide = array.astype(np.float64)
        if name in _CASTS and not ((wide > limits.min - 1) & (wide < limits.max + 1)).all():
            yield "a float that the integer type cannot hold"
        if "quantize" in name and np.isnan(wide).any():
            yield "a NaN that is quantised"
    if integers and _may_overflow(name, integers, result):
        yield "an integer overflow"
    if name in _DIVIDES and len(integers) > 1:
        if (integers[1] == 0).any():
            yield "an integer division by zero"
        if (integers[0] == limits.min).any() and (integers[1] == -1).any():
            yield "an integer overflow"
    if name in _SHIFTS and len(integers) > 1 and ((integers[1] < 0) | (integers[1] >= limits.bits)).any():
        yield "a shift by more than the type's width"


def _of_floats(name: str, inputs: list[Array], outputs: list[Array], follows_eager: bool) -> Iterator[str]:
    floats = [array for array in inputs if is_float(array)]
    has_nan = any(np.isnan(array).any() for array in floats)
    has_infinity = any(np.isinf(array).any() for array in floats)
    # PyTorch says that these pass a NaN on. ONNX does not, and IEEE 754 has a maximum of either kind.
    if has_nan and not follows_eager and (name in _ORDERS or "maxpool" in name):
        yield "a NaN among values that are put in order"
    if (has_nan or has_infinity) and any(word in name for word in _SPREAD):
        yield "a NaN or an infinity that a kernel may spread to its neighbours"
    if has_infinity and name in _INDETERMINATE_AT_INFINITY:
        yield "an infinity at which the formula and its limit differ"
    gives_indices = any(array.dtype.kind == "i" for array in outputs)
    orders_freely = name in _UNSTABLE_ORDERS or "maxpool" in name
    if floats and gives_indices and orders_freely and np.unique(floats[0]).size < floats[0].size:
        yield "an index among equal values"


def _of_node(graph: Graph, node: Node, arrays: dict[str, Array], follows_eager: bool) -> Iterator[str]:
    name = plain_name(node)
    inputs = [arrays[value] for value in node.inputs if value in arrays]
    outputs = [arrays[value] for value in node.outputs if value in arrays]
    if not inputs:
        return
    result = outputs[0] if outputs else inputs[0]  # an op with no output writes to its first input
    if result.dtype.kind in "iu":
        yield from _of_integers(name, inputs, result)
    yield from _of_floats(name, inputs, outputs, follows_eager)
    if name in _DIVIDES and is_float(result) and node.inputs[-1] in graph.producer and (inputs[-1] == 0).any():
        yield "a division by a computed zero, whose sign a compiler may change"
    if name in _SCATTERS and repeats_an_index(inputs):
        yield "a write to one place twice"


def open_results(graph: Graph, trace: Trace, follows_eager: bool) -> dict[int, str]:
    """Map the key of each node whose result is open to the reason.

    `follows_eager` says that the compiler promises PyTorch's own behaviour, which leaves less open than ONNX does.
    """
    arrays = arrays_of(graph, trace)
    found = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if reason := next(_of_node(graph, node, arrays, follows_eager), None):
                found[node.key] = f"{node.op} meets {reason}"
    return found
