"""Makes one bundle: sees the failure, writes the script, sees the failure again through it, and packs up."""

import contextlib
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from nnrepro.corpus.entry import Entry, is_stand_in, public_release
from nnrepro.errors import CannotWork, InputError, NoVerdict
from nnrepro.fragment import Fragment, TorchFragment
from nnrepro.reports.bundle.archive import archive
from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.environment import environment
from nnrepro.reports.bundle.issue import Evidence, issue_text, trimmed
from nnrepro.reports.bundle.onnx_parts import onnx_parts
from nnrepro.reports.bundle.privacy import Scrubber
from nnrepro.reports.bundle.script import FILES, Parts, header, script_body
from nnrepro.reports.bundle.torch_parts import torch_parts
from nnrepro.reports.bundle.verify import run_script, shows_the_failure
from nnrepro.reports.picture import graph_svg
from nnrepro.runners.environments import NotInstallable
from nnrepro.runners.judge import Judge
from nnrepro.runners.references import Invalid
from nnrepro.runners.registry import Compiler, NotInstalled, installed_compilers, interpreter_for, require_installed
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Outcome

FLAKY_RUNS = 8
OTHER_COMPILER_SECONDS = 60.0
SCRIPT, ISSUE, ARCHIVE = "repro.py", "issue.md", "repro.zip"
_INDUCTOR = 'backend="inductor"'


class NotReproduced(Exception):
    """There is no failure to hand over."""


@dataclass(frozen=True)
class Bundle:
    case: Case
    files: dict[str, bytes]


def _seen(entry: Entry, twin: bool, compiler: Compiler, settings: Settings, judge: Judge) -> Case:
    case = Case(entry.record, compiler.for_kind(entry.kind(twin)), twin, settings, None)
    try:
        require_installed(compiler, judge.workers.python)
        if is_stand_in(release := judge.release(compiler, entry.kind(twin))):
            raise NotInstalled(f"{compiler.name} is only a stand-in here")
        for _ in range(FLAKY_RUNS if case.is_flaky else 1):
            if (verdict := judge.check(entry.fragment(twin), compiler, settings)).outcome.is_failure:
                python = interpreter_for(compiler, judge.workers.python)
                return replace(
                    case, python=python and (shutil.which(python) or python), release=release, verdict=verdict
                )
    except (NotInstalled, NotInstallable, CannotWork) as error:
        if not any(failure.evidence != "stand-in" for failure in case.known):
            raise InputError(f"{entry.name} records no failure on a real {case.compiler}, and {error}") from error
        return replace(case, release=compiler.release or "".join(case.known[0].measured_on[-1:]))
    if verdict.outcome is Outcome.INVALID:
        raise Invalid(verdict.message)
    does = "passes" if verdict.outcome is Outcome.PASS else "compiles"
    raise NotReproduced(f"The model {does} on {case.compiler} {release}, so there is nothing to report.")


def _agreeing(case: Case, fragment: Fragment, judge: Judge) -> dict[str, list[str]]:
    """From the record. A fresh reduction has none, so there the compilers at hand are asked."""
    found = {name: releases[-1:] for name, releases in case.record.passes.items() if name != str(case.compiler)}
    if case.twin or case.record.passes:
        return {} if case.twin else found
    for other in installed_compilers(judge.workers.python):
        if other.name != case.compiler.name and other.takes(fragment.kind):
            with contextlib.suppress(InputError, NoVerdict):
                if judge.check(fragment, other, Settings(OTHER_COMPILER_SECONDS)).outcome is Outcome.PASS:
                    found[other.name] = [public_release(judge.release(other, fragment.kind))]
    return found


def model_parts(case: Case, fragment: Fragment, judge: Judge, scrub: Scrubber, folder: Path) -> Parts:
    if not isinstance(fragment, TorchFragment):
        return onnx_parts(case, fragment, judge, scrub, folder)
    if case.compiler.runner.compile_torch:
        return torch_parts(case, fragment, judge, scrub)
    return onnx_parts(case, judge.exported(fragment, case.settings, folder / "exported.onnx"), judge, scrub, folder)


def written(case: Case, parts: Parts, plain: bool, folder: Path) -> Evidence:
    body = script_body(case, parts, plain)
    found = environment(case, body)
    script = header(case, found) + body
    for name, content in {SCRIPT: script.encode(), **parts.beside}.items():
        (folder / name).write_bytes(content)
    return Evidence(parts, script, found)


def _verified(case: Case, parts: Parts, judge: Judge, scrub: Scrubber, folder: Path) -> Evidence:
    for plain in dict.fromkeys([parts.is_plain, False]):
        evidence = written(case, parts, plain, folder)
        if case.verdict is None:
            return evidence
        for _ in range(FLAKY_RUNS if case.is_flaky else 1):
            reply = run_script(judge.workers, case, folder / SCRIPT)
            if shows_the_failure(case, reply):
                mlir = folder / FILES / "model.mlir"
                evidence.log = scrub(reply.log + (f"\n{case.verdict.message}" if reply.code < 0 else ""))
                evidence.mlir = scrub(mlir.read_text(errors="replace")) if mlir.exists() else ""
                return evidence
    assert case.verdict
    raise NotReproduced(
        f"The model fails in nnrepro's worker ({one_line(case.verdict.signature)}), but not that way as a script, "
        f"so nothing was written. The script exited with {reply.limit or reply.code}:\n{trimmed(reply.log)}"
    )


def _simpler_backends(case: Case, script: str, judge: Judge, folder: Path) -> dict[str, bool]:
    """PyTorch's form asks which stage of `torch.compile` is at fault."""
    found = {}
    for backend in ("eager", "aot_eager") if case.verdict and _INDUCTOR in script else ():
        (path := folder / f"{backend}_backend.py").write_text(
            script.replace(_INDUCTOR, f"backend={backend!r}"), "utf-8"
        )
        reply = run_script(judge.workers, case, path)
        found[backend] = reply.code == 0 and not reply.limit
    return found


def make_bundle(entry: Entry, twin: bool, compiler: Compiler, settings: Settings, judge: Judge) -> Bundle:
    fragment = entry.fragment(twin)
    judge.workers.start_reference(compiler, fragment.kind)
    words = {"torch", "onnx", "numpy", "python", *re.findall(r"\w+", f"{compiler.name} {compiler.runner.distribution}")}
    with tempfile.TemporaryDirectory(prefix="nnrepro-") as scratch:
        try:
            case = _seen(entry, twin, compiler, settings, judge)
            scrub = Scrubber([entry.folder, Path(case.python or sys.executable).parents[1]], words)
            parts = model_parts(case, fragment, judge, scrub, Path(scratch))
        except Invalid as error:
            raise InputError(f"the model is invalid: {one_line(error, 400)}") from error
        (folder := Path(scratch, "script")).mkdir()
        evidence = _verified(case, parts, judge, scrub, folder)
        evidence.backends = _simpler_backends(case, evidence.script, judge, folder)
    case.agreeing = _agreeing(case, fragment, judge) if case.verdict or case.record.passes else {}
    script = {SCRIPT: evidence.script.encode(), **parts.beside}
    extras = {"model.mlir": evidence.mlir, "graph.svg": graph_svg(parts.shown), "log.txt": evidence.log}
    packed = archive(script | parts.files | {name: text.encode() for name, text in extras.items() if text})
    return Bundle(case, {**script, ISSUE: issue_text(case, evidence, scrub).encode(), ARCHIVE: packed})
