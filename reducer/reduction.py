"""One run of `reduce`: from the user's model to folders of verified, explained fragments."""

import contextlib
import functools
import hashlib
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnrepro.corpus.entry import load_entry
from nnrepro.errors import InputError, NothingToReduce, NoVerdict
from nnrepro.fragment import Fragment, OnnxFragment, TorchFragment
from nnrepro.onnx_files import all_names, count_ops
from nnrepro.reducer.checker import Checker, Remote
from nnrepro.reducer.culprits import culprit, look_alikes
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.edits import cut_out, trace_of
from nnrepro.reducer.explain import Explanation, explain
from nnrepro.reducer.folder import OutputFolder
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.journal import Journal
from nnrepro.reducer.originals import beside_its_inputs, copy_for_command
from nnrepro.reducer.passes.locate import samples
from nnrepro.reducer.problem import OutOfBudget
from nnrepro.reducer.result import Reduction, StopReason
from nnrepro.reducer.rounding import amplifier
from nnrepro.reducer.saving import Saver
from nnrepro.reducer.search import Rate, Search, measure_rate
from nnrepro.reducer.store import Store, raw_bytes
from nnrepro.runners.command import Command
from nnrepro.runners.judge import Judge, Subject
from nnrepro.runners.references import Invalid
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Verdict

PASSING_RUNS, PASSING_SECONDS = 8, 10.0
"""A model that passes runs again up to so often, in case its failure is flaky."""
SAVING_SHARE = 0.1
"""Of the time. Only while the best graph is still large does this skip a step."""
MOST_SIDE_FINDS, SIDE_FIND_ELEMENTS = 5, 1 << 22
MOST_BUGS = 20
REFERENCE_SECONDS = 20.0
"""What the reference gets for a candidate, on top of a multiple of its time for the whole model."""


@dataclass(frozen=True)
class Plan:
    output: Path
    settings: Settings = field(default_factory=Settings)
    match: re.Pattern[str] | None = None
    budget: float | None = None
    jobs: int = 1
    every_bug: bool = False
    resume: bool = False
    remote: Remote | None = None
    progress: Callable[[int, int, str], None] = lambda ops, checks, step: None

    def __post_init__(self) -> None:
        if self.jobs < 1 or not (self.budget is None or self.budget > 0):
            raise InputError("-j and --budget must be above 0")


def reduce_model(fragment: Fragment, subject: Subject, judge: Judge, plan: Plan) -> list[Reduction]:
    """Raises `NothingToReduce` if the model does not fail."""
    began = time.monotonic()
    judge.start(subject, fragment.kind)
    subject = subject if isinstance(subject, Command) else subject.for_kind(fragment.kind)
    digest = hashlib.sha256(getattr(fragment, "function", "").encode())
    with fragment.path.open("rb") as file:
        digest.update(hashlib.file_digest(file, "sha256").digest())
    for array in (fragment.inputs or {}).values():
        digest.update(raw_bytes(array))
    release = None if isinstance(subject, Command) else judge.release(subject, fragment.kind)
    identity = {
        "model": digest.hexdigest(),
        "compiler": subject.template if isinstance(subject, Command) else str(subject),
        "release": release,
        "tolerance or limit": plan.settings.chosen(),
        "--match": plan.match and plan.match.pattern,
        "--all": plan.every_bug,
    }
    with (
        OutputFolder(plan.output, identity, plan.resume) as output,
        tempfile.TemporaryDirectory(prefix="nnrepro-") as scratch,
    ):
        checker = Checker(
            judge, subject, Store(Path(scratch)), Journal(output.journal), plan.jobs, plan.remote
        )
        try:
            return _Run(
                fragment, checker, plan, output.path, Saver(subject, release, plan.settings, began)
            ).reductions()
        except Invalid as error:
            raise InputError(f"the model is invalid: {one_line(error, 400)}") from error
        except OutOfBudget:
            raise InputError(
                "--budget ran out before the search began; give it more seconds, and --resume"
            ) from None
        finally:
            judge.references.reset()
            checker.close()


