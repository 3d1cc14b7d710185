"""Rules that keep the op, and say the same thing in the way that compilers meet most often."""

from typing import Any

import numpy as np
import onnx

from nnrepro.core.arrays import Array
from nnrepro.forms.onnx.dialect import variants
from nnrepro.forms.onnx.rewrites.site import Operand, Site, require
from nnrepro.forms.onnx.rewrites.window import window_of

OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
BROADCASTING = ("Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Where")
MOST_STORED = 1 << 16
"""A larger result is left to be computed, since it may be a weight that is shared or was made from a small one."""


def _for_all_axes(site: Site, values: list[Any], others: list[Any]) -> list[Any]:
    """Spread a list that has a value for each of the node's `axes` over all axes."""
    given = {axis % site.rank(): value for axis, value in zip(site.option("axes"), values, strict=True)}
    return [given.get(axis, other) for axis, other in enumerate(others)]


def _implied_by_axes(site: Site) -> dict[str, Any]:
    rank = site.rank()
    if site.op == "Pad":
        begins, ends = (
            _for_all_axes(site, list(half), [0] * rank) for half in np.reshape(site.option("pads"), (2, -1))
        )
        return {"axes": None, "pads": begins + ends}
    require(not site.option("roi") and site.option("keep_aspect_ratio_policy") == "stretch")
    if scales := site.option("scales"):
        return {"axes": None, "scales": np.array(_for_all_axes(site, scales, [1] * rank), np.float32)}
    return {"axes": None, "sizes": site.shape(site.node.outputs[0])}


def _implied(site: Site) -> dict[str, Any]:
    """Return the options that the op works out for itself, or that stand for an input that is left out."""
    if "strides" in site.schema.attributes and "auto_pad" in site.schema.attributes:
        return window_of(site).options(site)
    if site.op in ("Pad", "Resize") and site.option("axes"):
        return _implied_by_axes(site)
    if site.op.startswith("Reduce") and not site.option("axes") and not site.option("noop_with_empty_axes"):
        return {"axes": list(range(site.rank()))}
    if site.op in ("QuantizeLinear", "DequantizeLinear") and not site.operand(2):
        quantised = site.x if site.op == "DequantizeLinear" else site.node.outputs[0]
        return {site.schema.inputs[2].name: np.zeros(site.shape(site.inputs[1]), site.dtype(quantised))}
    if site.op == "LayerNormalization" and not site.operand(2):
        return {"B": np.zeros(site.shape(site.inputs[1]), site.dtype())}
    return {}


def write_out_defaults(site: Site) -> list[str]:
    shapes = [site.versions(name)[0].shape if name else () for name in site.inputs]
    known = variants.attributes(site.style, site.node, shapes)
    # With one scale there is no axis to speak of, and a compiler may take a written one for a scale for each channel.
    omitted = {name: one.value for name, one in known.items() if one.is_omitted and "izeLinear" not in site.op}
    changes = omitted | _implied(site)
    require(any(not np.array_equal(value, site.attributes.get(name)) for name, value in changes.items()))  # type: ignore[arg-type]
    return site.again(**changes)


def _wrapped(site: Site, indices: str, sizes: Array) -> Operand:
    """Return the indices with the size added to each negative one."""
    sizes = sizes.astype(site.dtype(indices))
    if (known := site.constant_or_none(indices)) is not None:
        return np.where(known < 0, known + sizes, known) if (known < 0).any() else indices
    is_negative = site.add("Less", indices, np.zeros((), sizes.dtype))
    return site.add("Where", is_negative, site.add("Add", indices, sizes), indices)


def count_from_the_front(site: Site) -> list[str]:
    operands: list[Operand] = list(site.inputs)
    rank = site.rank(site.node.outputs[0] if site.op in ("Unsqueeze", "OneHot") else "")
    changes: dict[str, Any] = {}
    if "axis" in site.schema.attributes and site.option("axis", 0) < 0:
        changes["axis"] = site.option("axis") + rank
    if min(site.option("axes") or [0]) < 0:
        changes["axes"] = [axis % rank for axis in site.option("axes")]
    if site.op in ("Gather", "GatherElements", "ScatterElements"):
        operands[1] = _wrapped(site, site.inputs[1], np.array(site.size(site.option("axis"))))
    elif site.op in ("GatherND", "ScatterND") and not site.option("batch_dims"):
        sizes = [site.size(axis) for axis in range(site.size(-1, site.inputs[1]))]
        operands[1] = _wrapped(site, site.inputs[1], np.array(sizes))
    elif site.op == "OneHot":
        operands[0] = _wrapped(site, site.x, site.constant(site.inputs[1]).reshape(()))
    require(changes or any(new is not old for new, old in zip(operands, site.inputs, strict=True)))
    return site.again(*operands, **changes)


