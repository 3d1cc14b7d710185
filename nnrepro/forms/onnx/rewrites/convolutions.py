"""Rules that take one feature out of a convolution or a pool: its padding, its stride, its groups or its rank."""

import math
from functools import reduce

import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.forms.onnx.rewrites.moving import MOST_NEW_WEIGHTS, MOST_SLICES, concat, mixed, padded, sliced, take
from nnrepro.forms.onnx.rewrites.site import Operand, Site, require
from nnrepro.forms.onnx.rewrites.window import Window, window_of

TILES = 4


def _replaced(values: list[int], axis: int, value: int) -> list[int]:
    return [*values[:axis], value, *values[axis + 1 :]]


def in_two_dimensions(site: Site) -> str:
    require(site.rank() == 3)
    own = window_of(site)
    window = Window([1, *own.kernel], [1, *own.strides], [1, *own.dilations], [0, *own.begins], [0, *own.ends])
    operands: list[Operand] = [site.add("Unsqueeze", site.x, axes=[2])]
    if weight := site.operand(1):
        known = site.constant_or_none(weight)
        operands.append(site.add("Unsqueeze", weight, axes=[2]) if known is None else known[:, :, None])
    more = site.option("output_padding")
    result = site.again(*operands, **window.options(site), output_padding=more and [0, *more])[0]
    return site.add("Squeeze", result, axes=[2])


def pad_outside(site: Site) -> str:
    window = window_of(site)
    require(any(window.begins + window.ends) and not site.option("ceil_mode"))
    if site.op == "MaxPool":
        # A window that reaches the padding holds the edge too, so a copy of the edge changes no maximum.
        require(set(window.dilations) == {1})
        x = site.x
        for axis, (begin, end) in enumerate(zip(window.begins, window.ends, strict=True), 2):
            x = (
                take(site, x, axis, np.pad(range(site.size(axis)), (begin, end), "edge").tolist())
                if begin or end
                else x
            )
    else:
        require(site.op == "Conv" or site.option("count_include_pad"))
        x = padded(site, site.x, [0, 0, *window.begins], [0, 0, *window.ends])
    none = [0] * len(window.kernel)
    return site.again(x, **window._replace(begins=none, ends=none).options(site))[0]


def stride_as_slice(site: Site) -> str:
    window = window_of(site)
    require(max(window.strides) > 1 and not site.option("ceil_mode"))
    result = site.again(**window._replace(strides=[1] * len(window.strides)).options(site))[0]
    for axis, stride in enumerate(window.strides, 2):
        result = sliced(site, result, axis, 0, step=stride) if stride > 1 else result
    return result


def stride_as_channels(site: Site) -> str:
    """Cut the axis with the largest stride into blocks of that length, and make each place in a block a channel."""
    window, weight = window_of(site), site.constant(site.inputs[1])
    at = int(np.argmax(window.strides))
    stride, axis = window.strides[at], at + 2
    require(stride > 1 and window.dilations[at] == 1)
    taps = math.ceil(window.kernel[at] / stride)
    blocks = site.size(axis, site.node.outputs[0]) + taps - 1
    none = [0] * site.rank()
    end = blocks * stride - site.size(axis) - window.begins[at]
    x = padded(site, site.x, _replaced(none, axis, window.begins[at]), _replaced(none, axis, end))
    order = [0, 1, axis + 1, *range(2, axis + 1), *range(axis + 2, site.rank() + 1)]
    sizes = [0, site.size(1), *(blocks if other == axis else site.size(other) for other in range(2, site.rank()))]
    x = site.add("Reshape", x, shape=[*sizes[: axis + 1], stride, *sizes[axis + 1 :]])
    x = site.add("Reshape", site.add("Transpose", x, perm=order), shape=_replaced(sizes, 1, sizes[1] * stride))

    weight = np.pad(weight, [(0, extra) for extra in _replaced(none, axis, taps * stride - window.kernel[at])])
    weight = weight.reshape(*weight.shape[:axis], taps, stride, *weight.shape[axis + 1 :]).transpose(order)
    folded = Window(*(_replaced(own, at, new) for own, new in zip(window, (taps, 1, 1, 0, 0), strict=True)))
    return site.again(x, weight.reshape(len(weight), -1, *folded.kernel), **folded.options(site))[0]


