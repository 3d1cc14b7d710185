"""Runs a script as its reader would, and says whether it shows the failure that was meant."""

import os
import re
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.script import MISMATCH
from nnrepro.runners.client import Reply
from nnrepro.runners.failures import OUT_OF_MEMORY
from nnrepro.runners.workers import Workers
from nnrepro.verdict import Outcome

START_SECONDS = 180
"""For imports and cold caches, which a check in a warm worker does not pay."""
_WORD = re.compile(r"[A-Za-z]+")


def run_script(workers: Workers, case: Case, script: Path) -> Reply:
    python = case.python or sys.executable
    # The job's own TMPDIR would make every cache cold.
    line = shlex.join(["env", f"TMPDIR={tempfile.gettempdir()}", os.path.abspath(python), "-u", script.name])
    limits = case.settings.seconds + START_SECONDS, 2 * case.settings.memory_bytes + (1 << 30)
    return workers.command().call("command_job:run", *limits, line=f"exec {line}", cwd=str(script.parent))


def _holds(log: str, message: str) -> bool:
    """Whether the words of a masked message are in the log, in order."""
    words = iter(_WORD.findall(log))
    return all(word in words for word in _WORD.findall(message))


def _shows(reply: Reply, signature: str) -> bool:
    outcome, _, detail = Outcome(signature.split()[0]), *signature.partition(": ")[1:]
    if outcome is Outcome.CRASH:
        name = detail.partition(":")[0]
        return reply.code == -getattr(signal, name, 0) or f"<Signals.{name}" in reply.log
    if outcome is Outcome.TIMEOUT:
        return "Timeout (" in reply.log
    if outcome is Outcome.MEMORY:
        return reply.code < 0 or bool(OUT_OF_MEMORY.search(reply.log))
    if outcome is Outcome.MISMATCH:
        return bool(re.search(rf"^(\w+Error: )?{MISMATCH}", reply.log, re.M))
    if outcome is Outcome.UNSUPPORTED:
        return all(_holds(reply.log, operator) for operator in detail.split(", "))
    kind, _, message = detail.partition(": ") if outcome is Outcome.ERROR else ("", "", detail)
    if kind.startswith("exit status"):
        return (kind in reply.log or kind == f"exit status {reply.code}") and _holds(reply.log, message)
    # A reason that the runner took from the log is printed before the exception, not after it.
    return kind in reply.log and _holds(reply.log * 2, message)


def shows_the_failure(case: Case, reply: Reply) -> bool:
    assert case.verdict
    signatures = [str(case.verdict.signature), *(text for f in case.known if f.flaky for text in f.signature)]
    return reply.limit is None and reply.code != 0 and any(_shows(reply, signature) for signature in signatures)
