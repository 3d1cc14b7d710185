"""Holds a verdict against what an entry records."""

import functools
import platform
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from packaging.version import Version

from nnrepro.corpus.entry import Failure, Record, public_release
from nnrepro.verdict import Outcome, Stage, Verdict


class Status(StrEnum):
    PASSED = "passed"
    KNOWN = "known"
    FIXED = "fixed"
    SKIPPED = "skipped"
    NEW = "new"
    CHANGED = "changed"
    REGRESSED = "regressed"
    BROKEN = "broken"

    @property
    def is_red(self) -> bool:
        return self in (Status.NEW, Status.CHANGED, Status.REGRESSED, Status.BROKEN)


@dataclass(frozen=True)
class Finding:
    status: Status
    reason: str = ""


@functools.cache
def hardware() -> str:
    """The machine's architecture, CPU and widest vector instructions; records can be limited by it."""
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"^model name\s*: (.*)", info, re.M)
    vectors = [flag for flag in ("avx512f", "avx2", "sve", "asimd") if re.search(rf"\b{flag}\b", info)]
    return " ".join([platform.machine(), model[1] if model else platform.processor(), *vectors[:1]])


def recorded(record: Record, compiler: str, release: str, twin: bool) -> list[Failure]:
    return [
        failure
        for failure in record.failures
        if (failure.compiler, failure.twin) == (compiler, twin)
        and failure.covers(release)
        and (failure.hardware or "").lower() in hardware().lower()
    ]


def is_the_same(failure: Failure, outcome: Outcome, signature: str) -> bool:
    if failure.evidence == "reported":
        return outcome is failure.outcome
    # A record with several signatures may span outcomes: a crash in one run, wrong values in the next.
    return signature in failure.signature and (outcome is failure.outcome or len(failure.signature) > 1)


def _shows_only_when_run(failure: Failure) -> bool:
    return failure.outcome is Outcome.MISMATCH or any(re.match(r"\w+ at run\b", text) for text in failure.signature)


def assess(record: Record, compiler: str, release: str, twin: bool, verdict: Verdict) -> Finding:
    failures, outcome = recorded(record, compiler, release, twin), verdict.outcome
    if outcome is Outcome.INVALID:
        return Finding(Status.BROKEN, f"a broken entry: {verdict.message}")
    if not outcome.is_failure:
        if not failures:
            return Finding(Status.PASSED)
        if verdict.stage is not Stage.COMPARE and any(map(_shows_only_when_run, failures)):
            return Finding(Status.SKIPPED, "it compiles, but its recorded failure needs a device to show")
        if all(failure.flaky for failure in failures):
            return Finding(Status.PASSED, "its recorded failure is flaky")
        return Finding(Status.FIXED, f"fixed: {compiler} {release} no longer gives {failures[0].outcome}")
    if any(is_the_same(failure, outcome, str(verdict.signature)) for failure in failures):
        return Finding(Status.KNOWN, f"{outcome}: {verdict.message}")
    if failures:
        expected = [text for failure in failures for text in failure.signature or [str(failure.outcome)]]
        return Finding(
            Status.CHANGED, f"changed: it fails in another way than the recorded {' or '.join(map(repr, expected))}"
        )
    now = Version(public_release(release))
    passed = [] if twin else [old for old in record.passes.get(compiler, []) if Version(public_release(old)) <= now]
    if outcome is not Outcome.UNSUPPORTED:
        return Finding(
            Status.NEW,
            "new: no failure is recorded for this release" + (f"; it passed on {passed[-1]}" if passed else ""),
        )
    operators = ", ".join(verdict.signature.operators)
    if passed:
        return Finding(Status.REGRESSED, f"regressed: {operators} is unsupported, but the model passed on {passed[-1]}")
    return Finding(Status.SKIPPED, f"unsupported: {operators}")
