"""Prints a graph's calls as the body of `forward`. It builds syntax trees, so text stays text."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from nnrepro.reducer.graph import Graph, Node
from nnrepro.reducer.torch.calls import Call, Ref, map_leaves

INLINE_WIDTH = 48
"""An expression up to this long goes straight into its only reader."""

_BINARY: dict[str, type[ast.operator]] = {
    "add": ast.Add,
    "sub": ast.Sub,
    "mul": ast.Mult,
    "div": ast.Div,
    "truediv": ast.Div,
    "pow": ast.Pow,
    "matmul": ast.MatMult,
    "floordiv": ast.FloorDiv,
    "mod": ast.Mod,
    "remainder": ast.Mod,
    "and": ast.BitAnd,
    "or": ast.BitOr,
    "xor": ast.BitXor,
    "lshift": ast.LShift,
    "rshift": ast.RShift,
}
_COMPARISONS = {"eq": ast.Eq, "ne": ast.NotEq, "lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE}
_UNARY = {"neg": ast.USub, "invert": ast.Invert}


def dotted(name: str) -> ast.expr:
    root, *path = name.split(".")
    found: ast.expr = ast.Name(root)
    for part in path:
        found = ast.Attribute(found, part)
    return found


def expression(value: Any) -> ast.expr:
    if isinstance(value, ast.expr):
        return value
    if isinstance(value, tuple | list):
        return (ast.Tuple if isinstance(value, tuple) else ast.List)([expression(item) for item in value])
    if isinstance(value, Mapping):
        return ast.Dict([expression(key) for key in value], [expression(item) for item in value.values()])
    if isinstance(value, slice):
        return called("slice", value.start, value.stop, value.step)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return dotted(str(value))
    if isinstance(value, complex):
        return called("complex", value.real, value.imag)
    if isinstance(value, float) and not math.isfinite(value):
        return called("float", str(value))
    if type(value) in (int, float) and math.copysign(1, value) < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    return ast.Constant(value)


def called(function: str | ast.expr, /, *args: Any, **kwargs: Any) -> ast.expr:
    target = dotted(function) if isinstance(function, str) else function
    keywords = [
        ast.keyword(key, expression(value)) for key, value in kwargs.items() if key.isidentifier() and key != "from"
    ]
    others = {key: value for key, value in kwargs.items() if not key.isidentifier() or key == "from"}
    return ast.Call(
        target, list(map(expression, args)), keywords + [ast.keyword(None, expression(others))] * bool(others)
    )


def _index(index: Any) -> ast.expr:
    if isinstance(index, slice):
        parts = (index.start, index.stop, None if index.step == 1 else index.step)
        return ast.Slice(*(None if part is None else expression(part) for part in parts))
    return ast.Tuple([_index(item) for item in index]) if isinstance(index, tuple) else expression(index)


def _operator(call: Call) -> ast.expr | ast.stmt | None:
    """The call written with an operator, if it has one."""
    name, args = call.name, call.args
    bare = name.strip("_")
    if call.kwargs:
        return None
    if len(args) == 1 and bare in _UNARY and not (name.endswith("_") and not name.endswith("__")):
        return ast.UnaryOp(_UNARY[bare](), args[0])
    if len(args) != 2 or isinstance(args[1], str | tuple | list):
        return None
    left, right = map(expression, args)
    if name == f"{bare}_" or (name.startswith("__i") and bare[1:] in _BINARY):
        operator = _BINARY.get(bare if name == f"{bare}_" else bare[1:])
        return (
            ast.AugAssign(left, operator(), right)
            if operator and isinstance(left, ast.Name) and call.result is None
            else None
        )
    if bare in _BINARY:
        return ast.BinOp(left, _BINARY[bare](), right)
    if name.startswith("__r") and bare[1:] in _BINARY:
        return ast.BinOp(right, _BINARY[bare[1:]](), left)
    return ast.Compare(left, [_COMPARISONS[bare]()], [right]) if bare in _COMPARISONS else None


def _spelled(call: Call, layer: str, operators: bool) -> ast.expr | ast.stmt:
    """`call` has expressions in place of its references."""
    if call.is_layer:
        return called(f"self.{layer}", *call.args, **call.kwargs)
    if not call.target.startswith("Tensor."):
        return called(call.target, *call.args, **call.kwargs)
    if call.name in ("__getitem__", "__setitem__"):
        item = ast.Subscript(call.args[0], _index(call.args[1]))
        return item if call.name == "__getitem__" else ast.Assign([item], expression(call.args[2]), lineno=0)
    if (operators or call.name.endswith("__")) and (short := _operator(call)):
        return short
    member = ast.Attribute(expression(call.args[0]), call.name)
    return called(member, *call.args[1:], **call.kwargs) if callable(getattr(torch.Tensor, call.name)) else member


def _resolved(value: Any, known: Mapping[int, ast.expr], otherwise: ast.expr | None = None) -> Any:
    return map_leaves(value, lambda _, leaf: known[leaf.position] if isinstance(leaf, Ref) else otherwise or leaf)


def returned(graph: Graph) -> Any:
    """The names of the outputs, nested as the user's were as far as they go."""
    if graph.nesting is None:
        return graph.outputs[0] if len(graph.outputs) == 1 else graph.outputs
    depths: dict[str, int] = {}
    map_leaves(graph.nesting, lambda place, name: depths.setdefault(name, len(place)))
    spare = [name for name in graph.outputs if name not in depths]
    # New outputs take the places of those that are gone, the deepest first.
    vacant = sorted((name for name in depths if name not in graph.outputs), key=lambda name: -depths[name])
    heirs = dict(zip(vacant, spare, strict=False))

    def filled(value: Any) -> Any:
        if isinstance(value, str):
            return value if value in graph.outputs else heirs.get(value)
        if isinstance(value, dict):
            return {key: item for key, inner in value.items() if (item := filled(inner))}
        return type(value)(filter(None, map(filled, value)))

    nested, rest = filled(graph.nesting), spare[len(vacant) :]
    return (nested, *rest) if rest else nested