def in_tiles(site: Site) -> str:
    window = window_of(site)
    at = int(np.argmax([size or 0 for size in site.fixed_sizes()[2:]]))
    size, results = site.size(at + 2), site.size(at + 2, site.node.outputs[0])
    require(results >= 2 * TILES)
    parts = []
    for places in np.array_split(range(results), TILES):
        start = int(places[0]) * window.strides[at] - window.begins[at]
        stop = int(places[-1]) * window.strides[at] - window.begins[at] + window.spans[at]
        require(start < size and stop > 0)
        begins, ends = _replaced(window.begins, at, max(-start, 0)), _replaced(window.ends, at, max(stop - size, 0))
        part = sliced(site, site.x, at + 2, max(start, 0), min(stop, size))
        parts += site.again(part, **window._replace(begins=begins, ends=ends).options(site))
    return concat(site, parts, at + 2)


def _grouped_weights(site: Site) -> list[Array]:
    require(site.option("group") > 1)
    return np.split(site.constant(site.inputs[1]), site.option("group"))


def one_group(site: Site) -> list[str]:
    groups = _grouped_weights(site)
    rows, columns, *kernel = groups[0].shape
    require(groups[0].size * len(groups) ** 2 <= MOST_NEW_WEIGHTS)
    dense = np.zeros((rows * len(groups), columns * len(groups), *kernel), groups[0].dtype)
    for number, group in enumerate(groups):
        dense[number * rows : (number + 1) * rows, number * columns : (number + 1) * columns] = group
    return site.again(site.x, dense, group=1)


def each_group_alone(site: Site) -> str:
    groups, bias = _grouped_weights(site), site.operand(2)
    require(len(groups) <= 4 * MOST_SLICES)
    width = site.size(1) // len(groups)
    biases: list[Operand] = list(np.split(site.constant(bias), len(groups))) if bias else [None] * len(groups)
    parts = [sliced(site, site.x, 1, number * width, (number + 1) * width) for number in range(len(groups))]
    return concat(site, [site.again(*own, group=1)[0] for own in zip(parts, groups, biases, strict=True)], 1)


def concat_as_sum(site: Site) -> str:
    """A Conv of ones and zeros moves each operand to its own channels, and leaves the others empty."""
    require(site.rank() == 4 and site.option("axis") % 4 == 1 and is_float(site.versions(site.x)[0]))
    widths = [site.size(1, name) for name in site.inputs]
    require(len(widths) > 1 and all(widths) and sum(widths) ** 2 <= MOST_NEW_WEIGHTS // 16)
    places = np.split(np.eye(sum(widths), dtype=site.dtype())[..., None, None], np.cumsum(widths[:-1]), axis=1)
    window = Window([1, 1], [1, 1], [1, 1], [0, 0], [0, 0]).options(site, "Conv")
    parts = [site.add("Conv", *operands, group=1, **window) for operands in zip(site.inputs, places, strict=True)]
    return reduce(lambda one, other: site.add("Add", one, other), parts)


def as_plain_conv(site: Site) -> str:
    window, weight, groups = window_of(site), site.constant(site.inputs[1]), site.option("group")
    x, axes = site.x, len(window.kernel)
    for at, (span, stride, begin) in enumerate(zip(window.spans, window.strides, window.begins, strict=True)):
        # One matrix spreads the elements out, pads them and crops them.
        places = np.arange(site.size(at + 2)) * stride + span - 1 - begin
        spread = places[:, None] == np.arange(site.size(at + 2, site.node.outputs[0]) + span - 1)
        x = x if np.array_equal(spread, np.eye(len(spread))) else mixed(site, x, at + 2, spread)
    flipped = np.flip(weight, tuple(range(2, weight.ndim))).reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    plain = Window(window.kernel, [1] * axes, window.dilations, [0] * axes, [0] * axes).options(site, "Conv")
    return site.add("Conv", x, flipped.reshape(-1, *flipped.shape[2:]), site.operand(2), group=groups, **plain)
