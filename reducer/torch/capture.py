"""Captures a PyTorch model in one form after another, and checks each against eager."""

import contextlib
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from nnrepro.compare import compare
from nnrepro.fragment import TorchFragment
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.torch.dialect import TorchDialect
from nnrepro.reducer.torch.origins import steps_of, with_origins
from nnrepro.reducer.torch.printer import Style
from nnrepro.reducer.torch.record import record
from nnrepro.reducer.torch.tidy import with_indexing
from nnrepro.runners import torch_models
from nnrepro.runners.torch_models import copied, nesting, tensors_in, to_numpy, unoptimised
from nnrepro.text import one_line

Model = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


class Form(NamedTuple):
    name: str
    level: str
    """One of `record`'s, or "export"."""
    public: bool = True
    operators: bool = True


def _both_spellings(name: str, level: str) -> list[Form]:
    return [Form(name, level), Form(f"{name}, spelled as ATen", level, public=False)]


_LAST = _both_spellings("make_fx's ops", "core")
FORMS = {
    ".py": [
        Form("torch-level calls", "layers"),
        Form("torch-level calls, spelled without operators", "layers", operators=False),
        *_both_spellings("torch.export's ops", "export"),
        *_LAST,
    ],
    ".pt": _both_spellings("TorchScript's ops", "ops") + _LAST,
    ".pt2": _both_spellings("the exported ops", "functions") + _LAST,
}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The user's code runs in this process: keep it off standard output, and off a notebook's generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _require_agreement(dialect: TorchDialect, graph: Graph, model: Model) -> None:
    module, inputs = model[0], copied(model[1])
    with torch.no_grad(), unoptimised():
        expected = tensors_in(nesting(module(*inputs)))
    trace, final = dialect.run(graph)
    # The recorder names the inputs first, from v1 on.
    kept = [(tensor, f"v{position + 1}") for position, tensor in enumerate(inputs) if f"v{position + 1}" in final]
    pairs = [*zip(expected, graph.outputs, strict=True), *kept]
    actual, wanted = [to_numpy(final[name]) for _, name in pairs], [to_numpy(tensor) for tensor, _ in pairs]
    # Recording turns off some fused kernels, so this allows for their rounding.
    found = compare(actual, wanted, [f"result {n}" for n in range(len(pairs))], precision="float16")
    if found.difference and (found.difference.kind in ("shape", "dtype") or not _is_random(module, model[1])):
        raise ValueError(f"it does not agree with eager ({found.message})")
    graph.trace.append(trace)


def _is_random(module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> bool:
    before = torch.get_rng_state()
    with torch.no_grad():
        module(*copied(examples))
    return not torch.equal(before, torch.get_rng_state())


def capture(model: Model, form: Form) -> tuple[TorchDialect, Graph]:
    (module, inputs), (name, level, public, operators) = model, form
    if level == "export":
        module = torch.export.export(module, copied(inputs)).module()
    steps = steps_of(module)
    graph, parameters = record(module, inputs, "functions" if level == "export" else level, public)
    graph = with_origins(graph, steps)
    if public and (level != "layers" or isinstance(module, torch.fx.GraphModule)):
        graph = with_indexing(graph)
    # A constant that is written to would carry state from one run into the next.
    written = {root for node in graph.nodes for root in graph.written_by(node)} & graph.sources.keys()
    graph = graph.with_sources({root: replace(graph.sources[root], is_input=True) for root in written})
    dialect = TorchDialect(name, Style(parameters, operators))
    _require_agreement(dialect, graph, model)
    return dialect, graph


def forms(fragment: TorchFragment, lost: Callable[[str], None]) -> Iterator[tuple[TorchDialect, Graph]]:
    """The forms that agree with eager, from the closest to the user's code. `lost` hears of the others."""
    with quietly():
        model = torch_models.load(**fragment.to_wire())
    suffix = ".pt" if fragment.is_torchscript else fragment.path.suffix.lower()
    for form in FORMS[suffix]:
        try:
            with quietly():
                made = capture(model, form)
        except Exception as error:  # whatever the user's model does to a form, the next may cope
            lost(f"{form.name}: {one_line(error, 160)}")
        else:
            yield made
