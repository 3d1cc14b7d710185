"""`nnrepro add`."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nnrepro.cli import options
from nnrepro.errors import InputError
from nnrepro.runners.registry import Compiler, parse_compiler
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings, parse_size
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Verdict

if TYPE_CHECKING:
    from nnrepro.corpus.entry import Entry
    from nnrepro.runners.judge import Judge, Subject

FLAKY_RUNS = 30


def _recheck(judge: "Judge", entry: "Entry", subject: "Subject", settings: Settings, runs: int) -> Verdict:
    from nnrepro.reducer.originals import beside_its_inputs

    with tempfile.TemporaryDirectory(prefix="nnrepro-") as scratch:
        fragment = entry.fragment() if isinstance(subject, Compiler) else beside_its_inputs(entry, Path(scratch))
        for _ in range(runs):
            verdict = judge.check(fragment, subject, settings)
            if verdict.outcome is not Outcome.PASS:
                break
    if verdict.outcome is Outcome.INVALID:
        raise InputError(f"the model in {entry.folder} is invalid: {verdict.message}; reduce it again")
    return verdict


def _needs_its_inputs(judge: "Judge", entry: "Entry", subject: "Subject", settings: Settings, verdict: Verdict) -> bool:
    from nnrepro.loading import load_file
    from nnrepro.reducer.goal import Goal

    goal = Goal(verdict)
    if entry.kind() != "onnx" or not isinstance(subject, Compiler) or goal.is_a_limit:
        return True
    return not all(goal.matches(judge.check(load_file(entry.model, seed=seed), subject, settings)) for seed in range(3))


def add(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that `nnrepro reduce` wrote.")],
    name: Annotated[str, Option(help="The new entry's name.")],
    issue: Annotated[str | None, Option(metavar="URL", help="The report that it came from.")] = None,
    title: Annotated[str | None, Option(help="One line on the bug.")] = None,
    tags: Annotated[list[str] | None, Option("--tag", help="Repeat it for more.")] = None,
    corpus: Annotated[Path | None, Option(metavar="DIR", help="Default: the checkout's corpus.")] = None,
    compiler: options.OptionalCompiler = None,
    check: options.Check = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    memory: options.Memory = None,
    as_json: options.Json = False,
) -> int:
    """Check a reduced model again, and make it a corpus entry. Exits 1 if it no longer fails that way."""
    from nnrepro.corpus.adding import same_bugs, target_folder, write_entry
    from nnrepro.corpus.entry import BUILT_IN, Failure, is_stand_in, load_entry
    from nnrepro.reducer.result import FILE, read_result
    from nnrepro.runners.command import Command
    from nnrepro.runners.judge import Judge

    target, entry = target_folder(corpus, name), load_entry(folder)
    if issue and not issue.startswith(("https://", "http://")):
        raise InputError(f"--issue {issue!r} is not a link; give the report's URL")
    failures = [failure for failure in entry.record.failures if failure.evidence != "stand-in"]
    known = [failure for failure in failures if failure.evidence == "measured" and not failure.twin]
    result = read_result(folder) if (folder / FILE).exists() else None
    command = check or (result.check if result and not compiler else None)
    if not (command or compiler or known):
        lack = "names no compiler to check it on" if failures == entry.record.failures else "was reduced on a stand-in"
        raise InputError(f"{folder} {lack}; pass -c COMPILER")
    subject = Command(command) if command else parse_compiler(compiler or known[0].compiler).for_kind(entry.kind())
    expected = [text for failure in known if failure.compiler == str(subject) for text in failure.signature]
    expected += [result.signature] if result and command else []
    is_flaky = any(failure.flaky for failure in known) or bool(result and result.failure_rate)
    settings = Settings(timeout, parse_size(memory)).over(entry.settings)
    if command:
        options.tell(f"checking it again with: {command}")
    with Judge(Workers(python)) as judge:
        if isinstance(subject, Compiler) and is_stand_in(judge.release(subject, entry.kind())):
            raise InputError(f"this {subject.name} is a stand-in, whose results are never recorded; use the real SDK")
        verdict = _recheck(judge, entry, subject, settings, FLAKY_RUNS if is_flaky else 1)
        if not verdict.outcome.is_failure or (expected and str(verdict.signature) not in expected):
            print(f"Nothing was added: on {subject} the model now gives another result, {one_line(verdict.signature)}")
            return 1
        keep_inputs = is_flaky or _needs_its_inputs(judge, entry, subject, settings, verdict)
        twins = []
        if isinstance(subject, Compiler):
            if not expected:
                failures.append(
                    Failure.measured(str(subject), judge.release(subject, entry.kind()), verdict, flaky=is_flaky)
                )
            twins = same_bugs(entry.model, str(subject), str(verdict.signature), [BUILT_IN, target.parent])
    changes = {"failures": failures, "source": issue or entry.record.source, "title": title or entry.record.title}
    record = entry.record.model_copy(update={**changes, "tags": [*entry.record.tags, *(tags or [])]})
    write_entry(entry, record, target, keep_inputs)
    if as_json:
        print(
            json.dumps(
                {"folder": str(target), "same_bug_as": [other.name for other in twins], **verdict.to_json()}, indent=2
            )
        )
        return 0
    print(f"Added {target}: {one_line(verdict.signature)}")
    if twins:
        print(f"The corpus already holds this bug, as {', '.join(sorted({other.name for other in twins}))}.")
    if record.original_weights:
        print("It still holds some of the original model's values; look at them before you share it.")
    if not failures:
        print("A --check command is not a compiler, so the entry records no failure yet.")
    flags = (["-c", subject.pinned] if isinstance(subject, Compiler) else []) + (
        ["--corpus", str(corpus)] if corpus else []
    )
    print("Next: " + shlex.join(["nnrepro", "run", *flags, *(["--python", python] if python else []), "-k", name]))
    return 0
