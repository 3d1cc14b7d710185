"""What `reduce` prints at the end."""

import os
import shlex

from nnrepro.reducer.result import Reduction
from nnrepro.text import counted, one_line, printable

MOST_ORIGINS = 12


def summary(result: Reduction, flags: list[str]) -> str:
    """`flags` are those that the next command needs to find the compiler."""
    folder = min(os.path.relpath(result.folder), str(result.folder), key=len)
    where = f"{result.compiler} {result.release}" if result.compiler else "the check command"
    lines = [
        f"{counted(result.ops_before, 'op')} -> {counted(result.ops_after, 'op')} ({result.bytes:,} bytes) "
        f"in {counted(result.checks, 'check')} and {result.seconds:.1f} s"
        + (", stopped by --budget (--resume goes on)" if result.stop_reason == "budget" else ""),
        f"{result.outcome} on {where}: {one_line(result.message, 400)}",
    ]
    if result.failure_rate:
        lines.append("It is flaky: it failed in {} of {} runs.".format(*result.failure_rate))
    lines += ["", printable(result.code).strip()] if result.code else []
    for heading, items in (("It needs:", result.conditions), ("It came from:", result.origins[:MOST_ORIGINS])):
        lines += ["", heading, *(f"  {one_line(item)}" for item in items)] if items else []
    lines += ["", *(one_line(note, 1000) for note in result.notes)]
    weights = "Some of your values remain in it." if result.original_weights else "None of your values remain in it."
    command = ["nnrepro", "add", folder, "--name", "NAME", *flags]
    lines += [f"Saved in {folder}. {weights}", f"Next: {shlex.join(command)}"]
    if result.compiler:
        named = [] if "-c" in flags else ["-c", result.compiler]
        lines.append("  or: " + shlex.join(["nnrepro", "bundle", folder, *named, *flags, "-o", "DIR"]))
    return "\n".join(lines)
