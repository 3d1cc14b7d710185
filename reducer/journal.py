"""Every verdict of a reduction, in memory and on disk.

The search is deterministic, so resuming is running it again with the verdicts already known.
"""

import contextlib
import json
import threading
from dataclasses import replace
from typing import BinaryIO

from pydantic import TypeAdapter

from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict

LOG_CHARACTERS = 6000
_RECORD = TypeAdapter(tuple[str, float, int, bool, Verdict])


class Journal:
    def __init__(self, file: BinaryIO) -> None:
        """`file` stands at the first record, and is open for appending."""
        self._file, self._lock = file, threading.Lock()
        self._known: dict[str, list[tuple[float, int, Verdict]]] = {}
        self.checks = 0
        for line in file:
            with contextlib.suppress(ValueError):  # a line that a kill cut short
                self._remember(*_RECORD.validate_python(json.loads(line)))

    def _remember(self, key: str, seconds: float, memory: int, spent: bool, verdict: Verdict) -> None:
        self._known.setdefault(key, []).append((seconds, memory, verdict))
        self.checks += spent

    def find(self, key: str, settings: Settings) -> Verdict | None:
        for seconds, memory, verdict in self._known.get(key, ()):
            # Going past a limit says nothing about a higher one.
            too_soon = verdict.outcome is Outcome.TIMEOUT and seconds < settings.seconds
            if not too_soon and not (verdict.outcome is Outcome.MEMORY and memory < settings.memory_bytes):
                return verdict
        return None

    def add(self, key: str, settings: Settings, verdict: Verdict, spent: bool) -> None:
        """`spent` says whether it took a run of the compiler."""
        verdict = replace(verdict, log=verdict.log[-LOG_CHARACTERS:] if verdict.outcome.is_failure else "")
        record = (key, settings.seconds, settings.memory_bytes, spent, verdict)
        with self._lock:
            self._remember(*record)
            self._file.write(b"\n" + json.dumps(_RECORD.dump_python(record)).encode())
            self._file.flush()
