"""The pytest plugin for `--neighbours`: a small hunt around each entry that is recorded as fixed."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from nnrepro.corpus.collection import Check
from nnrepro.corpus.entry import Failure, entry_folders, load_entry, public_release
from nnrepro.corpus.plugin import RUN
from nnrepro.reducer.hunt.hunting import Hunt
from nnrepro.reducer.hunt.neighbours import Seed
from nnrepro.runners.registry import Compiler
from nnrepro.text import one_line

_HUNTS: "pytest.StashKey[dict[tuple[Compiler, Path], tuple[Hunt, list[Seed]]]]" = pytest.StashKey()


def _records(check: Check) -> list[Failure]:
    compiler = str(check.compiler.for_kind(check.entry.kind()))
    return [f for f in check.entry.record.failures if f.compiler == compiler and not (f.twin or check.twin)]


class Neighbours(pytest.Item):
    def __init__(self, *, check: Check, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.check = check

    def _hunt(self) -> tuple[Hunt, list[Seed]]:
        run, corpus = self.config.stash[RUN], self.check.entry.folder.parent
        hunts = self.config.stash.setdefault(_HUNTS, {})
        if (key := (self.check.compiler, corpus)) not in hunts:
            self.config.add_cleanup((stack := contextlib.ExitStack()).close)
            hunt = stack.enter_context(Hunt(self.check.compiler, run.judge, run.settings, self.config.option.seed))
            hunts[key] = hunt, hunt.learn([*map(load_entry, entry_folders(corpus))])
        return hunts[key]

    def runtest(self) -> None:
        entry, judge = self.check.entry, self.config.stash[RUN].judge
        now = Version(public_release(release := judge.release(self.check.compiler, entry.kind())))
        records = _records(self.check)
        if any(f.covers(release) or any(Version(public_release(r)) > now for r in f.measured_on) for f in records):
            pytest.skip(f"not recorded as fixed in {release}")
        hunt, seeds = self._hunt()
        before, found = hunt.tally.total(), []
        try:
            own = [seed for seed in seeds if seed.name == entry.name][:1]
            for neighbour, verdict in hunt.failing(own, seeds, self.config.option.neighbours) if own else ():
                folder = Path(tempfile.mkdtemp(prefix="nnrepro-neighbour-"))
                if result := hunt.new_bug(neighbour, verdict, folder):
                    found.append(f"{one_line(result.message)}\nreduced in {result.folder}\n{result.code}")
                else:
                    folder.rmdir()
        finally:
            judge.references.reset()
        if found:
            pytest.fail("\n".join([f"{entry.name} is fixed, but its neighbours are not:", *found]), pytrace=False)
        if hunt.tally.total() == before:
            pytest.skip("no valid neighbour could be drawn")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in list(items):
        if isinstance(item, Check) and item.parent and any("<" in failure.releases for failure in _records(item)):
            name = item.name.replace("[", "[neighbours-", 1)
            items.append(Neighbours.from_parent(item.parent, name=name, check=item))
