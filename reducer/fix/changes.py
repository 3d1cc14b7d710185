"""Describes a cure for the user: where it was applied, what it does, and what it costs."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnrepro.core.text import one_line
from nnrepro.core.verdict import Verdict
from nnrepro.entries.known import in_words
from nnrepro.hosts.registry import Compiler
from nnrepro.reducer.fix.cures import Cure, Curer, weights
from nnrepro.reducer.fix.draft import Draft, Step
from nnrepro.reducer.fix.mender import Mender
from nnrepro.reducer.fix.result import Change
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.graph_problem import GraphProblem

MOST_SHOWN_ELEMENTS = 64
"""In the picture of a piece, a larger weight is an input, which keeps its text short."""


def places(dialect: Dialect, graph: Graph, keys: Collection[int]) -> list[str]:
    return list(dict.fromkeys(f"{dialect.op_name(node)}: {node.origin}" for node in graph.nodes if node.key in keys))


def _why(verdict: Verdict) -> str:
    return one_line(f"{verdict.outcome}: {verdict.message}", 300)


class Changes:
    def __init__(self, mender: Mender, scratch: Path) -> None:
        self.mender, self.dialect, self.scratch = mender, mender.dialect, scratch

    def _text(self, graph: Graph) -> str:
        large = {name: source for name, source in graph.sources.items() if source.array.size > MOST_SHOWN_ELEMENTS}
        shown = graph.with_sources({name: replace(source, is_input=True) for name, source in large.items()})
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            return self.mender.text_of(self.dialect.save(shown, Path(folder), "model"))

    def of_options(self, options: Mapping[str, Any], compiler: Compiler, failure: Verdict, is_exact: bool) -> Change:
        spelled = list(map(compiler.spelled, options))
        return Change(
            where=[], what=f"compile with {','.join(spelled)}", why=_why(failure), exact=is_exact, cure=spelled
        )

    def of_steps(self, steps: Sequence[Step], before: Draft, after: Draft, failure: Verdict) -> Change:
        replaced = before.graph.by_key.keys() - after.graph.by_key.keys()
        gone = [key for step in steps for key in step.keys_in(self.mender, before.graph, replaced)]
        return Change(
            where=places(self.dialect, before.graph, gone),
            what=in_words(list(map(str, steps)), self.mender.fragment.kind),
            why=_why(failure),
            cure=list(map(str, steps)),
            ops=after.graph.ops - before.graph.ops,
            weights=weights(after.graph) - weights(before.graph),
        )

    def of(self, cure: Cure, before: Draft, after: Draft, compiler: Compiler, problem: GraphProblem) -> Change:
        """Describe the cure of a failing piece, with that piece before and after."""
        if not cure.steps:
            return self.of_options(cure.options, compiler, problem.verdict, is_exact=True)
        shown = {"before": self._text(problem.graph)}
        if trial := Curer(before, problem).replayed(cure.steps):
            new = trial.graph.by_key.keys() - problem.graph.by_key.keys()
            shown |= {"code": self.mender.shown(trial.graph, new), "after": self._text(trial.graph)}
        return self.of_steps(cure.steps, before, after, problem.verdict).model_copy(update=shown)
