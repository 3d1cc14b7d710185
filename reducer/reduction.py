"""One run of `reduce`: from the user's model to folders of verified, explained fragments."""

import contextlib
import functools
import hashlib
import shutil
import time
from pathlib import Path

from nnrepro.errors import InputError, NoVerdict
from nnrepro.fragment import Fragment, TorchFragment
from nnrepro.reducer.bug import Bug
from nnrepro.reducer.checker import Checker
from nnrepro.reducer.edits import trace_of
from nnrepro.reducer.every_bug import every_bug
from nnrepro.reducer.folder import OutputFolder
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.journal import Journal
from nnrepro.reducer.plan import Plan
from nnrepro.reducer.problem import OutOfBudget
from nnrepro.reducer.result import Reduction
from nnrepro.reducer.run import Run
from nnrepro.reducer.saving import Saver
from nnrepro.reducer.store import Store, raw_bytes
from nnrepro.runners.command import Command
from nnrepro.runners.judge import Judge, Subject
from nnrepro.runners.references import Invalid
from nnrepro.scratch import scratch_folder
from nnrepro.text import one_line

REFERENCE_SECONDS = 20.0
"""What the reference gets for a candidate, on top of a multiple of its time for the whole model."""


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
        scratch_folder() as scratch,
    ):
        checker = Checker(judge, subject, Store(scratch), Journal(output.journal), plan.jobs, plan.admits)
        try:
            return _reductions(Run(fragment, checker, plan, output.path, Saver(subject, release, plan.settings, began)))
        except Invalid as error:
            raise InputError(f"the model is invalid: {one_line(error, 400)}") from error
        except OutOfBudget:
            raise InputError("--budget ran out before the search began; give it more seconds, and --resume") from None
        finally:
            judge.references.reset()
            checker.close()


def _reductions(run: Run) -> list[Reduction]:
    goal = run.goal()
    for dialect, graph in run.forms():
        if isinstance(run.fragment, TorchFragment):
            run.ops_before = graph.ops
        began = time.monotonic()
        trace_of(dialect, graph)
        run.checker.judge.references.seconds = REFERENCE_SECONDS + 30 * (time.monotonic() - began)
        bug = Bug(run, dialect, graph, goal, run.folder / "bug-1" if run.plan.every_bug else run.folder)
        if bug.reduce(unless_lost=True):
            return every_bug(run, bug) if run.plan.every_bug else [bug.with_side_finds()]
        run.lost.append(f"{dialect.name}: it does not fail the same way")
    if isinstance(run.fragment, TorchFragment) and run.fragment.path.suffix.lower() == ".py":
        return [_narrowed(run, run.fragment, goal)]
    raise InputError(
        f"the model fails, but not once it is rewritten, so it cannot be reduced ({'; '.join(run.lost)}); "
        "if only the message differs, pass --match"
    )


def _narrowed(run: Run, fragment: TorchFragment, goal: Goal) -> Reduction:
    from nnrepro.reducer.torch.narrow import narrow

    def fails(key: str, candidate: Fragment) -> bool:
        run.plan.progress(run.ops_before, run.checker.checks, "narrow to a submodule")
        if isinstance(run.checker.subject, Command):
            shutil.copyfile(candidate.path.with_name("inputs.npz"), run.checker.store.folder / "model.npz")
        with contextlib.suppress(NoVerdict):
            return time.monotonic() < run.deadline and goal.matches(
                run.checker.check_file(f"submodule {key}", candidate, run.plan.settings)
            )
        return False

    whole, part = narrow(fragment, run.checker.store.folder, fails)

    def write(folder: Path, stem: str) -> Path:
        if not fragment.is_temporary:
            return part.save(fragment.path.absolute(), fragment.function, folder)
        shutil.copytree(fragment.path.parent, folder / "model.original")
        return part.save(Path("model.original", fragment.path.name), fragment.function, folder)

    note = f"Every capture loses this bug ({'; '.join(run.lost)}), so it is only narrowed to {part.label}."
    folder = run.folder / "bug-1" if run.plan.every_bug else run.folder
    facts = {"ops_before": whole.ops(), "ops_after": part.ops(), "origins": [part.label], "notes": [note]}
    save = functools.partial(run.saver.save, folder, write, None, [type(part.module).__name__], goal.verdict)
    facts |= {"stop_reason": "narrowed", "original_weights": True}
    save(checks=run.checker.checks, **facts)
    return save(verified=run.verify(folder, goal, 1), checks=run.checker.checks, **facts)
