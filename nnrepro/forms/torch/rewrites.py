"""Exact rewrites of PyTorch calls, with which `nnrepro fix` gets a model past a compiler's faults."""

import ast
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from nnrepro.core.arrays import Array
from nnrepro.core.fragment import Fragment
from nnrepro.forms.torch.dialect.calls import Call, Ref, map_leaves, with_call
from nnrepro.forms.torch.dialect.dialect import TorchDialect
from nnrepro.forms.torch.dialect.printer import print_model
from nnrepro.reducer.fix.mender import Mender
from nnrepro.reducer.fix.values import Values
from nnrepro.reducer.ir.dialect import GraphRequest
from nnrepro.reducer.ir.edits import cut_to, pruned
from nnrepro.reducer.ir.graph import Graph, Node, Source, Trace
from nnrepro.runners.worker.torch_models import to_numpy

MOST_GROUPS = MOST_TAPS = 32
WHOLE = slice(None)


class Tensor(NamedTuple):
    """Stands for a value of the graph among the arguments of a new call."""

    name: str


class Site:
    """One call that a rule is applied to, and the calls that take its place."""

    def __init__(self, graph: Graph, node: Node, values: Values, names: dict[str, str], keys: Iterator[int]) -> None:
        """`names` has today's name for each value that an earlier rewrite has replaced."""
        self.graph, self.node, self.values, self._names, self._keys = graph, node, values, names, keys
        self.call: Call = node.call.mapped(
            lambda _, leaf: node.inputs[leaf.position] if isinstance(leaf, Ref) else leaf
        )
        self.nodes: list[Node] = []
        self.sources: dict[str, Source] = {}

    def tensor(self, name: str) -> Tensor:
        return Tensor(self._names.get(name, name))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return a value's shape, if it is the same in every call."""
        shapes = {array.shape for array in self.values.versions(name)}
        return shapes.pop() if len(shapes) == 1 else None

    def constant(self, array: Array) -> Tensor:
        name = f"constant {next(self._keys)}"
        self.sources[name] = Source(array, is_input=False)
        return Tensor(name)

    def add(self, target: str, *args: Any, is_a_view: bool = False, **kwargs: Any) -> Tensor:
        key, inputs = next(self._keys), list[str]()

        def referred(value: Any) -> Any:
            if isinstance(value, Tensor):
                inputs.append(value.name)
                return Ref(len(inputs) - 1)
            return list(map(referred, value)) if isinstance(value, list) else value

        call = Call(target, tuple(map(referred, args)), kwargs, region=self.node.call.region)
        bare = Node(key, "", tuple(inputs), (f"rewritten {key}",), None, origin=self.node.origin)
        self.nodes.append(with_call(replace(bare, view_of=0 if is_a_view else None), call))
        return Tensor(bare.outputs[0])

    def sliced(self, x: Tensor, axis: int, part: slice) -> Tensor:
        return self.add("Tensor.__getitem__", x, (*[WHOLE] * axis, part), is_a_view=True)


Replaced = tuple[str, Tensor] | None
"""A rule returns the old value and the one that takes its place, or `None` where it does not apply."""


