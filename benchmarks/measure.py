"""Runs a command, and measures its time and the peak memory of its largest process."""

import contextlib
import json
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


def measure(command, log, limit=3600, **popen):
    began, peak = time.monotonic(), 0
    with open(log, "a") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **popen)
        while True:
            family = []
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
            if time.monotonic() - began > limit:
                for member in family:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                return Measured(None, time.monotonic() - began, peak)
            with contextlib.suppress(psutil.TimeoutExpired):
                return Measured(process.wait(0.1), time.monotonic() - began, peak)


def nnrepro_reduce(model, folder, *flags):
    """The measurement, and `result.json` if there is one."""
    folder = Path(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    measured = measure([BIN / "nnrepro", "reduce", model, "-o", folder, *flags], f"{folder}.log")
    result = folder / "result.json"
    return measured, json.loads(result.read_text()) if result.exists() else None
