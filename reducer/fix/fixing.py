"""One run of `fix`: find a failing place, cure it, check the whole model again, and go on."""

import contextlib
import io
import itertools
import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnrepro.core.errors import CannotWork, InputError, Invalid
from nnrepro.core.scratch import scratch_folder
from nnrepro.core.text import counted, one_line
from nnrepro.core.verdict import Outcome, Verdict, json_of
from nnrepro.entries.known import Known
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.judge.remembering import RememberingJudge
from nnrepro.reducer.driver.folder import publish
from nnrepro.reducer.driver.pieces import Pieces, check_closely, running
from nnrepro.reducer.driver.result import FILE
from nnrepro.reducer.fix import known, losses, settings
from nnrepro.reducer.fix.changes import Changes, places
from nnrepro.reducer.fix.cures import Cure, Curer
from nnrepro.reducer.fix.draft import Draft
from nnrepro.reducer.fix.places import PieceChecker, alike, failing_piece, goal_for, pieces_to_cure
from nnrepro.reducer.fix.progress import Trouble, is_better, trouble
from nnrepro.reducer.fix.result import Change, Fix, Remaining, StopReason
from nnrepro.reducer.ir.dialect import GraphRequest
from nnrepro.reducer.ir.edits import cut_out
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.ir.store import Store
from nnrepro.reducer.needs.facts import Facts
from nnrepro.reducer.oracle.graph_problem import GraphProblem
from nnrepro.reducer.oracle.journal import Journal
from nnrepro.reducer.oracle.problem import OutOfBudget

MOST_ROUNDS = 24
MOST_CURES_OF_ONE_OP = 4
"""After that, each cure is taken to lead only to the next fault."""
MOST_ON_THE_HOST = 0.1
"""All ops of a type go to the CPU together. If they are more than this share of the model, that is no cure."""
REMAINING = "remaining"


@dataclass(frozen=True)
class FixPlan:
    output: Path
    budget: float | None = None
    corpora: Sequence[Path] = ()
    uses_corpus: bool = True
    progress: Callable[[int, int, str], None] = lambda ops, checks, step: None

    def __post_init__(self) -> None:
        if not (self.budget is None or self.budget > 0):
            raise InputError("--budget must be above 0")


@dataclass(frozen=True)
class State:
    """The model and the compiler after some changes, and the verdict on them."""

    draft: Draft
    compiler: Compiler
    verdict: Verdict
    changes: tuple[Change, ...] = ()
    known: tuple[Known, ...] = ()


def fix_model(case: Case, judge: Judge, plan: FixPlan) -> Fix:
    """Write the best model that can be found into the plan's output folder, which has to be empty."""
    began = time.monotonic()
    with scratch_folder() as scratch:
        try:
            case = judge.as_taken(case, scratch)
            jobs = judge.default_jobs(case.subject)
            checker = PieceChecker(judge, case.subject, Store(scratch), Journal(io.BytesIO()), jobs)
            with contextlib.closing(checker):
                return Fixer(case, checker, plan, began).run()
        except Invalid as error:
            raise InputError(f"the model is invalid: {one_line(error, 400)}") from error


class _PunctualJudge(RememberingJudge):
    """A large model has many pieces, so the budget can end between two of them."""

    deadline = math.inf

    def check(self, case: Case) -> Verdict:
        if time.monotonic() > self.deadline:
            raise OutOfBudget
        return super().check(case)