class _Run:
    def __init__(self, fragment: Fragment, checker: Checker, plan: Plan, folder: Path, saver: Saver) -> None:
        self.fragment, self.checker, self.plan, self.folder, self.saver = (
            fragment,
            checker,
            plan,
            folder,
            saver,
        )
        self.deadline = saver.began + plan.budget if plan.budget else float("inf")
        self.lost: list[str] = []
        self.rate: Rate | None = None
        self.names = all_names(fragment.model) if isinstance(fragment, OnnxFragment) else set()
        self.ops_before = count_ops(fragment.model) if isinstance(fragment, OnnxFragment) else 0
        self._forms = self._capture()
        self._captured: list[tuple[Dialect, Graph]] = []

    def _capture(self) -> Iterator[tuple[Dialect, Graph]]:
        if isinstance(self.fragment, OnnxFragment):
            from nnrepro.reducer.onnx.dialect import forms

            yield from forms(self.fragment, self.checker.judge.references, self.checker.store)
        else:
            from nnrepro.reducer.torch import capture

            yield from capture.forms(self.fragment, self.lost.append)

    def forms(self) -> Iterator[tuple[Dialect, Graph]]:
        yield from list(self._captured)
        for form in self._forms:
            self._captured.append(form)
            yield form

    def _runs_as_it_is(self) -> bool:
        """A command takes only `.py` files with `build()`, and few compilers take TorchScript."""
        subject, fragment = self.checker.subject, self.fragment
        if isinstance(fragment, OnnxFragment):
            return True
        if isinstance(subject, Command):
            return fragment.path.suffix == ".py" and fragment.function == "build" and fragment.inputs is None
        return not fragment.is_torchscript or subject.runner.takes_torchscript

    @functools.cached_property
    def _original(self) -> Fragment:
        if not isinstance(self.checker.subject, Command):
            return self.fragment
        return copy_for_command(
            self.fragment, self.checker.judge.references, self.checker.store.folder / "original"
        )

    def _check_original(self, attempt: int) -> Verdict:
        if self._runs_as_it_is():
            return self.checker.check_file(f"original.{attempt}", self._original, self.plan.settings)
        assert isinstance(self.fragment, TorchFragment)
        self.checker.judge.references.for_torch(self.fragment)  # so that a bad model is refused by name
        form = next(self.forms(), None)
        if form is None:
            raise InputError(
                f"the model cannot be captured ({self.lost[0]}); pass it as a file.py with build()"
            )
        return self.checker.submit(*form, self.plan.settings, attempt).result()

    def _goal(self) -> Goal:
        """The failure to reduce, with its rate measured if it is flaky."""
        self.plan.progress(self.ops_before, 0, "check the model")
        spent, verdict = 0.0, self._check_original(0)
        if verdict.outcome is Outcome.INVALID:
            raise Invalid(verdict.message)
        for attempt in range(PASSING_RUNS):
            found = self._check_original(attempt)
            goal = Goal(found, self.names, self.plan.match)
            if found.outcome.is_failure and goal.matches(found):
                if not goal.is_a_limit:
                    rate = measure_rate(self._check_original, goal, runs=4, seconds=0.5)
                    self.rate = rate if rate.failures < rate.runs else None
                return goal
            spent += sum(found.timings.values())
            if spent > PASSING_SECONDS:
                break
        subject = self.checker.subject
        if verdict.outcome.is_failure:
            raise NothingToReduce(
                f"The model fails on {subject}, but --match is not in its output: {one_line(verdict.message)}"
            )
        sentence = f"The model {'passes' if verdict.outcome is Outcome.PASS else 'compiles'} on {subject}, so there is nothing to reduce."
        if verdict.amplified_rounding:
            form = next(self.forms(), None)
            sentence += f" The difference is rounding that the model amplifies: {verdict.message}. {amplifier(*form) if form else ''}"
        raise NothingToReduce(sentence)

    def reductions(self) -> list[Reduction]:
        goal = self._goal()
        for dialect, graph in self.forms():
            if isinstance(self.fragment, TorchFragment):
                self.ops_before = graph.ops
            began = time.monotonic()
            trace_of(dialect, graph)
            self.checker.judge.references.seconds = REFERENCE_SECONDS + 30 * (time.monotonic() - began)
            bug = _Bug(
                self, dialect, graph, goal, self.folder / "bug-1" if self.plan.every_bug else self.folder
            )
            if bug.reduce(unless_lost=True):
                return self._further_bugs(bug) if self.plan.every_bug else [self._with_side_finds(bug)]
            self.lost.append(f"{dialect.name}: it does not fail the same way")
        if isinstance(self.fragment, TorchFragment) and self.fragment.path.suffix.lower() == ".py":
            return [self._narrowed(self.fragment, goal)]
        raise InputError(
            f"the model fails, but not once it is rewritten, so it cannot be reduced ({'; '.join(self.lost)}); "
            "if only the message differs, pass --match"
        )

    def _narrowed(self, fragment: TorchFragment, goal: Goal) -> Reduction:
        from nnrepro.reducer.torch.narrow import narrow

        def fails(key: str, candidate: Fragment) -> bool:
            self.plan.progress(self.ops_before, self.checker.checks, "narrow to a submodule")
            if isinstance(self.checker.subject, Command):
                shutil.copyfile(
                    candidate.path.with_name("inputs.npz"), self.checker.store.folder / "model.npz"
                )
            with contextlib.suppress(NoVerdict):
                return time.monotonic() < self.deadline and goal.matches(
                    self.checker.check_file(f"submodule {key}", candidate, self.plan.settings)
                )
            return False

        whole, part = narrow(fragment, self.checker.store.folder, fails)

        def write(folder: Path, stem: str) -> Path:
            if not fragment.is_temporary:
                return part.save(fragment.path.absolute(), fragment.function, folder)
            shutil.copytree(fragment.path.parent, folder / "model.original")
            return part.save(Path("model.original", fragment.path.name), fragment.function, folder)

        note = (
            f"Every capture loses this bug ({'; '.join(self.lost)}), so it is only narrowed to {part.label}."
        )
        folder = self.folder / "bug-1" if self.plan.every_bug else self.folder
        facts = {"ops_before": whole.ops(), "ops_after": part.ops(), "origins": [part.label], "notes": [note]}
        save = functools.partial(
            self.saver.save, folder, write, None, [type(part.module).__name__], goal.verdict
        )
        facts |= {"stop_reason": "narrowed", "original_weights": True}
        save(checks=self.checker.checks, **facts)
        return save(verified=self.verify(folder, goal, 1), checks=self.checker.checks, **facts)

    def verify(self, folder: Path, goal: Goal, repeats: int) -> bool:
        """Whether the written files, loaded as a user would, fail the same way twice."""
        fragment = load_entry(folder).fragment()
        if isinstance(self.checker.subject, Command):
            fragment = beside_its_inputs(
                load_entry(folder), Path(tempfile.mkdtemp(dir=self.checker.store.folder))
            )
        digest = hashlib.sha256(fragment.path.read_bytes()).hexdigest()
        wanted = 1 if goal.is_a_limit or repeats > 1 else 2
        failures = 0
        for attempt in range(wanted * repeats):
            failures += goal.matches(
                self.checker.check_file(f"{digest}.{attempt}", fragment, self.plan.settings)
            )
            if failures == wanted:
                return True
        return False

    def _with_side_finds(self, bug: "_Bug") -> Reduction:
        finds = sorted(bug.search.problem.side_finds.values(), key=lambda find: find[0].sort_key)
        for number, (graph, verdict) in enumerate(finds[:MOST_SIDE_FINDS], 1):
            folder = self.folder / "side-finds" / str(number)
            is_kept = graph.sort_key[1] <= SIDE_FIND_ELEMENTS
            if is_kept:
                bug.save("side find", folder, graph, verdict)
            where = f"kept unreduced in side-finds/{number}" if is_kept else "too large to keep"
            bug.notes.append(
                f"Another failure showed on the way ({where}; --all reduces it): {verdict.signature}"
            )
        return bug.save(bug.stop_reason) if finds else bug.saved

    def _further_bugs(self, bug: "_Bug") -> list[Reduction]:
        dialect, remaining = bug.dialect, bug.search.whole
        found, seen, side_finds = [], set(), {}
        with contextlib.suppress(OutOfBudget):
            for _ in range(3 * MOST_BUGS):
                node = culprit(bug.search.whole, bug.search.problem.graph)
                # An error with a message is known by that; wrong values and crashes only by the op.
                signature = bug.search.problem.verdict.signature
                identity = (str(signature), "" if signature.message or signature.operators else node.op)
                is_new = identity not in seen
                seen.add(identity)
                if is_new:
                    found.append(bug.saved)
                else:
                    shutil.rmtree(bug.folder)
                side_finds |= bug.search.problem.side_finds
                if remaining and bug.masks:
                    remaining = cut_out(
                        dialect,
                        remaining,
                        look_alikes(
                            bug.search.whole,
                            node,
                            not is_new or bool(identity[1]) or bool(signature.operators),
                        ),
                    )
                following = self._next_failure(dialect, remaining) if remaining and bug.masks else None
                masks = following is not None
                known = {text for text, _ in seen}
                while not following and side_finds:
                    text = next(iter(side_finds))
                    graph, verdict = side_finds.pop(text)
                    covered = verdict.signature.operators and all(
                        any(op in other for other in known) for op in verdict.signature.operators
                    )
                    following = None if text in known or covered else (graph, verdict)
                if not following or len(found) >= MOST_BUGS or bug.stop_reason == "budget":
                    break
                bug = _Bug(
                    self,
                    dialect,
                    following[0],
                    Goal(following[1]),
                    self.folder / f"bug-{len(found) + 1}",
                    masks,
                )
                bug.reduce(unless_lost=False)
        return found

    def _next_failure(self, dialect: Dialect, graph: Graph) -> tuple[Graph, Verdict] | None:
        """What is left of the model with a failure of it, if it has one."""
        self.plan.progress(graph.ops, self.checker.checks, "look for another bug")
        for candidate in filter(None, (next(samples(dialect, graph), None), graph)):
            if time.monotonic() > self.deadline:
                raise OutOfBudget
            verdict = self.checker.submit(dialect, candidate, self.plan.settings).result()
            if verdict.outcome.is_failure:
                return graph, verdict
        return None


