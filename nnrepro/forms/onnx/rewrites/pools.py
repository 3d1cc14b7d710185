"""Rules that write a pool or a Resize with other ops."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Literal

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from nnrepro.core.arrays import Array, is_float
from nnrepro.forms.onnx.rewrites.moving import MOST_NEW_WEIGHTS, mixed, take
from nnrepro.forms.onnx.rewrites.site import Site, require
from nnrepro.forms.onnx.rewrites.window import Window, window_of

MOST_TAPS = 32
LONGEST_PROBED = 1024
"""The reference resizes one element at a time."""


def _taps(site: Site, window: Window, at: int) -> Array:
    """Return the index that each place in the window reads, for each result along one axis."""
    starts = np.arange(site.size(at + 2, site.node.outputs[0])) * window.strides[at] - window.begins[at]
    return np.asarray(starts[:, None] + np.arange(window.kernel[at]) * window.dilations[at])


def _divisors(site: Site, window: Window, at: int) -> Array:
    """Return how many elements each average along one axis is taken over."""
    low, high = (-window.begins[at], window.ends[at]) if site.option("count_include_pad") else (0, 0)
    taps = _taps(site, window, at)
    return np.asarray(((taps >= low) & (taps < site.size(at + 2) + high)).sum(axis=1))


def as_depthwise_conv(site: Site) -> str:
    window, channels = window_of(site), site.size(1)
    axes, area = range(len(window.kernel)), math.prod(window.kernel)
    # With ceil_mode, the last window may reach past the padding.
    ends = [max(window.ends[at], int(_taps(site, window, at).max()) + 1 - site.size(at + 2)) for at in axes]
    weight = np.full((channels, 1, *window.kernel), 1 / area, site.dtype())
    means = site.add("Conv", site.x, weight, group=channels, **window._replace(ends=ends).options(site, "Conv"))
    factors = area / reduce(np.multiply.outer, [_divisors(site, window, at) for at in axes])
    return means if (factors == 1).all() else site.add("Mul", means, factors[None, None].astype(site.dtype()))


def as_global_pool(site: Site) -> str:
    spatial = list(range(2, site.rank()))
    require(spatial and sorted(axis % site.rank() for axis in site.option("axes") or ()) == spatial)
    require(is_float(site.versions(site.x)[0]))
    pooled = site.add("GlobalAveragePool" if site.op == "ReduceMean" else "GlobalMaxPool", site.x)
    return pooled if site.option("keepdims") else site.add("Squeeze", pooled, axes=spatial)


def as_smaller_pools(site: Site) -> str:
    window = window_of(site)
    radii, ones = [size // 2 for size in window.kernel], [1] * len(window.kernel)
    require(window == Window([2 * radius + 1 for radius in radii], ones, ones, radii, radii) and max(radii) > 1)
    x = site.x
    for step in range(max(radii)):
        pads = [int(step < radius) for radius in radii]
        x = site.again(x, **Window([2 * pad + 1 for pad in pads], ones, ones, pads, pads).options(site))[0]
    return x


def _taps_inside(site: Site, window: Window, at: int) -> Array:
    """Return the taps of a MaxPool. A place in the padding reads one of the window's own elements again."""
    taps = _taps(site, window, at)
    is_inside = (taps >= 0) & (taps < site.size(at + 2))
    require(is_inside.any(axis=1).all())
    first, last = np.where(is_inside, taps, taps.max()).min(axis=1), np.where(is_inside, taps, 0).max(axis=1)
    return np.asarray(np.clip(taps, first[:, None], last[:, None]))


def as_maxima(site: Site) -> str:
    window, x = window_of(site), site.x
    require(sum(window.kernel) <= MOST_TAPS)
    for at in range(len(window.kernel)):
        columns = dict.fromkeys(map(tuple, _taps_inside(site, window, at).T.tolist()))
        if list(columns) != [tuple(range(site.size(at + 2)))]:
            x = reduce(lambda one, other: site.add("Max", one, other), [take(site, x, at + 2, c) for c in columns])
    return x


def windows_side_by_side(site: Site) -> str:
    """A matrix lays out the elements of each window in turn. What is left has no padding, gaps or overlap."""
    window, x = window_of(site), site.x
    require(is_float(site.versions(x)[0]) and len(site.node.outputs) == 1)
    require(any(window.begins + window.ends) or max(window.dilations) > 1 or site.option("ceil_mode"))
    for at in range(len(window.kernel)):
        picks = np.arange(site.size(at + 2))[:, None] == _taps_inside(site, window, at).ravel()
        x = x if np.array_equal(picks, np.eye(len(picks))) else mixed(site, x, at + 2, picks)
    ones, none = [1] * len(window.kernel), [0] * len(window.kernel)
    return site.again(x, **Window(window.kernel, window.kernel, ones, none, none).options(site), ceil_mode=None)[0]


