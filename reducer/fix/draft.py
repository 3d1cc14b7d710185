"""The whole model with some cures applied, and the proof that it still computes the same."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from nnrepro.core.arrays import Array, is_float
from nnrepro.core.errors import Invalid, NoVerdict
from nnrepro.core.scratch import scratch_folder
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Verdict, invalid
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.reducer.driver.pieces import check_closely
from nnrepro.reducer.fix.mender import Mender
from nnrepro.reducer.fix.values import Values
from nnrepro.reducer.ir.edits import trace_of
from nnrepro.reducer.ir.graph import Graph, Source

LARGEST_DOUBLED = 64
"""In the fresh inputs, a dynamic size is doubled up to here, and a larger one is halved."""
MOST_DEVIATION = {2: 1e-2, 4: 1e-4, 8: 1e-9}
"""By the bytes of its type: how far an output may move, as a share of its largest value, and still be the same."""
EVERY_OP = "Every op"


class Step(NamedTuple):
    """One rule, for the nodes of one op. An entry writes it as "Conv: pad outside"."""

    op: str
    rule: str

    def __str__(self) -> str:
        return f"{self.op}: {self.rule}"

    def keys_in(self, mender: Mender, graph: Graph, scope: Collection[int]) -> list[int]:
        nodes = (node for node in graph.nodes if node.key in scope)
        return [node.key for node in nodes if self.op in (EVERY_OP, mender.dialect.op_name(node))]


def _fresh(source: Source, rng: np.random.RandomState, resize: bool) -> Source:
    """Draw floats with the mean and the spread of the user's, and shuffle all else, so that indices stay in range."""
    source = source.in_call(0)
    if resize and any(source.dynamic):
        axes = zip(source.array.shape, source.dynamic, strict=True)
        source = source.resized(tuple((2 * n if n <= LARGEST_DOUBLED else n // 2) if free else n for n, free in axes))
    array = source.array
    if source.structural or not array.size:
        return source
    if not is_float(array):
        return replace(source, array=rng.permutation(array.ravel()).reshape(array.shape))
    finite = np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0)
    return replace(source, array=np.asarray(rng.normal(finite.mean(), finite.std() or 1, array.shape), array.dtype))


def _deviation(wanted: Array | None, got: Array | None) -> float:
    """Return how far one output is from another, as a multiple of what counts as the same."""
    if wanted is None or got is None or (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return 0 if wanted is got else np.inf
    if not is_float(wanted):
        return 0 if np.array_equal(wanted, got) else np.inf
    limit, is_finite = MOST_DEVIATION.get(wanted.dtype.itemsize, 1e-2), np.isfinite(wanted)
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    if not (np.array_equal(wanted[~is_finite], got[~is_finite], equal_nan=True) and np.isfinite(got[is_finite]).all()):
        return np.inf
    error = np.abs(wanted[is_finite] - got[is_finite]).max(initial=0)
    return float(error and error / (limit * np.abs(wanted[is_finite]).max() or np.finfo(float).tiny))


@dataclass(frozen=True, eq=False)
class Draft:
    mender: Mender
    graph: Graph
    fresh: Mapping[str, Source]
    """Other inputs than the user's. If the model takes that, each dynamic dimension has another size in them."""
    has_other_sizes: bool

    @classmethod
    def of(cls, mender: Mender) -> "Draft":
        inputs = {name: source for name, source in mender.graph.sources.items() if source.is_input}
        for resize in (True, False):
            rng = np.random.RandomState(0)
            draft = cls(mender, mender.graph, {name: _fresh(one, rng, resize) for name, one in inputs.items()}, resize)
            with contextlib.suppress(Invalid):
                trace_of(mender.dialect, draft._runs[-1])
                return draft
        return cls(mender, mender.graph, {}, has_other_sizes=False)

    @cached_property
    def _runs(self) -> list[Graph]:
        later = (self.graph.with_calls([call]) for call in range(1, self.graph.calls))
        return [self.graph, *later, self.graph.with_sources(self.fresh)]

    @cached_property
    def values(self) -> Values:
        """Raises `Invalid` if the reference does not run the model."""
        return Values([(graph, trace_of(self.mender.dialect, graph)) for graph in self._runs], self.has_other_sizes)

    def cured(self, steps: Sequence[Step], keys: Collection[int]) -> "Draft | None":
        """Apply the steps to these nodes, and to those that earlier steps put in their place.

        Returns `None` unless every step applies, and the result is proved to compute the same.
        """
        draft, scope = self, set(keys)
        with contextlib.suppress(Invalid):
            for step in steps:
                if step.rule not in self.mender.rules:
                    return None
                graph = self.mender.rewritten(
                    draft.graph, step.rule, step.keys_in(self.mender, draft.graph, scope), draft.values
                )
                if graph is draft.graph:
                    return None
                scope |= graph.by_key.keys() - draft.graph.by_key.keys()
                draft = replace(draft, graph=graph)
            return draft if self.computes_the_same(draft) else None
        return None

    def checked(
        self, judge: Judge, compiler: Compiler, settings: Settings, is_worth_pieces: Callable[[Verdict], bool] = bool
    ) -> Verdict:
        """Check the whole model as the user will get it; and its pieces, if the verdict on the whole is worth that."""
        with scratch_folder() as folder:
            try:
                case = Case(self.mender.save(self.graph, folder), compiler, settings)
                whole = judge.check(case)
                return check_closely(judge, case, whole) if is_worth_pieces(whole) else whole
            except NoVerdict as error:
                return invalid(error)

    def _deviations(self, other: "Draft") -> Iterator[float]:
        for own, others in zip(self.values.runs, other.values.runs, strict=True):
            yield from map(_deviation, self.mender.results(*own), self.mender.results(*others))

    @cached_property
    def _amplification(self) -> float:
        """Return how far the outputs move when each float input and weight moves by one rounding step."""
        rng = np.random.RandomState(0)

        def nudged(source: Source) -> Source:
            steps = float(ml_dtypes.finfo(source.array.dtype).eps) * rng.choice([-1, 1], source.array.shape)
            return replace(source, array=np.asarray(source.array * (1 + steps), source.array.dtype), fill=None)

        def all_nudged(sources: Mapping[str, Source]) -> dict[str, Source]:
            floats = {name: one for name, one in sources.items() if is_float(one.array) and not one.structural}
            return {**sources, **{name: one.in_each_call(nudged) for name, one in floats.items()}}

        moved = replace(
            self, graph=self.graph.with_sources(all_nudged(self.graph.sources)), fresh=all_nudged(self.fresh)
        )
        return max(filter(np.isfinite, self._deviations(moved)), default=0)

    def computes_the_same(self, other: "Draft") -> bool:
        """Compare all outputs on the reference, on the user's inputs and on the fresh ones.

        A rewrite rounds in another order, and a deep or quantised model amplifies that. So where the outputs differ
        visibly, the difference is held against what rounding alone does to this model.
        """
        worst = max(self._deviations(other), default=0)
        return worst <= 1 or (worst < np.inf and worst <= 4 * self._amplification)