def _only_slice(index: Any, rank: int) -> tuple[int, slice] | None:
    """Return the axis and the slice of an index that takes all of every other axis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if ... in parts:
        parts[parts.index(...) : parts.index(...) + 1] = [WHOLE] * (rank - len(parts) + 1)
    chosen = [(axis, part) for axis, part in enumerate(parts) if part != WHOLE]
    if len(chosen) != 1 or not isinstance(part := chosen[0][1], slice):
        return None
    return chosen[0] if all(isinstance(n, int | None) for n in (part.start, part.stop, part.step)) else None


def _is_seen_through_a_view(graph: Graph, node: Node, base: str) -> bool:
    position = graph.nodes.index(node)
    views = {name for other in graph.nodes[:position] for name in other.outputs if graph.root(name) == base} - {base}
    return not views.isdisjoint(itertools.chain(graph.outputs, *(n.inputs for n in graph.nodes[position + 1 :])))


def _write(site: Site) -> tuple[Any, ...] | None:
    """Return the tensor, the index and the value of `x[index] = value`, or of `x[index].copy_(value)`."""
    if site.call.name == "__setitem__":
        return site.call.args
    graph, is_a_copy = site.graph, site.call.name == "copy_" and len(site.call.args) == 2
    view = graph.producer.get(site.call.args[0]) if is_a_copy else None
    if not view or view.call.name != "__getitem__" or any(name in graph.consumers for name in site.node.outputs):
        return None
    return (view.inputs[0], view.call.args[1], site.call.args[1]) if len(view.inputs) == 1 else None


def write_as_cat(site: Site) -> Replaced:
    if not (write := _write(site)):
        return None
    base, index, value = write
    shape = site.shape(base)
    found = shape and isinstance(value, str) and _only_slice(index, len(shape))
    # The caller sees a write to an input, and a view sees a write to what it is a view of.
    is_shared = base in site.values.whole.sources or site.graph.root(base) != base
    if not (shape and found) or is_shared or _is_seen_through_a_view(site.graph, site.node, base):
        return None
    axis, part = found
    (start, stop, step), x, new = part.indices(shape[axis]), site.tensor(base), site.tensor(value)
    written = (*shape[:axis], len(range(start, stop, step)), *shape[axis + 1 :])
    if site.values.versions(value)[0].dtype != site.values.versions(base)[0].dtype or not written[axis]:
        return None
    if site.shape(value) != written:
        new = site.add("Tensor.expand", new, written, is_a_view=True)
    if step == 1:
        ends = [
            [site.sliced(x, axis, end)] if range(shape[axis])[end] else [] for end in (slice(start), slice(stop, None))
        ]
        return base, site.add("torch.cat", [*ends[0], new, *ends[1]], axis)
    if start >= step or written[axis] * step != shape[axis]:
        return None
    lanes = [new if lane == start else site.sliced(x, axis, slice(lane, None, step)) for lane in range(step)]
    return base, site.add("Tensor.reshape", site.add("torch.stack", lanes, axis + 1), shape, is_a_view=True)


def norm_as_formula(site: Site) -> Replaced:
    state = {part: site.graph.sources.get(name) for part, name in site.call.state.items()}  # type: ignore[call-overload]
    arrays = {part: source.array.astype(np.float64) for part, source in state.items() if source}
    if not site.call.target.startswith("nn.BatchNorm") or "running_var" not in arrays:
        return None
    (name,) = site.call.args
    x = site.values.versions(name)[0]
    scale = arrays.get("weight", 1) / np.sqrt(arrays["running_var"] + site.call.config.get("eps", 1e-5))
    shift = arrays.get("bias", 0) - arrays["running_mean"] * scale
    scale, shift = (site.constant(one.reshape(-1, *[1] * (x.ndim - 2)).astype(x.dtype)) for one in (scale, shift))
    return site.node.outputs[0], site.add("torch.add", site.add("torch.mul", site.tensor(name), scale), shift)


def _convolution(call: Call) -> dict[str, Any] | None:
    """Return a convolution's arguments by name."""
    if call.name not in ("conv1d", "conv2d", "conv3d") or call.formulas():
        return None
    given = dict(zip(("input", "weight", "bias", "stride", "padding", "dilation", "groups"), call.args, strict=False))
    return given | dict(call.kwargs)


