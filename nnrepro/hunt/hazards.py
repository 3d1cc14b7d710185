"""Finds what would make a difference no bug: overflow, ties, undefined behaviour and ill-conditioned inputs.

The rules go by the names of ops, which ONNX and PyTorch mostly share. They refuse more than they must.
"""

from collections.abc import Iterator

import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.reducer.ir.graph import Graph, Node, Trace

LARGEST_FLOAT, LARGEST_HALF, LARGEST_INTEGER = 1e6, 200.0, 1 << 20
"""Far enough below overflow that a compiler's own intermediate values, such as squares, fit too."""
MARGIN, HALF_MARGIN = 1e-3, 3e-2
"""How far a computed value has to stay from a step or a pole."""


def op_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVE = op_names(
    "cast castlike to concat cat stack reshape view unsqueeze squeeze flatten transpose permute slice getitem setitem "
    "gather gatherelements gathernd identity clone copy expand tile repeat flip roll pad shape size split chunk "
    "diagonal trilu tril triu where depthtospace spacetodepth contiguous zeroslike fill zero"
)
_CANNOT_OVERFLOW = _MOVE | op_names(
    "max min maximum minimum clip clamp relu maxpool maxpool2d reducemax reducemin amax argmax argmin less lt greater "
    "gt equal eq sign quantizelinear dequantizelinear matmulinteger convinteger unique"
)
_CASTS = op_names("cast castlike to")
_ORDERS = op_names("argmax argmin hardmax topk sort argsort maxunpool nonmaxsuppression median mode kthvalue")
_ROUNDS = op_names("floor ceil trunc round")
_COMPARES = op_names("less lessorequal greater greaterorequal equal lt le gt ge eq ne")
_DIVIDES = op_names("div truediv floordiv mod remainder fmod")
_POLE_AT_ZERO = op_names("reciprocal log sqrt rsqrt sign pow lpnormalization nonzero")
_SCATTERS = op_names("scatter scatternd scatterelements indexput indexcopy")
_NEVER = op_names("empty emptylike newempty asstrided tan")


def arrays_of(graph: Graph, trace: Trace) -> dict[str, Array]:
    return {name: source.array for name, source in graph.sources.items()} | trace.values


def plain_name(node: Node) -> str:
    parts = node.op.split(".")
    return parts[1 if parts[0] == "aten" else -1].replace("_", "").lower()


def repeats_an_index(inputs: list[Array]) -> bool:
    """Say whether a scatter with these operands writes to one place twice. Its indices come second."""
    return any(indices.dtype.kind == "i" and np.unique(indices).size < indices.size for indices in inputs[1:2])


def _margin(array: Array) -> float:
    return MARGIN if array.itemsize > 2 else HALF_MARGIN


def _is_near(values: Array, step: float | Array, margin: float) -> bool:
    return bool((np.abs(values - step) < margin).any())


def _of_values(array: Array) -> Iterator[str]:
    if array.dtype.kind in "iu" and array.size and np.abs(array.astype(np.float64)).max() > LARGEST_INTEGER:
        yield "overflow"
    largest = LARGEST_FLOAT if array.itemsize > 2 else LARGEST_HALF
    if is_float(array) and not (np.abs(array.astype(np.complex128)) < largest).all():
        yield "overflow"


def _of_steps(node: Node, inputs: list[Array], outputs: list[Array], margin: float) -> Iterator[str]:
    """A value on a step of the function falls to either side with rounding."""
    name = plain_name(node)
    x = inputs[0].astype(np.float64)
    other = inputs[1].astype(np.float64) if len(inputs) > 1 else None
    narrows = name in _CASTS and outputs[0].dtype.kind in "iub"
    if name in _DIVIDES and (name not in ("div", "truediv") or getattr(node.call, "kwargs", {}).get("rounding_mode")):
        x = x / (other if other is not None else node.call.args[1])
        narrows = True
    shifted = x + 0.5 if name == "round" else x  # so that the steps are at whole numbers
    if (name in _ROUNDS or narrows) and _is_near(shifted, np.round(shifted), margin):
        yield "a tie"
    if name in _COMPARES and _is_near(x, other if other is not None else node.call.args[1], margin):
        yield "a tie"
    if name in _POLE_AT_ZERO and _is_near(x, 0, 10 * margin):
        yield "an ill-conditioned input"
    if "norm" in name and "batch" not in name:
        spreads = (x.std(axis) for axis, size in enumerate(x.shape) if size > 1)
        if x.size == 1 or any((spread < 10 * margin).any() for spread in spreads):
            yield "an ill-conditioned input"


def _of_node(graph: Graph, node: Node, inputs: list[Array], outputs: list[Array], margin: float) -> Iterator[str]:
    name = plain_name(node)
    if name in _NEVER:
        yield "undefined behaviour"
    if not inputs or any(array.dtype.kind in "OUc" for array in inputs):
        return
    x = inputs[0]
    if name not in _MOVE and any(not array.size for array in (x, *outputs)):
        yield "an empty tensor"
    wraps_easily = x.dtype.kind == "u" or x.itemsize < 4 or name == "pow"
    if x.dtype.kind in "iu" and wraps_easily and name not in _CANNOT_OVERFLOW:
        yield "overflow"
    if name in _CASTS and x.size and outputs and outputs[0].dtype.kind in "iu":
        limits = np.iinfo(outputs[0].dtype)
        if x.min() < limits.min or x.max() > limits.max:
            yield "undefined behaviour"
    if name in _DIVIDES and len(inputs) > 1 and _is_near(inputs[1].astype(np.float64), 0, 10 * margin):
        yield "an ill-conditioned input"
    if (name in _ORDERS or (name.startswith("max") and len(outputs) > 1)) and np.unique(x).size < x.size:
        yield "a tie"
    if name in _SCATTERS | {"setitem"} and repeats_an_index(inputs):
        yield "undefined behaviour"
    if node.writes and len(set(map(graph.root, node.inputs))) < len(node.inputs):
        yield "undefined behaviour"  # a copy between parts of one tensor that may overlap
    if is_float(x) and x.size and outputs:
        yield from _of_steps(node, inputs, outputs, margin)


def hazard(graph: Graph, trace: Trace) -> str | None:
    """Return the first reason why a compiler may rightly differ from the reference on this graph."""
    data = {name: source.array for name, source in graph.sources.items() if not source.structural}
    arrays = arrays_of(graph, trace)
    margin = max((_margin(array) for array in arrays.values() if is_float(array)), default=MARGIN)

    def found() -> Iterator[str]:
        for array in (*(a for a in data.values() if is_float(a)), *trace.values.values(), *trace.rewritten.values()):
            yield from _of_values(array)
        for node in graph.nodes:
            inputs = [trace.rewritten.get((node.key, name), arrays[name]) for name in node.inputs if name in arrays]
            yield from _of_node(graph, node, inputs, [arrays[name] for name in node.outputs if name in arrays], margin)

    with np.errstate(all="ignore"):
        return next(found(), None)
