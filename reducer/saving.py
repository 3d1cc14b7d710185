"""Writes a reduced model as an entry, with its `result.json`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnrepro.corpus.entry import FILE as ENTRY_FILE
from nnrepro.corpus.entry import Failure, Record, entry_text
from nnrepro.reducer.folder import publish
from nnrepro.reducer.result import FILE, Reduction
from nnrepro.runners.command import Command
from nnrepro.runners.judge import Subject
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Verdict

SHOWN_BYTES = 20_000
Writer = Callable[[Path, str], Path]
"""Writes a model into a folder under a stem, and returns its file."""


@dataclass
class Saver:
    subject: Subject
    release: str | None
    settings: Settings
    began: float

    def save(
        self, folder: Path, model: Writer, twin: Writer | None, ops: list[str], verdict: Verdict, **facts: Any
    ) -> Reduction:
        """`ops` name the bug in its title, and `facts` are the fields of `Reduction` that only the caller knows."""
        saved: list[Reduction] = []

        def write(staged: Path) -> None:
            path = model(staged, "model")
            sized = [file for file in staged.iterdir() if file.suffix != ".onnxtxt"]
            result = Reduction(
                folder=folder,
                code=path.read_text(encoding="utf-8")
                if path.suffix != ".onnx" and path.stat().st_size < SHOWN_BYTES
                else "",
                bytes=sum(file.stat().st_size for file in sized),
                seconds=round(time.monotonic() - self.began, 2),
                outcome=verdict.outcome,
                stage=verdict.stage,
                signature=str(verdict.signature),
                message=verdict.message,
                log=verdict.log,
                compiler=None if isinstance(self.subject, Command) else str(self.subject),
                release=self.release,
                check=self.subject.template if isinstance(self.subject, Command) else None,
                **facts,
            )
            record = Record(
                title=one_line(f"{', '.join(dict.fromkeys(ops))}: {verdict.signature}", 110),
                twin=twin(staged, "twin").name if twin else None,
                conditions=result.conditions,
                original_weights=result.original_weights,
                settings=dict[Any, Any](self.settings.chosen()),
                failures=[Failure.measured(result.compiler, self.release, verdict, flaky=bool(result.failure_rate))]
                if result.compiler and self.release
                else [],
            )
            (staged / ENTRY_FILE).write_text(entry_text(record), encoding="utf-8")
            (staged / FILE).write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")
            saved.append(result)

        publish(folder, write)
        return saved[0]
