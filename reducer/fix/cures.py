"""Looks for the smallest change with which a failing piece passes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnrepro.core.errors import Invalid
from nnrepro.core.verdict import Verdict
from nnrepro.hosts.flags import parse_setting, split_options
from nnrepro.reducer.fix.draft import EVERY_OP, Draft, Step
from nnrepro.reducer.fix.progress import Trouble, is_better, trouble
from nnrepro.reducer.ir.edits import trace_of
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.oracle.graph_problem import GraphProblem

MOST_STEPS = 3
"""A rewrite may run into a second fault, which a second rewrite cures."""
MOST_CHECKS = 24


@dataclass(frozen=True)
class Cure:
    steps: tuple[Step, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Options of the compiler, as in `-c`."""

    @classmethod
    def read(cls, lines: Iterable[str]) -> "Cure":
        """Read an entry's cure. Each line is a step such as "Conv: pad outside", or an option such as "flag.a=1"."""
        steps: list[Step] = []
        options: dict[str, Any] = {}
        for line in lines:
            op, is_a_step, rule = line.partition(": ")
            if is_a_step and "=" not in op:
                steps.append(Step(op, rule))
            else:
                options |= dict(parse_setting(*pair) if "." in pair[0] else pair for pair in split_options(line))
        return cls(tuple(steps), options)


def weights(graph: Graph) -> int:
    return sum(source.array.size for source in graph.sources.values() if not source.is_input)


class Trial(NamedTuple):
    steps: tuple[Step, ...]
    graph: Graph
    """The piece after those steps."""


class Curer:
    """Rewrites one piece of a draft in every way that the rules allow."""

    def __init__(self, draft: Draft, problem: GraphProblem) -> None:
        self.draft, self.mender, self.problem = draft, draft.mender, problem

    def _after(self, trial: Trial, step: Step) -> Trial | None:
        graph = trial.graph
        with contextlib.suppress(Invalid):
            values = self.draft.values._replace(piece=(graph, trace_of(self.mender.dialect, graph)))
            rewritten = self.mender.rewritten(graph, step.rule, step.keys_in(self.mender, graph, graph.by_key), values)
            return None if rewritten is graph else Trial((*trial.steps, step), rewritten)
        return None

    def replayed(self, steps: Sequence[Step]) -> Trial | None:
        trial: Trial | None = Trial((), self.problem.graph)
        for step in steps:
            trial = trial and self._after(trial, step) if step.rule in self.mender.rules else None
        return trial

    def _next_trials(self, trial: Trial) -> list[Trial]:
        """Return each way to go one step further, the one that adds the least first."""
        ops = dict.fromkeys(map(self.mender.dialect.op_name, reversed(trial.graph.nodes)))
        steps = [Step(op, rule) for rule in self.mender.rules for op in ops if Step(op, rule) not in trial.steps]
        trials = [one for step in steps if (one := self._after(trial, step))]
        # Two ops may have the same fault, so that curing one changes nothing.
        by_rule = ([one.steps[-1] for one in trials if one.steps[-1].rule == rule] for rule in self.mender.rules)
        together = (self.replayed([*trial.steps, *steps]) for steps in by_rule if len(steps) > 1)
        trials += [one for one in together if one and one.graph.ops == trial.graph.ops]
        return sorted(trials, key=lambda one: (one.graph.ops, weights(one.graph) > 2 * weights(trial.graph) + 1024))

    def folding(self) -> Step | None:
        """If no input's values reach the piece, return the step that stores every such result of the model.

        Nothing would be left of the piece to try that on.
        """
        trial = self.replayed([Step(EVERY_OP, self.mender.for_constants)])
        return trial.steps[0] if trial and not any(one.is_input for one in trial.graph.sources.values()) else None

    def cures(self, likely: Iterable[Sequence[Step]] = ()) -> Iterator[tuple[tuple[Step, ...], Verdict]]:
        """Yield steps that make the piece better, with its verdict then. The `likely` ones are tried first.

        Those with which it passes come as they are found. Those that leave some of it to the CPU come last.
        """
        problem, goal = self.problem, self.problem.goal
        waiting = [trial for steps in likely if steps and (trial := self.replayed(steps))]
        waiting += self._next_trials(Trial((), problem.graph))
        second_best: list[tuple[tuple[Step, ...], Verdict]] = []
        changed: list[Trial] = []
        for _ in range(MOST_CHECKS):
            while changed and not waiting:
                waiting = self._next_trials(changed.pop(0))
            if not waiting:
                break
            trial = waiting.pop(0)
            verdict = problem.judged(trial.graph)
            if trouble(verdict) is Trouble.NONE:
                yield trial.steps, verdict
            elif is_better(verdict, problem.verdict):
                second_best.append((trial.steps, verdict))
            elif trouble(verdict) is Trouble.FAILURE and not goal.is_unchanged(verdict):
                changed += [trial] if len(trial.steps) < MOST_STEPS else []
            if second_best and not waiting:
                break
        yield from sorted(second_best, key=lambda found: trouble(found[1]))
