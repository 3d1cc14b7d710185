"""Describes one ONNX node to a `Simulation`: how to compute it, and what is particular about its rounding."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from nnrepro.forms.onnx.load.files import subgraphs
from nnrepro.forms.onnx.ops import OPS
from nnrepro.forms.onnx.reference.engines import Engines
from nnrepro.forms.onnx.reference.voices import Voices
from nnrepro.runners.reference.arithmetic import Arithmetic, as_type, holds_floats, storage_of
from nnrepro.runners.reference.kernel_errors import Op
from nnrepro.runners.reference.ops import Kind, Trait
from nnrepro.runners.reference.values import Value
from nnrepro.runners.worker.jobs import tensors_in

_DATA_OPERANDS = dict.fromkeys(("CastLike", "Dropout", "QuantizeLinear", "Resize", "Upsample"), 1)
_DATA_OPERANDS |= {"DequantizeLinear": 0, "Range": 0, "NonMaxSuppression": 2}
_DATA_OPERANDS["BatchNormalization"] = 3  # compilers fold its mean and variance before they round anything
_TYPE_ATTRIBUTES = ("to", "output_dtype")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonMaxSuppression", "NonZero", "Unique")


@dataclass(frozen=True)
class Method:
    """How the nodes of one model are computed."""

    is_small: bool
    is_exported: bool
    """Whether eager PyTorch has vouched for ONNX Runtime's result."""
    asks_all: bool
    follows_dissent: bool
    """Whether the engine that is outvoted on a node is followed, to see if the compiler sides with it."""


def dtype_name(code: int) -> str:
    return str(helper.tensor_dtype_to_np_dtype(code).name)


def _first_dtype(value: Any) -> str:
    arrays = tensors_in(value)
    return str(arrays[0].dtype.name) if arrays else ""


class NodeCall:
    def __init__(
        self, node: onnx.NodeProto, operands: list[Value], engines: Engines, arithmetic: Arithmetic, method: Method
    ) -> None:
        self._node, self._operands, self._method = node, operands, method
        self._attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        self._compute = engines.bind(_sorting(node))
        self.voices = Voices(node, self._compute, method.asks_all, method.follows_dissent)
        self._run_type = arithmetic.run_type([value.storage for value in operands])
        self._has_integer_kernels = arithmetic.has_integer_kernels
        self._target = _target_storage(node, self._attributes, operands)
        self._is_float_cast = bool(self._target) and node.op_type in ("Cast", "CastLike") and operands[0].is_float
        gives_text = self._attributes.get("to") == onnx.TensorProto.STRING
        self._needs_own_types = any(subgraphs(node)) or node.op_type == "BitCast" or gives_text

    def _in_own_types(self, arrays: list[Any]) -> list[Any]:
        pairs = zip(self._operands, arrays, strict=True)
        return [as_type(array, value.storage) if value.storage else array for value, array in pairs]

    def _precise(self, arrays: list[Any]) -> list[Any]:
        if self._is_float_cast:
            return arrays[:1]  # the simulation does the rounding
        if not self._needs_own_types:
            plain = [as_type(array, self._run_type) for array in arrays]
            kind = OPS[self._node.op_type].kind
            if kind in (Kind.STEP, Kind.CHOICE, Kind.MOVE) or self._node.op_type in _COMPARISONS:
                arrays = plain  # only on the same operands do engines step the same way at an edge
            try:
                return _widened(self.voices.settle(arrays, plain, self._method.is_exported))
            except MemoryError:
                raise
            except Exception:  # an op that takes only the model's own types
                self._needs_own_types = True
        own = self._in_own_types(arrays)
        return _widened(self.voices.settle(own, own, self._method.is_exported))

    def _quick(self, arrays: list[Any]) -> list[Any]:
        if self._is_float_cast:
            return arrays[:1]
        if self._needs_own_types:
            arrays = self._in_own_types(arrays)
        return _widened(self._compute(self.voices.engine, arrays))

    def _storages(self, results: list[Any]) -> list[str]:
        """A float result has the type that the node names, or else that of its first float operand."""
        inherited = self._target or next((value.storage for value in self._operands if value.storage), "")
        found = [storage_of(_first_dtype(result)) for result in results]
        return [inherited if own and inherited else own for own in found]

    def op(self, is_dequantised: bool) -> Op:
        """`is_dequantised` says whether a DequantizeLinear reads the node's result."""
        node, (name, kind, traits, _) = self._node, OPS[self._node.op_type]
        label = f"{node.op_type} ({node.name})" if node.name else node.op_type
        op = Op(name, kind, traits, label, self._precise, self._quick, self._storages, node.name)
        op.results = list(filter(None, node.output))
        op.data = _DATA_OPERANDS.get(node.op_type)
        _add_particulars(op, self._attributes, self._operands, self._has_integer_kernels, is_dequantised)
        return op