def each_group_alone(site: Site) -> Replaced:
    call = site.call
    if not (given := _convolution(call)):
        return None
    groups, names = given.pop("groups", 1), [given.pop(name, None) for name in ("input", "weight", "bias")]
    weight = site.shape(names[1])
    if not (weight and 1 < groups <= MOST_GROUPS and site.values.versions(names[0])[0].ndim == len(weight)):
        return None

    def operands(group: int) -> Iterator[Tensor]:
        for name, axis, size in zip(names, (1, 0, 0), (weight[1], *[weight[0] // groups] * 2), strict=True):
            if name:
                yield site.sliced(site.tensor(name), axis, slice(group * size, (group + 1) * size))

    parts = [site.add(call.target, *operands(group), **given) for group in range(groups)]
    return site.node.outputs[0], site.add("torch.cat", parts, 1)


def conv_as_product(site: Site) -> Replaced:
    """Stack what each place of the kernel reads, and multiply by the weight. That need not be a constant then."""
    if not (given := _convolution(site.call)) or isinstance(given.get("padding"), str):
        return None
    shape, weight, result = (site.shape(name) for name in (given["input"], given["weight"], site.node.outputs[0]))
    if not (shape and weight and result and len(shape) == len(weight) and math.prod(weight[2:]) <= MOST_TAPS):
        return None
    strides, pads, gaps = (
        np.broadcast_to(given.get(name, default), len(shape) - 2).tolist()
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))
    )
    x, groups = site.tensor(given["input"]), given.get("groups", 1)
    x = site.add("F.pad", x, tuple(np.repeat(pads[::-1], 2).tolist())) if any(pads) else x

    def read_by(tap: tuple[int, ...]) -> Tensor:
        axes = zip(tap, gaps, strides, result[2:], strict=True)
        parts = [slice(at * gap, at * gap + (size - 1) * stride + 1, stride) for at, gap, stride, size in axes]
        return site.add("Tensor.__getitem__", x, (WHOLE, WHOLE, *parts), is_a_view=True)

    def reshaped(tensor: Tensor, *sizes: int) -> Tensor:
        return site.add("Tensor.reshape", tensor, sizes, is_a_view=True)

    stacked = site.add("torch.stack", list(map(read_by, np.ndindex(*weight[2:]))), 2)
    rows = reshaped(site.tensor(given["weight"]), groups, weight[0] // groups, -1)
    product = site.add("torch.matmul", rows, reshaped(stacked, shape[0], groups, -1, math.prod(result[2:])))
    product = reshaped(product, *result)
    if bias := given.get("bias"):
        product = site.add("torch.add", product, reshaped(site.tensor(bias), -1, *[1] * len(pads)))
    return site.node.outputs[0], product


def in_wider_integers(site: Site) -> Replaced:
    """Narrowing the result again wraps it round just as the narrow op would."""
    call = site.call
    if call.name not in ("add", "sub", "mul") or call.kwargs or call.formulas() or site.node.writes:
        return None
    dtype = site.values.versions(site.node.outputs[0])[0].dtype
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        return None
    wide = [site.add("Tensor.int", site.tensor(one)) if isinstance(one, str) else one for one in call.args]
    return site.node.outputs[0], site.add("Tensor.to", site.add(call.target, *wide), getattr(torch, dtype.name))


RULES: dict[str, tuple[Callable[[Site], Replaced], str]] = {
    "as a cat": (write_as_cat, "a new tensor is put together, in place of the write into a slice"),
    "as a formula": (norm_as_formula, "it is a product and a sum"),
    "each group alone": (each_group_alone, "each of its groups is a convolution"),
    "as a matrix product": (conv_as_product, "it is a product of matrices"),
    "in wider integers": (in_wider_integers, "it is computed in int32"),
}
SENTENCES = {name: does for name, (_, does) in RULES.items()}


class TorchMender(Mender):
    dialect: TorchDialect

    def rewritten(self, graph: Graph, rule: str, keys: Collection[int], values: Values) -> Graph:
        new_keys = itertools.count(1 + max(*self.graph.keys, *values.whole.keys, *graph.keys))
        nodes: list[Node] = []
        sources, names = dict(graph.sources), dict[str, str]()
        for node in graph.nodes:
            site = Site(graph, node, values, names, new_keys) if node.key in keys else None
            if site and (replaced := RULES[rule][0](site)):
                nodes += site.nodes
                sources |= site.sources
                names[replaced[0]] = replaced[1].name
            else:
                nodes.append(node.rewired(names))
        if not names:
            return graph
        outputs, nesting = map_leaves((graph.outputs, graph.nesting), lambda _, name: names.get(name, name))
        result = pruned(graph.edited(nodes=tuple(nodes), sources=sources, outputs=outputs, nesting=nesting))
        inputs = {name: source for name, source in values.whole.sources.items() if source.is_input and name in sources}
        return replace(result, sources={name: sources[name] for name in sources if name in {*inputs, *result.sources}})

    def results(self, graph: Graph, trace: Trace) -> list[Array | None]:
        """A trace has each tensor as it was made, and a write may have changed it since. Inputs can change too."""
        tensors = self.dialect.run(graph)[1]
        inputs = [name for name, source in self.graph.sources.items() if source.is_input]
        return [to_numpy(tensors[name]) for name in (*graph.outputs, *inputs)]

    def shown(self, graph: Graph, keys: Collection[int]) -> str:
        piece = cut_to(self.dialect, graph, keys)
        module = ast.parse(print_model(piece, self.dialect.style, lambda name, array: name) if piece else "")
        forwards = [one for one in ast.walk(module) if isinstance(one, ast.FunctionDef) and one.name == "forward"]
        return "\n".join(map(ast.unparse, forwards))


def mender(fragment: Fragment, request: GraphRequest) -> Mender:
    return TorchMender.of(fragment, request)
