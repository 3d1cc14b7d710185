"""Runs the passes to a fixed point, for one bug."""

import contextlib
import math
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace

import psutil

from nnrepro.reducer.checker import Checker
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.edits import cut_to
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.passes import DETAIL, GUESSES, STRUCTURE, Pass
from nnrepro.reducer.problem import STEP_FAULTS, Problem
from nnrepro.reducer.rehearsal import Rehearser
from nnrepro.runners.references import Invalid
from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict

MARGIN = 1.5
"""A reduced timeout or blow-up has to pass its limit by this factor, if the user's model does."""
FIRST_PATIENCE = 1 / 30
"""The share of the timeout that a candidate first gets to show that it hangs."""
RATE_RUNS, RATE_SECONDS = 20, 120.0
MISS_CHANCE = 0.02
"""For a flaky failure, the accepted chance of taking a failing candidate for a passing one."""
MOST_REPEATS = 40
SLOW_SECONDS = 2.0
"""For quicker checks, working out what comes next costs more than it saves."""


def compiler_seconds(verdict: Verdict) -> float:
    return sum(seconds for stage, seconds in verdict.timings.items() if stage not in ("reference", "compare"))


@dataclass
class Rate:
    failures: int
    runs: int

    @property
    def repeats(self) -> int:
        if self.failures == self.runs:
            return 1
        share = max(self.failures, 1) / (self.runs + 1)
        return min(MOST_REPEATS, math.ceil(math.log(MISS_CHANCE) / math.log(1 - share)))


def measure_rate(run: Callable[[int], Verdict], goal: Goal, runs: int, seconds: float) -> Rate:
    """Up to `runs` runs within `seconds`; and if they disagree, enough more to give a rate."""
    rate, spent = Rate(0, 0), 0.0
    while rate.runs < runs and (spent < seconds or not rate.runs):
        verdict = run(rate.runs)
        rate = Rate(rate.failures + goal.matches(verdict), rate.runs + 1)
        spent += sum(verdict.timings.values())
        if rate.failures < rate.runs:
            runs, seconds = RATE_RUNS, RATE_SECONDS
    return rate