class Fixer:
    def __init__(self, case: Case, checker: PieceChecker, plan: FixPlan, began: float) -> None:
        self.case, self.checker, self.judge, self.plan, self.began = case, checker, checker.judge, plan, began
        self.deadline = began + (plan.budget or math.inf)
        self.request = GraphRequest(self.judge.references, checker.store, case.compiler)
        self.mender = case.fragment.form.mender(case.fragment, self.request)
        self.dialect, self.changes = self.mender.dialect, Changes(self.mender, checker.store.folder)
        self.entries = (
            known.entries_with_cures(case.compiler, case.fragment.kind, plan.corpora) if plan.uses_corpus else []
        )
        self.whole_checks, self.for_wholes = 1, _PunctualJudge(self.judge)
        is_taken = case.fragment.is_taken_by(case.compiler.runner)
        draft = Draft.of(self.mender)
        self.first = (
            check_closely(self.for_wholes, case)
            if is_taken
            else draft.checked(self.for_wholes, case.compiler, case.settings)
        )
        if self.first.outcome is Outcome.INVALID:
            raise Invalid(self.first.message)
        self.for_wholes.deadline = self.deadline
        self.best = self.state = State(draft, case.compiler, self.first)
        self.remaining: list[Remaining] = []
        self.left_out: set[int] = set()
        """These nodes could not be cured. They are cut out of the model, so that its other faults show."""

    def _say(self, step: str) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfBudget
        self.plan.progress(self.state.draft.graph.ops, self.checker.checks + self.whole_checks, step)

    def _check(self, draft: Draft, compiler: Compiler) -> Verdict:
        """Looking at each piece is most of a check, so that waits until the whole model passes.

        But a wrong value may have shown only in a piece, and then only the pieces can show that it is gone.
        """
        self.whole_checks += 1
        needs_pieces = self.state.verdict.is_of_a_piece
        return draft.checked(
            self.for_wholes, compiler, self.case.settings, lambda whole: needs_pieces or trouble(whole) is Trouble.NONE
        )

    def _check_graph(self, graph: Graph, compiler: Compiler) -> Verdict:
        self.checker.subject = compiler
        try:
            return self.checker.submit(self.dialect, graph, self.case.settings).result()
        finally:
            self.checker.subject = self.state.compiler

    def _adopt(self, state: State) -> None:
        self.state, self.checker.subject = state, state.compiler
        if trouble(state.verdict) <= trouble(self.best.verdict):
            self.best = state
            self._save("running")

    def run(self) -> Fix:
        try:
            for _ in range(MOST_ROUNDS):
                if trouble(self.state.verdict) is Trouble.NONE:
                    break
                if self._cure_one_place() or self._rescale():
                    continue
                if not self._raise_precision():
                    break
                # In another precision the compiler has other kernels, so what was given up on may now have a cure.
                self.left_out, self.remaining = set(), []
                shutil.rmtree(self.plan.output / REMAINING, ignore_errors=True)
        except OutOfBudget:
            return self._save("budget")
        except KeyboardInterrupt:
            self._save("interrupted")
            raise
        return self._save("done")

    def _next_piece(self) -> GraphProblem | None:
        """Find a failing piece of the model, leaving out the places that could not be cured."""
        graph: Graph | None = self.state.draft.graph
        verdict, compiler = self.state.verdict, self.state.compiler
        if graph and (self.left_out or verdict.is_of_a_piece):
            graph = cut_out(self.dialect, graph, self.left_out) if self.left_out else graph
            verdict = self._check_graph(graph, compiler) if graph else verdict
        if graph and verdict.is_coarse and self.state.verdict.outcome is Outcome.MISMATCH:
            outputs = running(self.judge, replace(self.case, subject=compiler), self.dialect, self.checker.store)
            verdict, piece = Pieces(self.dialect, graph, self.checker, self.case.settings, outputs).examined(verdict)
            graph = piece or graph
        if not graph or not verdict.outcome.is_failure:
            return None
        goal = goal_for(verdict, self.dialect, graph, self.case.fragment.names())
        return failing_piece(self.dialect, graph, goal, self.checker, self.case.settings, self.deadline, self._say)

    def _cure_one_place(self) -> bool:
        """Say whether there may be more to do."""
        self._say("find the next failing place")
        problem = self._next_piece()
        if problem is None:
            return False
        smallest = problem.graph, problem.verdict
        for piece in pieces_to_cure(problem):
            problem.adopt(*piece)
            if self._cure_piece(problem):
                return True
        problem.adopt(*smallest)
        keys = set(problem.graph.keys)
        self._give_up(problem, places(self.dialect, problem.graph, keys))
        self.left_out |= list(alike(self.dialect, self.state.draft.graph, keys))[1]
        return True

    def _cure_piece(self, problem: GraphProblem) -> bool:
        keys = set(problem.graph.keys)
        suspects = known.suspects(self.entries, problem.verdict, Facts(self.dialect, problem.graph), self.request)
        scopes = list(alike(self.dialect, self.state.draft.graph, keys))
        where = places(self.dialect, problem.graph, keys)
        earlier = sum(not set(where).isdisjoint(change.where) for change in self.state.changes)
        self._say(f"try cures on {where[0]}")
        folding = Curer(self.state.draft, problem).folding()
        if folding and self._apply(Cure((folding,)), [self.state.draft.graph.keys], problem, ()):
            return True
        for cure in self._cures(problem, suspects) if earlier < MOST_CURES_OF_ONE_OP else ():
            recognised = [one.known for one in suspects if one.cure == cure and known.unrivalled(one, suspects)]
            if self._apply(cure, scopes, problem, recognised):
                return True
        return False

    def _cures(self, problem: GraphProblem, suspects: Sequence[known.Suspect]) -> Iterator[Cure]:
        """Yield what cures the piece. Rewrites come before the compiler's options, and the CPU comes last."""
        compiler, piece = self.state.compiler, problem.graph

        def helps(options: settings.Options) -> bool:
            return is_better(self._check_graph(piece, compiler.with_options(options)), problem.verdict)

        likely = [one.cure for one in suspects] + [Cure.read(change.cure) for change in self.state.changes]
        yield from (cure for cure in likely if cure.options and not cure.steps and helps(dict(cure.options)))
        rewrites = Curer(self.state.draft, problem).cures(dict.fromkeys(cure.steps for cure in likely))
        partial = []
        for steps, verdict in rewrites:
            if trouble(verdict) is not Trouble.NONE:
                partial.append(Cure(steps))
            else:
                yield Cure(steps)
        if trouble(problem.verdict) is Trouble.FAILURE:
            self._say("look for a pass to switch off")
            fragment = self.dialect.write(piece, self.checker.store.folder / "blamed", self.checker.store)
            seconds = min(settings.BLAME_SECONDS, self.deadline - time.monotonic())
            found = settings.blamed_options(
                self.judge, Case(fragment, compiler, self.case.settings), problem.verdict, seconds
            )
            yield from (Cure(options=options) for options in found if helps(options))
        yield from partial
        if trouble(problem.verdict) is Trouble.FAILURE:
            counts = Counter(map(self.dialect.op_name, self.state.draft.graph.nodes))
            most = max(1, MOST_ON_THE_HOST * counts.total())
            rare = [op for op in map(self.dialect.op_name, reversed(piece.nodes)) if counts[op] <= most]
            moved = settings.on_the_host(compiler, rare)
            yield from (Cure(options=options) for options in moved if helps(options))

    def _apply(
        self, cure: Cure, scopes: Sequence[Collection[int]], problem: GraphProblem, recognised: Sequence[Known]
    ) -> bool:
        """Cure the places that are just like the piece; then those that are less like it, as long as that helps."""
        before, found = self.state, None
        compiler = before.compiler.with_options(cure.options)
        for scope, _ in itertools.groupby(scopes if cure.steps else scopes[:1]):
            self._say("check the whole model")
            draft = before.draft.cured(cure.steps, scope)
            if draft is None:
                break
            verdict = self._check(draft, compiler)
            has_ended = not problem.goal.matches(verdict) and trouble(verdict) <= trouble(before.verdict)
            if trouble(verdict) is not Trouble.INVALID and (found is None or has_ended):
                change = self.changes.of(cure, before.draft, draft, compiler, problem)
                found = State(draft, compiler, verdict, (*before.changes, change), (*before.known, *recognised))
            if not problem.goal.matches(verdict):
                break
        # A cure for a fallback may not bring on a fault that only a further cure could end.
        if found is None or trouble(found.verdict) > trouble(before.verdict):
            return False
        self._adopt(found)
        return True

    def _give_up(self, problem: GraphProblem, where: list[str]) -> None:
        folder, verdict = Path(REMAINING, str(len(self.remaining) + 1)), problem.verdict
        (self.plan.output / folder).mkdir(parents=True)
        path = self.dialect.save(problem.graph, self.plan.output / folder, "model")
        if (inputs := path.with_name("inputs.npz")).exists():
            shutil.copyfile(inputs, path.with_suffix(".npz"))
        piece = str(path.relative_to(self.plan.output))
        self.remaining.append(Remaining(where=where, outcome=verdict.outcome, message=verdict.message, piece=piece))

    def _rescale(self) -> bool:
        """Apply an exact rewrite with which a model loses less of its accuracy. Say whether there was one."""
        before = self.state
        for step, draft in losses.rescalings(before.draft, before.verdict):
            self._say(f"rescale at {step.op}")
            verdict = self._check(draft, before.compiler)
            if losses.has_gained(verdict, before.verdict):
                change = self.changes.of_steps([step], before.draft, draft, before.verdict)
                self._adopt(replace(before, draft=draft, verdict=verdict, changes=(*before.changes, change)))
                return True
        return False

    def _try_precision(self, before: State, options: settings.Options, keys: Collection[int] = ()) -> Verdict | None:
        """Check the model with options that raise the precision of these nodes, or of all. Keep them if they help."""
        self._say("try a higher precision")
        compiler = before.compiler.with_options(options)
        try:
            verdict = self._check(before.draft, compiler)
        except CannotWork:  # this chip lacks that precision
            return None
        if losses.has_gained(verdict, self.state.verdict):
            change = self.changes.of_options(options, compiler, before.verdict, is_exact=False)
            if keys:
                where = places(self.dialect, before.draft.graph, keys)
                what = f"keep {counted(len(keys), 'op')} of {before.draft.graph.ops} in a higher precision"
                change = change.model_copy(update={"where": where, "what": what})
            self._adopt(replace(before, compiler=compiler, verdict=verdict, changes=(*before.changes, change)))
        return verdict

    def _raise_precision(self) -> bool:
        """Do that for ever more ops around the places that lose accuracy, and at last for the whole model."""
        before = self.state
        if trouble(before.verdict) is not Trouble.INEXACT or not all(change.exact for change in before.changes):
            return False
        graph, verdict, losing = before.draft.graph, before.verdict, set[int]()
        for radius in losses.RADII if settings.has_finer_tensors(before.compiler) else ():
            losing |= losses.losing_keys(graph, verdict)
            keys = losses.finer_keys(self.dialect, graph, losing, radius)
            if not 0 < len(keys) <= losses.MOST_FINER * len(graph.nodes):
                break
            tensors = [name for node in graph.nodes if node.key in keys for name in node.outputs if name]
            verdict = self._try_precision(before, settings.with_finer(before.compiler, tensors), keys) or verdict
            if trouble(self.state.verdict) < Trouble.INEXACT:
                return True
        for options in settings.higher_precisions(before.compiler):
            self._try_precision(before, options)
            if trouble(self.state.verdict) < Trouble.INEXACT:
                break
        return self.state is not before

    def _save(self, stop_reason: StopReason) -> Fix:
        best, verdict = self.best, self.best.verdict
        remaining = self.remaining if trouble(verdict) else []
        if not trouble(verdict):  # a later cure has ended what was given up on
            shutil.rmtree(self.plan.output / REMAINING, ignore_errors=True)
        if trouble(verdict) and not remaining:
            remaining = [Remaining(where=[], outcome=verdict.outcome, message=verdict.message)]
        entries = list({one.name: one for one in best.known}.values())
        result = Fix(
            folder=self.plan.output,
            compiler=best.compiler.pinned,
            release=self.judge.release(best.compiler, self.case.fragment.kind),
            outcome_before=self.first.outcome,
            outcome=verdict.outcome,
            message=verdict.message,
            changes=list(best.changes),
            remaining=remaining,
            known=[one.name for one in entries],
            entries=entries,
            agreement={"before": [*map(json_of, self.first.agreement)], "after": [*map(json_of, verdict.agreement)]},
            notes=list(verdict.notes),
            stop_reason=stop_reason,
            checks=self.checker.checks + self.whole_checks,
            seconds=round(time.monotonic() - self.began, 2),
        )

        def write(staged: Path) -> None:
            self.mender.save(best.draft.graph, staged)
            (staged / FILE).write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")

        publish(self.plan.output, write)
        return result