def forward_body(
    graph: Graph, names: dict[str, str], layers: Mapping[int, str], fresh: Callable[[Node, str], str], operators: bool
) -> list[ast.stmt]:
    """`names` spells the sources, `layers` the layers; `fresh` names a node's output."""
    reads = Counter(name for node in graph.nodes for name in node.inputs) + Counter(graph.outputs)
    body: list[tuple[str | None, ast.stmt]] = []

    def inlined(name: str) -> ast.expr:
        """Only the statement just before can move into this one without changing the order of effects."""
        if body and body[-1][0] == name and reads[name] == 1:
            statement = body[-1][1]
            if isinstance(statement, ast.Assign) and len(ast.unparse(statement.value)) <= INLINE_WIDTH:
                body.pop()
                return statement.value
        return dotted(names[name])

    for node in graph.nodes:
        call: Call = node.call
        order = list(range(len(node.inputs)))
        if call.name == "__setitem__":  # Python evaluates the value first
            order.sort(key=lambda position: Ref(position) != call.args[2])
        operands = {}
        for position in reversed(order):
            is_target = position in node.writes and call.name == "__setitem__"
            operands[position] = dotted(names[node.inputs[position]]) if is_target else inlined(node.inputs[position])
        bound = replace(call, args=_resolved(call.args, operands), kwargs=_resolved(call.kwargs, operands))
        spelled = _spelled(bound, layers.get(node.key, ""), operators)
        if isinstance(spelled, ast.stmt) or call.result is None:
            body.append((None, spelled if isinstance(spelled, ast.stmt) else ast.Expr(spelled)))
            continue
        names |= {name: fresh(node, name) if reads[name] else "_" for name in node.outputs}
        target = _resolved(call.result, dict(enumerate(dotted(names[name]) for name in node.outputs)), ast.Name("_"))
        target = tuple(target) if isinstance(target, list) else target
        body.append(
            (node.outputs[0] if call.result == Ref(0) else None, ast.Assign([expression(target)], spelled, lineno=0))
        )
    values = {name: inlined(name) for name in reversed(graph.outputs)} if graph.nesting is None else {}
    result = map_leaves(returned(graph), lambda _, name: values.get(name) or dotted(names[name]))
    return [statement for _, statement in body] + [ast.Return(expression(result))]