def _is_half(value: Any) -> bool:
    return any(array.itemsize == 2 and holds_floats(array.dtype) for array in tensors_in(value)[:1])


def _widened(results: list[Any]) -> list[Any]:
    return [as_type(result, "float32") if _is_half(result) else result for result in results]


def _target_storage(node: onnx.NodeProto, attributes: dict[str, Any], operands: list[Value]) -> str:
    """Return the float type that the node is told to give, if it is."""
    if node.op_type == "CastLike":
        return operands[1].storage
    if node.op_type == "ConstantOfShape" and "value" in attributes:
        return storage_of(dtype_name(attributes["value"].data_type))
    codes = [attributes[name] for name in (*_TYPE_ATTRIBUTES, "dtype", "output_datatype") if attributes.get(name)]
    return storage_of(dtype_name(codes[0])) if codes and isinstance(codes[0], int) else ""


def _sorting(node: onnx.NodeProto) -> onnx.NodeProto:
    """An unsorted TopK is computed sorted, so that all engines and runs give one order."""
    if node.op_type != "TopK":
        return node
    changed = copy.deepcopy(node)
    for attribute in changed.attribute:
        if attribute.name == "sorted":
            attribute.i = 1
    return changed


def _wide_step(axis: int, weight: Any, scale: Any, zero_point: Any = 0) -> Any:
    """A convolution's channels lie along the first axis of its weight, and those of a product along either."""
    if weight.dtype != np.uint8 and not np.any(zero_point):
        return 0.0
    along_axis = [-1 if other == axis % weight.ndim else 1 for other in range(weight.ndim)]
    centred = weight.astype(np.int32) - np.reshape(zero_point, along_axis).astype(np.int32)
    is_wide = (centred < -128) | (centred > 127)
    channels = is_wide.any(tuple(range(1, weight.ndim)), keepdims=True)
    if weight.ndim == 2:
        channels = channels | is_wide.any(0, keepdims=True)
    return channels * np.abs(np.reshape(scale, along_axis))


def _add_particulars(
    op: Op, attributes: dict[str, Any], operands: list[Value], has_integer_kernels: bool, is_dequantised: bool
) -> None:
    shape = np.shape(operands[0].truth) if operands and operands[0].is_float else ()
    if op.traits & (Trait.CASTS | Trait.ROUNDS):
        op.step = 1.0
    if op.name == "quantizelinear":
        op.step = float(np.abs(operands[1].truth).min(initial=np.inf))
        # Integer kernels use tables and fixed-point multipliers. After an exact op, a compiler may instead leave out
        # both the rounding and the DequantizeLinear that follows.
        may_be_left_out = is_dequantised and not (operands[0].is_given or operands[0].is_constant)
        if has_integer_kernels and (operands[0].runs is not None or may_be_left_out):
            op.least_push = op.step
    if op.name == "dequantizelinear":
        op.step = float(np.abs(operands[1].truth).max(initial=0))
        if len(operands) > 2 and not operands[0].is_constant:
            op.offset = op.step * float(np.abs(operands[2].truth.astype(np.float32)).max(initial=0))
        if operands[0].is_constant and operands[0].truth.ndim > 1 and operands[1].truth.ndim < 2:
            op.wide_step = _wide_step(attributes.get("axis", 1), *(value.truth for value in operands))
    if op.name == "mod" or "quantizelinear" in op.name or op.name.startswith(("qlinear", "qgemm")):
        op.rounds_inside = op.name == "dynamicquantizelinear" or not all(value.is_whole for value in operands)
    if op.name in ("argmax", "argmin", "topk"):
        axis = attributes.get("axis", -1 if op.name == "topk" else 0)
        op.ranking = {"axis": axis, "is_sorted": bool(attributes.get("sorted", 1)), "breaks_ties": True}
    if op.name == "nonzero":
        op.index_axis = 0
    if op.name == "gridsample" and attributes.get("mode") == b"nearest":
        op.data = 1
    if op.name == "layernormalization":
        op.row_length = int(np.prod(shape[attributes.get("axis", -1) :]))
    if op.name == "instancenormalization":
        op.row_length = int(np.prod(shape[2:]))
    if op.name == "groupnormalization":
        op.row_length = int(np.prod(shape[1:])) // attributes["num_groups"]
