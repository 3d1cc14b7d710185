"""Varies each op, size and attribute of a reduced graph, and says what the failure needs.

Every sentence reports checks that were run; none is inferred.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nnrepro.reducer.dialect import Knob
from nnrepro.reducer.edits import cut_to
from nnrepro.reducer.graph import Graph, Node
from nnrepro.reducer.passes.nodes import removals
from nnrepro.reducer.passes.simplify import with_call, with_plain_ops
from nnrepro.reducer.passes.sizes import UNBOUNDED
from nnrepro.reducer.passes.values import fills
from nnrepro.reducer.problem import OutOfBudget, Problem
from nnrepro.reducer.shapes import Solver
from nnrepro.runners.references import Invalid
from nnrepro.text import counted
from nnrepro.verdict import Outcome

MOST_NODES = 24
FAILS, PASSES = "fails the same way", "passes"


@dataclass
class Explanation:
    conditions: list[str] = field(default_factory=list)
    """What the failure needs."""
    incidental: list[str] = field(default_factory=list)
    """What was varied and made no difference."""
    twin: Graph | None = None
    """The nearest model that passes."""


class _Explainer:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.graph, self.dialect = problem, problem.graph, problem.dialect
        self.found = Explanation()

    def result(self, candidate: Graph | None) -> str | None:
        """What happens to a variant, or `None` if it is not a valid model."""
        if candidate is None or not candidate.nodes:
            return None
        verdict = self.problem.judged(candidate)
        if self.problem.goal.matches(verdict):
            return FAILS
        if verdict.outcome is Outcome.PASS:
            self.found.twin = self.found.twin or self._anonymous(candidate)
            return PASSES
        if verdict.outcome is Outcome.INVALID:
            return None
        return (
            "compiles"
            if verdict.outcome is Outcome.COMPILED
            else f"gives another failure ({verdict.outcome})"
        )

    def _anonymous(self, candidate: Graph) -> Graph | None:
        """A passing variant without cut values, which would count as the user's, if it still passes."""
        users = {
            name: s for name, s in candidate.sources.items() if s.is_users and name not in self.graph.sources
        }
        filled = candidate.with_sources(
            {name: s.filled(fills(s.array, 99, True)[0]) for name, s in users.items()}
        )
        return (
            candidate
            if not users
            else filled
            if self.problem.judged(filled).outcome is Outcome.PASS
            else None
        )

    def title(self, node: Node) -> str:
        same = [other for other in self.graph.nodes if other.op == node.op]
        return node.op if len(same) == 1 else f"{node.op} #{same.index(node) + 1}"

    def wording(self, knob: Knob) -> tuple[str, str]:
        """Whose size it is, and a phrase with `{}` for the size."""
        if isinstance(knob.owner, int):
            node = self.graph.by_key[knob.owner]
            convolution = self.dialect.convolution(node)
            is_groups = convolution and convolution.groups == knob
            return self.title(node), "{} groups" if is_groups else self.dialect.number_name(
                node, knob.place
            ) + " = {}"
        node = self.graph.consumers[knob.owner][0]
        position = node.inputs.index(knob.owner)
        operand = self.dialect.operand_name(node, position)
        if knob.kind == "item":
            return self.title(node), f"{operand}[{knob.place}] = {{}}"
        phrase = f"size {{}} on axis {knob.place} of {operand}"
        if self.dialect.convolution(node):
            known = {(0, 0): "a batch of {}", (0, 1): "{} input channels", (1, 0): "{} output channels"}
            phrase = known.get((position, knob.place), phrase)  # type: ignore[arg-type]
        return self.title(node), phrase

    def vary_sizes(self) -> None:
        solver = Solver(self.dialect, self.graph)
        told: set[Knob] = set()
        for knob, size in sorted(solver.sizes.items(), key=lambda item: (item[0].kind != "dim", -item[1])):
            if knob in told or not 0 < size < UNBOUNDED or (knob.kind != "dim" and size == 1):
                continue
            if isinstance(knob.owner, str) and knob.owner not in self.graph.consumers:
                continue
            seen: dict[str, list[str]] = {}
            for other in [*range(size - 1, 0, -1)][:2] or [2]:
                sizes = solver.assignment({knob: other})
                if sizes is not None and (result := self.result(solver.applied(sizes))):
                    # Tied dimensions go without saying, but a changed attribute could be the real cause.
                    also = [
                        self.wording(k)[1].format(n)
                        for k, n in sizes.items()
                        if k != knob and k.kind == "attribute"
                    ]
                    seen.setdefault(result, []).append(
                        f"{other}" + (f" (and {', '.join(also)})" if also else "")
                    )
                    told.update(k for k in sizes if k.kind == "dim" and not also)
            owner, phrase = self.wording(knob)
            if seen:
                others = "; ".join(f"{result} with {' or '.join(sizes)}" for result, sizes in seen.items())
                sentences = self.found.incidental if set(seen) == {FAILS} else self.found.conditions
                sentences.append(f"{owner}: fails with {phrase.format(size)}, {others}")

    def report(self, result: str | None, sentence: str) -> None:
        if result:
            (self.found.incidental if result == FAILS else self.found.conditions).append(
                sentence.format(result)
            )

    def vary_attributes(self) -> None:
        for node in self.graph.nodes:
            for name, simpler in self.dialect.simpler_calls(node):
                result = self.result(with_call(self.dialect, self.graph, simpler))
                self.report(result, f"{self.title(node)}: {{}} without its {name}")
        for change, what in (
            ({"dynamic": ()}, "with static shapes"),
            ({"order": ()}, "with contiguous inputs"),
        ):
            if any(any(getattr(source, key)) for source in self.graph.sources.values() for key in change):
                plain = {name: replace(source, **change) for name, source in self.graph.sources.items()}  # type: ignore[arg-type]
                self.report(self.result(self.graph.with_sources(plain)), f"the model {{}} {what}")
        if self.graph.nesting is not None:
            self.report(self.result(replace(self.graph, nesting=None)), "the model {} with flat outputs")

    def find_first_wrong_op(self) -> None:
        if self.problem.verdict.outcome is Outcome.MISMATCH and len(self.graph.nodes) > 1:
            for count, node in enumerate(self.graph.nodes, 1):
                verdict = self.problem.judged(
                    cut_to(self.dialect, self.graph, self.graph.keys[:count]) or self.graph
                )
                if verdict.outcome is Outcome.MISMATCH:
                    self.found.conditions.insert(
                        0, f"{self.title(node)}: the first op after which the values are wrong"
                    )
                    return

    def _variants(self, node: Node) -> Iterator[Graph]:
        """The graph without the node, as little else changed as can be."""
        found = filter(None, itertools.islice(removals(self.dialect, self.graph, node.key), 4))
        return iter(sorted(found, key=lambda graph: (-graph.ops, len(graph.outputs))))

    def vary_ops(self) -> None:
        for node in self.graph.nodes:
            result = next(filter(None, map(self.result, self._variants(node))), None)
            self.report(result, f"{self.title(node)}: {{}} without it")
            for plain, candidate in with_plain_ops(self.dialect, self.graph, node.key):
                if candidate:
                    swapped = self.result(candidate)
                    if swapped == FAILS or not result:
                        self.report(swapped, f"{self.title(node)}: {{}} with {plain.op} in its place")
                    break


def explain(problem: Problem) -> Explanation:
    if len(problem.graph.nodes) > MOST_NODES:
        return Explanation(incidental=[f"not varied: it still has {counted(problem.graph.ops, 'op')}"])
    explainer = _Explainer(problem)
    # In this order, the first variant that passes is the nearest.
    for vary in (
        explainer.vary_sizes,
        explainer.vary_attributes,
        explainer.vary_ops,
        explainer.find_first_wrong_op,
    ):
        with contextlib.suppress(OutOfBudget, Invalid):
            vary()
    return explainer.found
