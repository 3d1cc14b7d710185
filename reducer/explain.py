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
from nnrepro.reducer.passes.values import seeded
from nnrepro.reducer.problem import OutOfBudget, Problem
from nnrepro.reducer.shapes import Sizes, Solver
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
        return "compiles" if verdict.outcome is Outcome.COMPILED else f"gives another failure ({verdict.outcome})"

    def _anonymous(self, candidate: Graph) -> Graph | None:
        """A passing variant without cut values, which would count as the user's, if it still passes."""
        filled = seeded(candidate, (name for name in candidate.sources if name not in self.graph.sources))
        return filled if filled is candidate or self.problem.judged(filled).outcome is Outcome.PASS else None

    def title(self, node: Node) -> str:
        same = [other for other in self.graph.nodes if other.op == node.op]
        return node.op if len(same) == 1 else f"{node.op} #{same.index(node) + 1}"

    def wording(self, knob: Knob) -> tuple[str, str]:
        """Whose size it is, and a phrase with `{}` for the size."""
        if isinstance(knob.owner, int):
            node = self.graph.by_key[knob.owner]
            convolution = self.dialect.convolution(node)
            is_groups = convolution and convolution.groups == knob
            return self.title(node), "{} groups" if is_groups else self.dialect.number_name(node, knob.place) + " = {}"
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

    def _neighbours(self, solver: Solver, knob: Knob) -> Iterator[tuple[int, Sizes, list[Knob]]]:
        """The nearest sizes that fit, each with its solution and the other knobs that it changes.

        Dimensions that change in proportion are tied, and go without saying.
        """
        size = solver.sizes[knob]
        for other in [*range(size - 1, 0, -1)][:2] or [2]:
            if (sizes := solver.assignment({knob: other})) is not None:
                tied = [k for k, n in sizes.items() if k.kind != "attribute" and n * size == other * solver.sizes[k]]
                weights = [k for k in sizes if k.kind == "dim" and k.place == 1 and self._is_kernel(k.owner)]
                yield other, sizes, [k for k in sizes if k != knob and k not in tied + weights]

    def _is_kernel(self, name: str | int) -> bool:
        """A convolution's weight, whose depth follows from its channels and groups."""
        readers = self.graph.consumers.get(name, []) if isinstance(name, str) else []
        return any(self.dialect.convolution(node) and node.inputs[1] == name for node in readers)

    def vary_sizes(self) -> None:
        solver = Solver(self.dialect, self.graph)
        nearest = {
            knob: list(self._neighbours(solver, knob))
            for knob, size in solver.sizes.items()
            if int(knob.kind != "dim") < size < UNBOUNDED
            and (isinstance(knob.owner, int) or knob.owner in self.graph.consumers)
        }

        def is_confounded(knob: Knob) -> bool:
            return all(also for _, _, also in nearest[knob])

        told: set[Knob] = set()
        needed: set[Knob] = set()
        for knob in sorted(nearest, key=lambda k: (is_confounded(k), k.kind != "dim", -solver.sizes[k])):
            size, seen = solver.sizes[knob], dict[str, list[str]]()
            # A result that another size already accounts for says nothing about this one.
            explained = is_confounded(knob) and (size == 1 or any(needed.intersection(a) for _, _, a in nearest[knob]))
            for other, sizes, also in () if knob in told or explained else nearest[knob]:
                if result := self.result(solver.applied(sizes)):
                    changes = ", ".join(self.wording(k)[1].format(sizes[k]) for k in also)
                    seen.setdefault(result, []).append(f"{other} (and {changes})" if also else str(other))
                    varied = {k for k in sizes if k not in also}
                    told |= varied
                    needed |= varied if result != FAILS else set()
            if seen:
                owner, phrase = self.wording(knob)
                others = "; ".join(f"{result} with {' or '.join(sizes)}" for result, sizes in seen.items())
                sentences = self.found.incidental if set(seen) == {FAILS} else self.found.conditions
                sentences.append(f"{owner}: fails with {phrase.format(size)}, {others}")

    def report(self, result: str | None, sentence: str) -> None:
        if result:
            (self.found.incidental if result == FAILS else self.found.conditions).append(sentence.format(result))

    def vary_attributes(self) -> None:
        for node in self.graph.nodes:
            for name, simpler in self.dialect.simpler_calls(node):
                result = self.result(with_call(self.dialect, self.graph, simpler))
                self.report(result, f"{self.title(node)}: {{}} without its {name}")
        for change, what in (({"dynamic": ()}, "with static shapes"), ({"order": ()}, "with contiguous inputs")):
            if any(any(getattr(source, key)) for source in self.graph.sources.values() for key in change):
                plain = {name: replace(source, **change) for name, source in self.graph.sources.items()}  # type: ignore[arg-type]
                self.report(self.result(self.graph.with_sources(plain)), f"the model {{}} {what}")
        if self.graph.nesting is not None:
            self.report(self.result(replace(self.graph, nesting=None)), "the model {} with flat outputs")

    def find_first_wrong_op(self) -> None:
        if self.problem.verdict.outcome is Outcome.MISMATCH and len(self.graph.nodes) > 1:
            for count, node in enumerate(self.graph.nodes, 1):
                verdict = self.problem.judged(cut_to(self.dialect, self.graph, self.graph.keys[:count]) or self.graph)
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
        # That a lone op matters goes without saying.
        for node in self.graph.nodes if len(self.graph.nodes) > 1 else ():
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
    for vary in (explainer.vary_sizes, explainer.vary_attributes, explainer.vary_ops, explainer.find_first_wrong_op):
        with contextlib.suppress(OutOfBudget, Invalid):
            vary()
    return explainer.found
