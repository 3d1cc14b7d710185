"""Says which values and which dtypes a failure needs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.core.verdict import Stage
from nnrepro.reducer.ir.graph import Fill, Graph, Source
from nnrepro.reducer.search.explainer import FAILS, Explainer

LARGE = 16
MOST_SOURCES = 8
"""Past this many tensors with one kind of value, the sentence is about all of them together."""


class _Kind(NamedTuple):
    name: str
    places: Callable[[Array], Array]
    """Marks the elements of this kind."""


def _is_denormal(array: Array) -> Array:
    if not is_float(array):
        return np.zeros(array.shape, bool)
    return np.asarray((array != 0) & (np.abs(array) < ml_dtypes.finfo(array.dtype).smallest_normal))


_SPECIAL = (
    _Kind("NaN", np.isnan),
    _Kind("infinite", np.isinf),
    _Kind("denormal", _is_denormal),
)
_ORDINARY = (
    _Kind("negative", lambda array: np.isfinite(array) & (array < 0)),
    _Kind("zero", lambda array: array == 0),
    _Kind(f"past {LARGE} in size", lambda array: np.isfinite(array) & (np.abs(array.astype(np.float64)) > LARGE)),
)


def _numbers(explainer: Explainer) -> dict[str, Source]:
    """Return the tensors whose values can matter. A compiler that has yet to run the model has seen only constants."""
    has_run = explainer.problem.verdict.stage in (Stage.RUN, Stage.COMPARE)
    return {
        name: source
        for name, source in explainer.graph.sources.items()
        if name in explainer.graph.consumers
        and not source.structural
        and source.array.dtype.kind not in "bcO"
        and (has_run or not source.is_input)
    }


def _without(source: Source, kind: _Kind) -> Source:
    """Return the tensor with plain positive numbers in place of those of this kind."""
    places = kind.places(source.array)
    if not places.any():
        return source
    if source.fill and source.fill.high is not None:  # it is drawn again, so that it can be written as a seed
        low, high = (0.5, 1.5) if is_float(source.array) else (1, 8)
        return source.filled(Fill(low, high, source.fill.seed))
    if places.all():
        return source.filled(Fill(1))
    return replace(source, array=np.where(places, 1, source.array).astype(source.array.dtype), fill=None)


def _all_without(graph: Graph, names: Collection[str], kind: _Kind) -> Graph:
    return graph.with_sources({n: graph.sources[n].in_each_call(lambda one: _without(one, kind)) for n in names})


def _sentence(explainer: Explainer, name: str, kind: _Kind, result: str) -> str:
    node = explainer.graph.consumers[name][0]
    operand = explainer.dialect.operand_name(node, node.inputs.index(name))
    if explainer.graph.sources[name].array.size > 1:
        operand = f"some of {operand}"
    return f"{explainer.title(node)}: {operand} has to be {kind.name}; it {result} with a plain positive value"


def _vary(explainer: Explainer, kind: _Kind) -> None:
    graph = explainer.graph
    numbers = _numbers(explainer)
    names = [name for name in numbers if any(kind.places(one.array).any() for one in numbers[name].versions)]
    result = explainer.result(_all_without(graph, names, kind)) if names else None
    sentences = []
    if result not in (None, FAILS) and len(names) <= MOST_SOURCES:
        for name in names:
            alone = explainer.result(_all_without(graph, [name], kind))
            if alone and alone != FAILS:
                sentences.append(_sentence(explainer, name, kind, alone))
    if sentences:
        explainer.found.conditions += sentences
    else:
        explainer.report(result, "the model", f"with no value that is {kind.name}")


def vary_special_values(explainer: Explainer) -> None:
    for kind in _SPECIAL:
        _vary(explainer, kind)


def vary_ordinary_values(explainer: Explainer) -> None:
    for kind in _ORDINARY:
        _vary(explainer, kind)


def _as_type(source: Source, dtype: str) -> Source:
    # A seed draws other numbers as an integer than as a float, so only a constant keeps its fill.
    keeps_fill = source.fill and (source.fill.high is None or is_float(source.array) == (dtype == "float32"))
    changed = replace(source, array=source.array.astype(dtype), fill=None)
    return changed.filled(source.fill) if source.fill and keeps_fill else changed


def vary_dtypes(explainer: Explainer) -> None:
    """Try each unusual dtype as float32, and a narrow integer first as int64."""
    graph = explainer.graph
    data = {name: source for name, source in graph.sources.items() if not source.structural}
    present = {source.array.dtype.name: source.array.dtype.kind for source in data.values()}
    for dtype, kind in present.items():
        if dtype == "float32" or kind in "bcO":
            continue
        names = [name for name, source in data.items() if source.array.dtype.name == dtype]
        for other in ("int64", "float32") if kind in "iu" and dtype != "int64" else ("float32",):
            changed = {name: data[name].in_each_call(partial(_as_type, dtype=other)) for name in names}
            result = explainer.result(graph.with_sources(changed))
            explainer.report(result, "the model", f"with {other} in place of {dtype}")
            if result not in (None, FAILS):
                break