def precompute(site: Site) -> list[str]:
    """This covers a dequantised weight, a shape that is computed from fixed sizes, and a Constant node."""
    from_nodes = site.graph.producer.keys() | site.style.constant_nodes
    known = [site.constant_or_none(name) if name in from_nodes else None for name in site.inputs]
    require(any(array is not None for array in known))
    return site.again(*(name if array is None else array for name, array in zip(site.inputs, known, strict=True)))


def leave_out_empty_operands(site: Site) -> list[str]:
    """Exporters write an empty tensor for an input that is not used, since older opsets demand one."""
    optional = [formal.name for formal in site.schema.inputs if formal.option == OPTIONAL]
    named = zip(site.schema.inputs, site.inputs, strict=False)
    empty = [
        formal.name for formal, name in named if name and formal.name in optional and site.fixed_sizes(name) == [0]
    ]
    require(empty)
    return site.again(**dict.fromkeys(empty))


def without_allowzero(site: Site) -> list[str]:
    """PyTorch's exporter sets it on every Reshape."""
    require("allowzero" in site.attributes and all(shape.all() for shape in site.versions(site.inputs[1])))
    require(site.constant_or_none(site.inputs[1]) is not None or not site.attributes["allowzero"])
    return site.again(allowzero=None)


def match_ranks(site: Site) -> list[str]:
    rank = max(map(site.rank, site.inputs))
    require(any(site.rank(name) < rank for name in site.inputs))

    def raised(name: str) -> Operand:
        missing = list(range(rank - site.rank(name)))
        if not missing:
            return name
        known = site.constant_or_none(name)
        return site.add("Unsqueeze", name, axes=missing) if known is None else np.expand_dims(known, missing)

    return site.again(*map(raised, site.inputs))


def keep_dimensions(site: Site) -> str:
    require(not site.option("keepdims") and not site.option("noop_with_empty_axes"))
    axes = [axis % site.rank() for axis in site.option("axes") or range(site.rank())]
    return site.add("Squeeze", *site.again(keepdims=1), axes=axes)


def as_matrices(site: Site) -> str:
    left, right = site.inputs
    require(1 in (site.rank(left), site.rank(right)))
    rank = max(site.rank(left), site.rank(right), 2)

    def matrix(name: str, axis: int) -> Operand:
        if site.rank(name) > 1:
            return name
        known = site.constant_or_none(name)
        return site.add("Unsqueeze", name, axes=[axis]) if known is None else np.expand_dims(known, axis)

    added = [axis for axis, name in ((rank - 2, left), (rank - 1, right)) if site.rank(name) == 1]
    return site.add("Squeeze", site.add("MatMul", matrix(left, 0), matrix(right, 1)), axes=added)


def weights_on_the_right(site: Site) -> str:
    """The product of two matrices is the transpose of that of their transposes, the other way round."""
    weight, x = site.constant(site.x), site.inputs[1]
    require(min(weight.ndim, site.rank(x)) > 1 and site.constant_or_none(x) is None)

    def transposed(name: str, rank: int) -> str:
        return site.add("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])

    product = site.add("MatMul", transposed(x, site.rank(x)), weight.swapaxes(-1, -2))
    return transposed(product, max(weight.ndim, site.rank(x)))


def store_its_result(site: Site) -> str:
    """This is for a result that holds nothing, or that follows from weights and fixed sizes alone."""
    result = site.node.outputs[0]
    require(len(site.node.outputs) == 1 and site.op not in ("DequantizeLinear", "Identity", "QuantizeLinear"))
    if 0 in site.fixed_sizes(result):
        return site.add("Identity", np.zeros(site.shape(result), site.dtype(result)))
    require(site.constant(result).size <= MOST_STORED)
    return site.add("Identity", site.constant(result))
