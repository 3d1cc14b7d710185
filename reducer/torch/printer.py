"""Prints a graph as a `model.py` that imports only torch and NumPy."""

import ast
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from nnrepro.compare import Array, is_float
from nnrepro.reducer.graph import Fill, Graph, Node, Source
from nnrepro.reducer.torch import layers
from nnrepro.reducer.torch.calls import Call, Ref, torch_dtype
from nnrepro.reducer.torch.statements import called, dotted, expression, forward_body

LITERAL_ELEMENTS = 12
_HELPERS = {
    "rand": """def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)""",
    "randint": """def randint(*shape, seed, low, high, dtype=torch.int64):
    return torch.tensor(np.random.RandomState(seed).randint(low, high, shape)).to(dtype)""",
}
_ROLES = {"weight": "w", "bias": "b", "running_mean": "mean", "running_var": "var"}
_IMPORTS = {"np": "import numpy as np", "torch": "import torch", "F": "import torch.nn.functional as F"}


@dataclass(frozen=True)
class Style:
    parameters: Collection[str] = ()
    """The constants that were `nn.Parameter`s."""
    operators: bool = True
    """`x + y` for `x.add(y)`."""


def plain_array(array: Array) -> Array:
    """As a dtype that NumPy's own files can hold."""
    return np.asarray(array.astype(np.float32) if array.dtype.isbuiltin == 2 else array, order="C")


def _tensor(source: Source, load: Callable[[], str]) -> str:
    array, fill, dtype = source.array, source.fill, torch_dtype(source.array.dtype)
    typed = {} if array.dtype == np.float32 else {"dtype": dtype}
    shape = array.shape or ((),)
    if fill is None and 0 < array.size <= LITERAL_ELEMENTS:
        short = (
            np.array([float(str(v)) for v in array.ravel()]).reshape(array.shape)
            if array.dtype == np.float32
            else plain_array(array)
        )
        made = called("torch.tensor", short.tolist(), **({} if array.dtype in (np.int64, np.bool_) else typed))
    elif fill is None and array.size:
        made = called("torch.from_numpy", ast.parse(load(), mode="eval").body)
        made = called(ast.Attribute(made, "to"), dtype) if array.dtype.isbuiltin == 2 else made
    elif fill is None or (fill.high is None and fill.low in (0, 1)):
        made = called("torch.ones" if fill and fill.low else "torch.zeros", *shape, **typed)
    elif fill.high is None:
        made = called("torch.full", array.shape, float(fill.low) if is_float(array) else fill.low, **typed)
    elif is_float(array):
        bounds = {} if (fill.low, fill.high) == (-1, 1) else {"low": fill.low, "high": fill.high}
        made = called("rand", *array.shape, seed=fill.seed, **bounds, **typed)
    else:
        typed = {} if array.dtype == np.int64 else typed
        made = called("randint", *array.shape, seed=fill.seed, low=fill.low, high=fill.high, **typed)
    text = ast.unparse(made)
    if source.order == (0, 2, 3, 1):
        return f"{text}.to(memory_format=torch.channels_last)"
    return (
        f"{text}.permute{source.order}.contiguous().permute{tuple(np.argsort(source.order).tolist())}"
        if source.order
        else text
    )


def _constructor(call: Call) -> str:
    config, positional = dict(call.config), []
    for name, parameter in layers.parameters_of(call.name).items():
        if parameter.default is not inspect.Parameter.empty:
            break
        positional.append(config.pop(name))
    return ast.unparse(called(call.target, *positional, **config))


class Names:
    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def take(self, stem: str) -> str:
        self._used[stem] += 1
        return stem if self._used[stem] == 1 else f"{stem}{self._used[stem]}"


def _stem(graph: Graph, name: str) -> str:
    source = graph.sources[name]
    reader = next(iter(graph.consumers.get(name, ())), None)
    for place, leaf in reader.call.leaves() if reader else ():
        if reader and leaf == Ref(reader.inputs.index(name)) and (short := _ROLES.get(reader.call.role(place))):
            return short
    if not is_float(source.array):
        return "mask" if source.array.dtype == np.bool_ else "i"
    return "x" if source.is_input else "c"


