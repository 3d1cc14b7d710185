"""Rules for ops that compute each element of their result from one element of each operand."""

import math

import numpy as np

from nnrepro.core.arrays import is_float
from nnrepro.forms.onnx.rewrites.moving import MOST_NEW_WEIGHTS
from nnrepro.forms.onnx.rewrites.site import Site, require

FUNCTIONS = ("Cos", "Elu", "Erf", "Exp", "Gelu", "Log", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")
"""Each of these gives NaN for NaN."""
OF_ONE_TENSOR = (*FUNCTIONS, "Abs", "Cast", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Neg", "Relu")
FLAT_PAST = {"Erf": 4, "Sigmoid": 16, "Tanh": 8}
"""Past this size of input, each of these is within two steps of float32 of its limit."""


def clip_first(site: Site) -> list[str]:
    """A table of the function then needs no tails, and a quantised input gets a finer step."""
    end = FLAT_PAST[site.op]
    require(site.dtype() != np.float64 and any((np.abs(array) > end).any() for array in site.versions(site.x)))
    return site.again(site.add("Clip", site.x, min=float(-end), max=float(end)))


def before_the_concat(site: Site) -> list[str]:
    joining = site.sole_maker(site.x)
    require(joining and joining.op == "Concat")
    assert joining
    return joining.again(*(site.again(part)[0] for part in joining.inputs))


def on_a_matrix(site: Site) -> str:
    require(site.rank() > 2 and all(sizes := [site.size(axis) for axis in range(1, site.rank())]))
    rows = site.add("Reshape", site.x, shape=[-1, math.prod(sizes)])
    return site.add("Reshape", *site.again(rows), shape=[-1, *sizes])


def keep_nan(site: Site) -> str:
    """Only a model that was seen to compute on NaN gets this, since accelerators seldom have IsNaN."""
    require(any(is_float(array) and np.isnan(array).any() for array in site.versions(site.x)))
    return site.add("Where", site.add("IsNaN", site.x), site.x, *site.again())


def in_full_size(site: Site) -> list[str]:
    """Repeat each constant operand along every axis whose size is fixed, so that it is no bias or scale."""
    sizes = tuple(size or 1 for size in site.fixed_sizes(site.node.outputs[0]))
    known = [site.constant_or_none(name) for name in site.inputs]
    require(math.prod(sizes) <= MOST_NEW_WEIGHTS // 16 and any(array is None for array in known))
    full = [array if array is None else array + np.zeros(sizes, array.dtype) for array in known]
    require(
        any(old is not None and new is not None and new.size > old.size for old, new in zip(known, full, strict=True))
    )
    return site.again(*(name if array is None else array for name, array in zip(site.inputs, full, strict=True)))