def indices_by_argmax(site: Site) -> list[str]:
    """Gather each window's elements into a row. The first greatest of a row says which index is the result."""
    require(len(site.node.outputs) == 2)
    window, shape = window_of(site), site.shape()
    results, area = site.shape(site.node.outputs[0]), math.prod(window.kernel)
    require(math.prod(results) * area <= MOST_NEW_WEIGHTS // 16)
    axes, places = len(window.kernel), []
    for at in range(axes):
        taps = _taps_inside(site, window, at)
        others = [axis for axis in range(2 * axes) if axis not in (at, axes + at)]
        places.append(np.expand_dims(taps, others))

    def numbered(order: Literal["C", "F"]) -> Array:
        within = np.ravel_multi_index(tuple(np.broadcast_arrays(*places)), shape[2:], order=order).ravel()
        return np.add.outer(np.arange(shape[0] * shape[1]) * math.prod(shape[2:]), within).reshape(-1, area)

    rows = site.add("Gather", site.add("Reshape", site.x, shape=[-1]), numbered("C"), axis=0)
    indices = numbered("F" if site.option("storage_order") else "C")
    chosen = site.add("GatherElements", indices, site.add("ArgMax", rows, axis=1, keepdims=1), axis=1)
    maxima = site.add("MaxPool", site.x, **site.attributes | {"storage_order": None})
    return [maxima, site.add("Reshape", chosen, shape=results)]


def _probed(site: Site, size: int, given: str, amount: float) -> Array:
    """Resize each row of a unit matrix on the reference. The result says what each old element adds to each new one."""
    require(size <= LONGEST_PROBED)
    options = {name: value for name, value in site.attributes.items() if name != "axes"}
    inputs = ["x", "", "scales", ""] if given == "scales" else ["x", "", "", "sizes"]
    node = helper.make_node("Resize", inputs, ["y"], **options)
    evaluator = ReferenceEvaluator(node)
    amounts = {given: np.array([amount], np.float32 if given == "scales" else np.int64)}
    return np.concatenate([evaluator.run(None, {"x": row, **amounts}) for row in np.eye(size)])


def _resize_matrices(site: Site) -> Iterator[tuple[int, Array]]:
    require(site.style.opsets.get("", 1) >= 11 and site.option("keep_aspect_ratio_policy", "stretch") == "stretch")
    require(site.option("coordinate_transformation_mode") != "tf_crop_and_resize")
    scales, result = site.option("scales"), site.node.outputs[0]
    for position, axis in enumerate(axis % site.rank() for axis in site.option("axes") or range(site.rank())):
        pairs = zip(site.versions(site.x), site.versions(result), strict=True)
        if scales and scales[position] != 1:
            yield axis, _probed(site, site.size(axis), "scales", scales[position])
        elif not scales and any(old.shape[axis] != new.shape[axis] for old, new in pairs):
            yield axis, _probed(site, site.size(axis), "sizes", site.size(axis, result))


def _average_matrices(site: Site) -> Iterator[tuple[int, Array]]:
    window = window_of(site)
    for at in range(len(window.kernel)):
        taps = _taps(site, window, at)
        require(taps.size * site.size(at + 2) <= MOST_NEW_WEIGHTS)
        reads = (np.arange(site.size(at + 2))[:, None, None] == taps).sum(axis=2)
        yield at + 2, reads / _divisors(site, window, at)


def _sum_matrices(site: Site) -> Iterator[tuple[int, Array]]:
    require(site.option("keepdims") and site.option("axes"))
    for axis in site.option("axes"):
        size = site.size(axis)
        require(size)
        yield axis % site.rank(), np.full((size, 1), 1 / size if site.op == "ReduceMean" else 1)


LINEAR = {"Resize": _resize_matrices, "AveragePool": _average_matrices}
LINEAR |= {"ReduceMean": _sum_matrices, "ReduceSum": _sum_matrices}


def as_products(site: Site) -> str:
    require(is_float(site.versions(site.x)[0]))
    x = site.x
    for axis, matrix in LINEAR[site.op](site):
        x = x if np.array_equal(matrix, np.eye(len(matrix))) else mixed(site, x, axis, matrix)
    return x


def as_selection(site: Site) -> str:
    require(site.option("mode") == "nearest")
    x = site.x
    for axis, matrix in _resize_matrices(site):
        x = take(site, x, axis, matrix.argmax(axis=0).tolist())
    return x