class Search:
    def __init__(
        self,
        dialect: Dialect,
        graph: Graph,
        goal: Goal,
        checker: Checker,
        settings: Settings,
        deadline: float,
        on_step: Callable[[str, bool], None],
    ) -> None:
        """`on_step` gets the pass at work, and whether the graph just shrank."""
        self.whole, self._settings, self._on_step = graph, settings, on_step
        self.rate: Rate | None = None
        self._provisional: list[tuple[Graph, Verdict]] = []
        self.near_limit = False
        self.faults: dict[str, str] = {}
        self._margin = MARGIN
        self._patience, self._slowest, self._pass = max(1.0, settings.seconds * FIRST_PATIENCE), 0.0, "start"
        self.problem = Problem(dialect, checker, goal, graph, goal.verdict, self._limits, deadline)
        self._rehearser = Rehearser(self.problem)
        self.problem.on_verdict, self.problem.on_idle = self._seen, self._rehearse
        self.problem.most_ahead = lambda: self._rehearser.candidates_ahead() if self._is_slow else checker.jobs

    @property
    def _is_slow(self) -> bool:
        return compiler_seconds(self.problem.verdict) > SLOW_SECONDS and not self.problem.goal.is_a_limit

    def _rehearse(self, awaited: "Future[Verdict]") -> None:
        if self._is_slow:
            self._rehearser.rehearse(awaited)

    def _seen(self, graph: Graph, verdict: Verdict, accepted: bool) -> None:
        self._rehearser.note(accepted)
        if not verdict.outcome.is_failure:
            self._slowest = max(self._slowest, compiler_seconds(verdict))
        if accepted:
            self._provisional += [(graph, verdict)] * (verdict.outcome is Outcome.TIMEOUT)
            self.problem.checker.store.tidy()
        self._on_step(self._pass, accepted)

    def _full_limits(self) -> Settings:
        if self.problem.goal.verdict.outcome is Outcome.TIMEOUT:
            return replace(self._settings, timeout=self._settings.seconds * self._margin)
        if self.problem.goal.verdict.outcome is Outcome.MEMORY:
            most = max(self._settings.memory_bytes, int(0.9 * psutil.virtual_memory().total))
            return replace(self._settings, memory=min(most, int(self._settings.memory_bytes * self._margin)))
        return self._settings

    def _limits(self) -> Settings:
        full, original = self._full_limits(), self.problem.goal.verdict
        if original.outcome is Outcome.TIMEOUT:
            # What runs several times longer than anything that finished is taken to hang, until `_confirmed`.
            return replace(full, timeout=min(full.seconds, max(self._patience, 4 * self._slowest)))
        return replace(full, timeout=min(full.seconds, max(60.0, 10 * compiler_seconds(original))))

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._pass = name
        self._on_step(name, False)
        try:
            yield
        except Invalid:
            pass
        except STEP_FAULTS as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.faults[name] = f"{error!r} at {os.path.basename(place.filename)}:{place.lineno}"

    def _run(self, passes: list[Pass]) -> bool:
        before = self.problem.graph
        for position, run_pass in enumerate(passes):
            self._rehearser.begin(passes, position, before)
            with self.step(run_pass.__name__.replace("_", " ")):
                run_pass(self.problem)
            self._take_back_false_hangs()
        self._rehearser.begin([] if passes is DETAIL else STRUCTURE, 0, self.problem.graph)
        return self.problem.graph is not before

    def _take_back_false_hangs(self) -> None:
        """Once candidates are seen to need more time, one that was taken to hang may only have been slow."""
        while self._provisional and 1.5 * compiler_seconds(self._provisional[-1][1]) < self._limits().seconds:
            graph, _ = self._provisional.pop()
            verdict = self.problem.judged(graph)
            if self.problem.goal.matches(verdict):
                self._provisional.append((graph, verdict))
                return
            self._seen(graph, verdict, False)
            self.problem.restart(*(self._provisional or [(self.whole, self.problem.goal.verdict)])[-1])

    def holds_the_bug(self) -> bool:
        """Whether this form of the model still fails. A small part that fails saves checking the whole."""
        if self.problem.goal.verdict.outcome is Outcome.TIMEOUT:
            # Learn how long a few ordinary ops take, before anything is taken to hang.
            start = cut_to(self.problem.dialect, self.whole, self.whole.keys[: min(4, len(self.whole.keys) // 4)])
            limits = replace(self._settings, timeout=self._settings.seconds / 4)
            if start:
                self._seen(start, self.problem.checker.submit(self.problem.dialect, start, limits).result(), False)
        if self._run(GUESSES):
            return True
        self._pass = "check the captured model"
        self._on_step(self._pass, False)
        verdict = self.problem.judged(self.whole)
        if not self.problem.goal.matches(verdict) and self.problem.goal.is_reworded(verdict):
            self.problem.goal, self.problem.verdict = Goal(verdict), verdict
            self._run(GUESSES)
        if not self.problem.goal.matches(verdict) and self.problem.goal.is_a_limit and self._margin > 1:
            self._margin, self.near_limit = 1, True
            return self._fails_at(self.whole, self._settings)
        return self.problem.goal.matches(verdict)

    def _fails_at(self, graph: Graph, limits: Settings) -> bool:
        verdict = self.problem.checker.submit(self.problem.dialect, graph, limits).result()
        if (fails := self.problem.goal.matches(verdict)) and graph is self.problem.graph:
            self.problem.verdict = verdict  # it tells of the full limit, not of our patience
        return fails

    def _confirmed(self) -> bool:
        """See that the result fails under the full limits, and reliably. If not, set up another round."""
        problem = self.problem
        self._on_step("confirm", False)
        if problem.goal.is_a_limit:
            if self._fails_at(problem.graph, self._full_limits()) or problem.graph is self.whole:
                return True
            self._patience = 4 * self._limits().seconds
            if self._margin > 1 and not self._fails_at(self.whole, self._full_limits()):
                self._margin, self.near_limit = 1, True
            self._provisional.clear()
            problem.restart(self.whole, problem.goal.verdict)
            self._run(GUESSES)
            return False
        rate = measure_rate(
            lambda attempt: problem.checker.submit(problem.dialect, problem.graph, self._settings, attempt).result(),
            problem.goal,
            runs=3,
            seconds=2.0,
        )
        self.rate = rate if rate.failures < rate.runs else self.rate
        if rate.repeats <= 1.5 * problem.repeats:
            return True
        problem.repeats = rate.repeats
        return False

    def run(self) -> None:
        while True:
            while self._run(STRUCTURE) or self._run(DETAIL):
                pass
            if self._confirmed():
                return
