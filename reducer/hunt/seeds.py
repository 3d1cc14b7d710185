"""Loads entries as graphs that a hunt can change."""

import contextlib

from nnrepro.corpus.entry import Entry
from nnrepro.errors import InputError
from nnrepro.fragment import OnnxFragment
from nnrepro.reducer.edits import trace_of
from nnrepro.reducer.hunt.neighbours import MOST_NODES, Seed
from nnrepro.reducer.passes.sizes import squeezed
from nnrepro.reducer.store import Store
from nnrepro.runners.references import SMALL_ELEMENTS, Invalid, References

SQUEEZED_SIZE = 4


def _as_seed(entry: Entry, references: References, store: Store) -> Seed | None:
    fragment = entry.fragment()
    if isinstance(fragment, OnnxFragment):
        from nnrepro.reducer.hunt.onnx_ops import OnnxVocabulary
        from nnrepro.reducer.onnx.dialect import forms

        opset = max((one.version for one in fragment.model.opset_import if one.domain in ("", "ai.onnx")), default=1)
        return Seed(entry.name, *next(forms(fragment, references, store)), OnnxVocabulary(opset))
    from nnrepro.reducer.hunt.torch_ops import TorchVocabulary
    from nnrepro.reducer.torch import capture

    form = next(capture.forms(fragment, lambda reason: None), None)
    return form and Seed(entry.name, *form, TorchVocabulary())


def load_seed(entry: Entry, references: References, store: Store) -> Seed | None:
    """`None` for an entry that is too large, or that cannot be captured."""
    with contextlib.suppress(Invalid, InputError):
        seed = _as_seed(entry, references, store)
        if seed and len(seed.graph.nodes) <= MOST_NODES:
            graph = seed.graph
            if sum(source.array.size for source in graph.sources.values()) > SMALL_ELEMENTS:
                graph = squeezed(seed.dialect, graph, SQUEEZED_SIZE)
            trace_of(seed.dialect, graph)
            return Seed(seed.name, seed.dialect, graph, seed.vocabulary)
    return None