class _Bug:
    """The reduction of one failure, with the best result so far on disk."""

    def __init__(
        self, run: _Run, dialect: Dialect, graph: Graph, goal: Goal, folder: Path, masks: bool = True
    ) -> None:
        """`masks` says that `graph` is what is left of the whole model, and not a side find."""
        self.run, self.dialect, self.folder, self.masks = run, dialect, folder, masks
        self.search = Search(
            dialect, graph, goal, run.checker, run.plan.settings, run.deadline, self._on_step
        )
        if run.rate:
            self.search.rate, self.search.problem.repeats = run.rate, run.rate.repeats
        self.stop_reason: StopReason = "minimal"
        self.notes = [f"Reduced as {dialect.name}, because {'; '.join(run.lost)}."] if run.lost else []
        self.saved: Reduction
        self._explanation, self._verified = Explanation(), False
        self._history = [self._size(graph)]
        self._next_save = 0.0
        self._first_check = 0 if folder.name == "bug-1" or folder == run.folder else run.checker.checks
        self._explain_checks = 0

    def _size(self, graph: Graph) -> tuple[float, int, int]:
        return round(time.monotonic() - self.run.saver.began, 2), graph.ops, int(graph.sort_key[1])

    def _on_step(self, step: str, shrank: bool) -> None:
        graph = self.search.problem.graph
        self.run.plan.progress(graph.ops, self.run.checker.checks, step)
        if shrank:
            self._history.append(self._size(graph))
        if (
            graph is not self.search.whole
            and graph is not self._on_disk
            and time.monotonic() >= self._next_save
        ):
            began = time.monotonic()
            self.save("running")
            took = time.monotonic() - began
            self._next_save = began + took / SAVING_SHARE if took > 0.1 else 0

    _on_disk: Graph | None = None

    def reduce(self, unless_lost: bool) -> bool:
        """Returns `False`, with `unless_lost`, if this form of the model does not show the bug."""
        search, run = self.search, self.run
        try:
            if not search.holds_the_bug() and unless_lost:
                return False
            search.run()
        except OutOfBudget:
            self.stop_reason = "budget"
        except KeyboardInterrupt:
            if search.problem.graph is not search.whole:
                self.save("interrupted")
            raise
        if search.near_limit:
            self.notes.append(
                "The model itself is close to the limit, so the result is too; lower the limit for a clearer one."
            )
        self.save("running")
        self._verified = run.verify(self.folder, search.problem.goal, search.problem.repeats)
        if not self._verified:
            self.notes.append(
                "The written files did not fail the same way when checked again: do not rely on them."
            )
        if self.stop_reason == "minimal":
            run.plan.progress(search.problem.graph.ops, run.checker.checks, "explain")
            before = run.checker.checks
            self._explanation = explain(search.problem)
            self._explain_checks = run.checker.checks - before
        self.save(self.stop_reason)
        return True

    def save(
        self,
        stop_reason: StopReason,
        folder: Path | None = None,
        graph: Graph | None = None,
        verdict: Verdict | None = None,
    ) -> Reduction:
        """Save the best graph so far; or, with the other arguments, a side find."""
        problem, rate, explanation = self.search.problem, self.search.rate, self._explanation
        shown = graph or problem.graph
        facts: dict[str, Any] = {
            "ops_before": self.run.ops_before,
            "ops_after": shown.ops,
            "checks": self.run.checker.checks - self._first_check - self._explain_checks,
            "stop_reason": stop_reason,
            "original_weights": shown.holds_users_values,
            "origins": [f"{node.op}: {node.origin}" for node in shown.nodes[:50] if node.origin],
        }
        twin = None
        if graph is None:
            facts |= {
                "conditions": explanation.conditions,
                "incidental": explanation.incidental,
                "notes": self.notes,
            }
            facts |= {
                "verified": self._verified,
                "history": self._history,
                "explain_checks": self._explain_checks,
            }
            facts["failure_rate"] = (rate.failures, rate.runs) if rate else None
            if explanation.twin and (shown.holds_users_values or not explanation.twin.holds_users_values):
                twin = functools.partial(self.dialect.save, explanation.twin)
        model, ops = functools.partial(self.dialect.save, shown), [node.op for node in shown.nodes[:6]]
        result = self.run.saver.save(
            folder or self.folder, model, twin, ops, verdict or problem.verdict, **facts
        )
        if graph is None:
            self.saved, self._on_disk = result, shown
        return result
