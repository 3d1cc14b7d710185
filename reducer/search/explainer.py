"""Checks variants of a reduced graph, and collects the sentences that say what became of them."""

from dataclasses import dataclass, field

from nnrepro.core.verdict import Outcome, Verdict
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.passes.values import seeded

FAILS = "fails the same way"
PASSES = "passes"


@dataclass
class Explanation:
    conditions: list[str] = field(default_factory=list)
    """These sentences say what the failure needs."""
    incidental: list[str] = field(default_factory=list)
    """These say what was varied and made no difference."""
    twin: Graph | None = None
    """The twin is the nearest model that passes."""


class Explainer:
    def __init__(self, problem: GraphProblem) -> None:
        self.problem = problem
        self.graph = problem.graph
        self.dialect = problem.dialect
        self.found = Explanation()

    def result(self, candidate: Graph | None) -> str | None:
        """Check a variant and say what happens to it. Return `None` if it is not a valid model."""
        if candidate is None or not candidate.nodes:
            return None
        result = self.described(self.problem.judged(candidate))
        if result == PASSES:
            self.found.twin = self.found.twin or self._anonymous(candidate)
        return result

    def described(self, verdict: Verdict) -> str | None:
        if self.problem.goal.matches(verdict):
            return FAILS
        if verdict.outcome is Outcome.PASS:
            return PASSES
        if verdict.outcome is Outcome.INVALID:
            return None
        if verdict.outcome is Outcome.INCONCLUSIVE:
            return "is inconclusive"
        return "compiles" if verdict.outcome is Outcome.COMPILED else f"gives another failure ({verdict.outcome})"

    def _anonymous(self, candidate: Graph) -> Graph | None:
        """Replace a passing variant's cut values, which would count as the user's. Return it if it still passes.

        The search's verdicts are rough, and a twin has to pass a close look.
        """
        filled = seeded(candidate, (name for name in candidate.sources if name not in self.graph.sources))
        verdict = self.problem.judged(filled)
        if verdict.outcome is Outcome.PASS and verdict.resolution is None and "compare" in verdict.timings:
            verdict = self.problem.checker.submit(self.dialect, filled, self.problem.settings()).result()
        return filled if verdict.outcome is Outcome.PASS else None

    def title(self, node: Node) -> str:
        name = self.dialect.op_name(node)
        same = [other for other in self.graph.nodes if self.dialect.op_name(other) == name]
        return name if len(same) == 1 else f"{name} #{same.index(node) + 1}"

    def report(self, result: str | None, before: str, after: str) -> None:
        """Put the result between these words, and file the sentence by whether the change mattered."""
        if result:
            sentences = self.found.incidental if result == FAILS else self.found.conditions
            sentences.append(f"{before} {result} {after}")
