"""Entries as pytest's collectors and items: one item for each model and compiler."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from nnrepro.corpus.entry import FILE, Entry, entry_folders, load_entry
from nnrepro.corpus.expectations import Status
from nnrepro.corpus.plugin import RUN
from nnrepro.corpus.results import Result
from nnrepro.errors import InputError
from nnrepro.runners.registry import Compiler
from nnrepro.text import one_line

LOG_LINES = 15


def collector_for(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if (path / FILE).is_file():
        return EntryFolder.from_parent(parent, path=path)
    # pytest also asks about every folder on the way down to one that was named; those stay ordinary.
    named = parent.session._initialpaths
    is_on_the_way = any(
        path in other.parents and not any(name.is_file() for name in (other / FILE, other.with_name(FILE)))
        for other in named
    )
    if not is_on_the_way and not any(path.glob("test_*.py")) and any(path.glob(f"*/{FILE}")):
        return CorpusFolder.from_parent(parent, path=path)
    return None


class CorpusFolder(pytest.Directory):
    def collect(self) -> Iterator[pytest.Collector]:
        for folder in entry_folders(self.path):
            yield EntryFolder.from_parent(self, path=folder, nodeid=f"{self._prefix}{folder.name}")

    @property
    def _prefix(self) -> str:
        return f"{self.nodeid if self.nodeid not in ('', '.') else self.path.name}/"


class EntryFolder(pytest.Directory):
    def collect(self) -> Iterator[pytest.Collector]:
        name = self.nodeid if self.nodeid not in ("", ".") else self.path.name
        yield EntryFile.from_parent(self, path=self.path / FILE, nodeid=f"{name}/{FILE}")


class EntryFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        run = self.config.stash[RUN]
        try:
            entry = load_entry(self.path.parent)
        except InputError as error:
            raise self.CollectError(str(error)) from None
        for twin in (False, True) if entry.record.twin else (False,):
            for compiler in run.compilers_for(entry, twin):
                name = f"{entry.name}[{'twin-' if twin else ''}{compiler.pinned}]"
                yield Check.from_parent(self, name=name, entry=entry, compiler=compiler, twin=twin)


class Red(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class Check(pytest.Item):
    def __init__(self, *, entry: Entry, compiler: Compiler, twin: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.entry, self.compiler, self.twin = entry, compiler, twin
        self.result: Result | None = None
        self.extra_keyword_matches.update(entry.record.tags)

    def runtest(self) -> None:
        result = self.result = self.config.stash[RUN].check(self.entry, self.compiler, self.twin)
        reason = one_line(result.reason, 200)
        if result.status is Status.SKIPPED:
            pytest.skip(reason)
        if result.status in (Status.KNOWN, Status.FIXED):
            self.add_marker(pytest.mark.xfail(reason=reason, strict=False))
        if result.status.is_red or result.status is Status.KNOWN:
            raise Red(result)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, InputError):
            return str(excinfo.value)
        if not isinstance(excinfo.value, Red):
            return super().repr_failure(excinfo, style)
        result = excinfo.value.result
        lines = [one_line(result.reason, 600), f"{result.compiler} {result.release}: {one_line(result.message, 600)}"]
        lines += [f"signature: {result.signature}", f"rerun: {result.rerun}"]
        return "\n".join(lines + (["end of the log:", *result.log.splitlines()[-LOG_LINES:]] if result.log else []))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