def source_names(graph: Graph) -> dict[str, str]:
    """Short names, in order of first use."""
    names = Names()
    used = dict.fromkeys(name for node in graph.nodes for name in node.inputs) | dict.fromkeys(graph.sources)
    return {name: names.take(_stem(graph, name)) for name in used if name in graph.sources}


def _layers(graph: Graph, tensor: Callable[[str], str]) -> tuple[dict[int, str], list[str]]:
    """Each layer's attribute, and the lines that build them."""
    names, attributes, lines = Names(), {}, []
    for node in graph.nodes:
        call: Call = node.call
        if call.is_layer:
            stem = "norm" if "Norm" in call.name else re.sub(r"\dd$", "", call.name).lower().rstrip("0123456789")
            attribute = attributes[node.key] = names.take(stem)
            lines.append(f"self.{attribute} = {_constructor(call)}")
            for part, ref in call.state.items():
                source = graph.sources[node.inputs[ref.position]]
                is_default = "Norm" in call.name and source.fill == Fill(layers.NORM_DEFAULTS[part])
                if not (is_default and source.array.dtype == np.float32):
                    lines.append(f"self.{attribute}.{part}.data = {tensor(node.inputs[ref.position])}")
    return attributes, lines


def print_model(graph: Graph, style: Style, load: Callable[[str, Array], str], header: str = "") -> str:
    """`load` gives the expression that reads an array too large to spell out, and `header` what it needs."""
    spelled = source_names(graph)

    def tensor(name: str) -> str:
        return _tensor(graph.sources[name], lambda: load(spelled[name], graph.sources[name].array))

    attributes, init = _layers(graph, tensor)
    in_layers = {(node.key, ref.position) for node in graph.nodes for ref in node.call.state.values()}
    read = {n for node in graph.nodes for p, n in enumerate(node.inputs) if (node.key, p) not in in_layers}
    inputs = [name for name in spelled if graph.sources[name].is_input]
    for name in spelled:
        if name not in inputs and (name in read or name in graph.outputs):
            is_parameter = name in style.parameters and is_float(graph.sources[name].array)
            init.append(
                f"self.{spelled[name]} = nn.Parameter({tensor(name)})"
                if is_parameter
                else f"self.register_buffer({spelled[name]!r}, {tensor(name)})"
            )

    placeholders: list[str] = []

    def fresh(node: Node, name: str) -> str:
        placeholders.append(name)
        return f"v{len(placeholders) - 1}_"

    names = {name: short if name in inputs else f"self.{short}" for name, short in spelled.items()}
    body = ast.Module(forward_body(graph, names, attributes, fresh, style.operators), [])
    # Names are given once it is known which values were inlined, so that they count up without gaps.
    local, final = Names(), {}
    for leaf in (leaf for statement in body.body for leaf in ast.walk(statement)):
        if isinstance(leaf, ast.Name) and (number := re.fullmatch(r"v(\d+)_", leaf.id)):
            if leaf.id not in final:
                final[leaf.id] = local.take("out" if placeholders[int(number[1])] in graph.outputs else "y")
            leaf.id = final[leaf.id]

    examples = ast.unparse(expression(tuple(dotted(spelled[name]) for name in inputs)))
    lines = ["class Model(nn.Module):"]
    lines += (
        ["    def __init__(self):", *(f"        {line}" for line in ("super().__init__()", *init)), ""] if init else []
    )
    lines += [f"    def forward({', '.join(['self', *(spelled[name] for name in inputs)])}):"]
    lines += [f"        {ast.unparse(statement)}" for statement in body.body]
    lines += ["", "", "def build():", *(f"    {spelled[name]} = {tensor(name)}" for name in inputs)]
    code = "\n".join([*lines, f"    return Model().eval(), {examples}", ""])
    code = "\n\n\n".join(
        [helper for name, helper in _HELPERS.items() if re.search(rf"(?<![.\w]){name}\(", code)] + [code]
    )
    code = f"{header}\n\n\n{code}" if header and "DATA" in code else code
    imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<![.\w]){name}\.", code)]
    return "\n".join([*imports, "from torch import nn", "", "", code])
