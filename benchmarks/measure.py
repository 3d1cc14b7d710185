"""Runs a command, and measures its time and its peak memory."""

import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


@dataclass
class Measured:
    code: int | None
    """`None` if it was stopped at the limit."""
    seconds: float
    peak: int
    """The bytes of its largest process."""
    together: int
    """The bytes of all its processes at once, without those of files that they map, which the system can take back."""


def _own_bytes(process):
    status = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * int(re.search(r"^Pss_Anon: +(\d+)", status, re.M)[1])


def measure(command, log, limit=3600, **popen):
    began, peak, together = time.monotonic(), 0, 0
    with open(log, "a") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **popen)
        while True:
            family = []
            with contextlib.suppress(psutil.Error, OSError, TypeError):  # a process has just ended
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
                together = max(together, sum(map(_own_bytes, family)))
            if time.monotonic() - began > limit:
                for member in family:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                return Measured(None, time.monotonic() - began, peak, together)
            with contextlib.suppress(psutil.TimeoutExpired):
                return Measured(process.wait(0.2), time.monotonic() - began, peak, together)


def nnrepro_reduce(model, folder, *flags, program=BIN / "nnrepro"):
    """The measurement, and `result.json` if there is one. `program` may be another release's."""
    folder = Path(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    measured = measure([program, "reduce", model, "-o", folder, *flags], f"{folder}.log")
    result = folder / "result.json"
    return measured, json.loads(result.read_text()) if result.exists() else None


def compiler_share(folder, seconds):
    """The time that a reduction's checks spent in the compiler or the command, as a percentage of `seconds`.

    Checks that ran side by side each count in full.
    """
    records = map(json.loads, filter(None, Path(folder, ".journal").read_text().splitlines()[1:]))
    timings = [record[-1]["timings"] for record in records]
    own = sum(spent for stages in timings for stage, spent in stages.items() if stage not in ("reference", "compare"))
    return f"{own / seconds:.0%}"
