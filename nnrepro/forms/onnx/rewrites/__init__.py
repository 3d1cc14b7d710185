"""Exact rewrites of ONNX ops, with which `nnrepro fix` gets a model past a compiler's faults.

A rule belongs to an op, and knows no compiler and no bug. It takes a `Site`, adds nodes to it, and returns the value or
values that take the place of the node's outputs. Where it does not apply, it raises `Unfit`.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from nnrepro.forms.onnx.rewrites import (
    barriers,
    convolutions,
    elementwise,
    formulas,
    indexing,
    pools,
    recurrent,
    scaling,
    spelling,
)
from nnrepro.forms.onnx.rewrites.site import Site


class Rule(NamedTuple):
    ops: Collection[str]
    """The ops that it is for. If there are none, it is for all."""
    rewrite: Callable[[Site], str | Sequence[str]]
    does: str


CONVOLUTIONS, POOLS = ("Conv", "ConvTranspose"), ("AveragePool", "MaxPool")
RULES = {
    "write out defaults": Rule((), spelling.write_out_defaults, "what was left to defaults is written out"),
    "count from the front": Rule((), spelling.count_from_the_front, "negative axes and indices count from the front"),
    "precompute": Rule((), spelling.precompute, "operands that no input can change are stored"),
    "leave out empty operands": Rule(("Resize",), spelling.leave_out_empty_operands, "its empty operands are left out"),
    "without allowzero": Rule(
        ("Reshape",), spelling.without_allowzero, "it has no size of 0, so allowzero is left out"
    ),
    "match sizes": Rule(("GatherElements",), indexing.match_sizes, "its data is cut to the sizes of its indices"),
    "match ranks": Rule(spelling.BROADCASTING, spelling.match_ranks, "its operands have the same rank"),
    "keep dimensions": Rule(
        formulas.REDUCTIONS, spelling.keep_dimensions, "it keeps its axes, and a Squeeze drops them"
    ),
    "as matrices": Rule(("MatMul",), spelling.as_matrices, "its vector is a matrix"),
    "weights on the right": Rule(("MatMul",), spelling.weights_on_the_right, "its constant is its second operand"),
    "store its result": Rule((), spelling.store_its_result, "its result, which no input can change, is stored"),
    "before the Concat": Rule(elementwise.OF_ONE_TENSOR, elementwise.before_the_concat, "it comes before the Concat"),
    "clip first": Rule(elementwise.FLAT_PAST, elementwise.clip_first, "its input is clipped to where it is not flat"),
    "keep NaN": Rule(elementwise.FUNCTIONS, elementwise.keep_nan, "a NaN goes round it"),
    "as a formula": Rule(formulas.FORMULAS, formulas.as_a_formula, "it is written with simpler ops"),
    "as pairs": Rule(("Max", "Min", "Sum", "Mean"), formulas.as_pairs, "it takes two operands at a time"),
    "as a Sigmoid": Rule(("Softmax",), formulas.two_classes_as_sigmoid, "its two classes come from a Sigmoid"),
    "cast in two steps": Rule(("Cast",), formulas.cast_in_two_steps, "it goes by way of a wider type"),
    "as a MatMul": Rule(("Einsum",), formulas.einsum_as_matmul, "it is a MatMul between Transposes"),
    "unroll": Rule(("LSTM",), recurrent.unroll, "its steps are written out"),
    "in two dimensions": Rule(
        (*CONVOLUTIONS, *POOLS), convolutions.in_two_dimensions, "it has a second axis of size 1"
    ),
    "pad outside": Rule(("Conv", *POOLS), convolutions.pad_outside, "its input is padded first, by a Concat"),
    "stride as channels": Rule(("Conv",), convolutions.stride_as_channels, "its stride is folded into its channels"),
    "stride as a Slice": Rule(("Conv", *POOLS), convolutions.stride_as_slice, "a Slice takes the place of its stride"),
    "in tiles": Rule(("Conv",), convolutions.in_tiles, "it runs on four parts of its longest axis"),
    "one group": Rule(CONVOLUTIONS, convolutions.one_group, "its groups are folded into its weights"),
    "each group alone": Rule(CONVOLUTIONS, convolutions.each_group_alone, "each of its groups is a convolution"),
    "as a Conv": Rule(("ConvTranspose",), convolutions.as_plain_conv, "it is a Conv over an input spread out by zeros"),
    "as a sum": Rule(("Concat",), convolutions.concat_as_sum, "it is a sum of Convs that place its operands"),
    "as a depthwise Conv": Rule(("AveragePool",), pools.as_depthwise_conv, "it is a depthwise Conv"),
    "as a global pool": Rule(("ReduceMean", "ReduceMax"), pools.as_global_pool, "it is a global pool"),
    "as smaller pools": Rule(("MaxPool",), pools.as_smaller_pools, "it is a chain of pools of size 3"),
    "as maxima": Rule(("MaxPool",), pools.as_maxima, "it is the Max of slices"),
    "windows side by side": Rule(("MaxPool",), pools.windows_side_by_side, "a MatMul lays out its windows first"),
    "indices by ArgMax": Rule(("MaxPool",), pools.indices_by_argmax, "its indices come from an ArgMax"),
    "as a matrix product": Rule(pools.LINEAR, pools.as_products, "it is one MatMul for each axis"),
    "as a selection": Rule(("Resize",), pools.as_selection, "it picks its elements by their indices"),
    "as a Concat": Rule(("Pad",), indexing.pad_as_concat, "it is a Concat"),
    "as a Gather": Rule(indexing.MOVING, indexing.as_gather, "it is a Gather with constant indices"),
    "on a matrix": Rule(elementwise.OF_ONE_TENSOR, elementwise.on_a_matrix, "it runs on a tensor of two axes"),
    "in full size": Rule(("Add", "Div", "Mul", "Sub"), elementwise.in_full_size, "its constant is not broadcast"),
    "scale down": Rule((*scaling.NORMS, "Sqrt"), scaling.scale_down, "it is scaled down, so that no square overflows"),
    "scale first": Rule(("Div", "Mul"), scaling.scale_first, "it comes before the product, which then cannot overflow"),
    "balance channels": Rule(
        ("Conv", "MatMul"), scaling.balance_channels, "the small channels of its input are enlarged, and lose less"
    ),
    "Max barrier": Rule((), partial(barriers.before, barriers.own_maximum), "Max(x, x) keeps it from being fused"),
    "Neg barrier": Rule((), partial(barriers.before, barriers.negated_twice), "two Negs keep it from being fused"),
    "Conv barrier": Rule((), partial(barriers.before, barriers.unit_conv), "a Conv by ones keeps it from being fused"),
    "Relu barrier": Rule((), partial(barriers.before, barriers.two_relus), "two Relus keep it from being fused"),
}
"""Entries name their cures by these keys, so a key stays as it is."""
SENTENCES = {name: rule.does for name, rule in RULES.items()}
FOR_LOSSES = {
    "float16 overflow": ("scale down", "scale first"),
    "shared scale": ("balance channels",),
    "coarse step": ("balance channels",),
}
"""The rules that may cure a `lossy` model, by the cause of its loss."""
