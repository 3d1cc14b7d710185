"""Gets verdicts on graphs: writes each candidate, checks it, and never checks the same one twice."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from nnrepro.errors import NoVerdict
from nnrepro.files import write_npz
from nnrepro.fragment import Fragment
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.journal import Journal
from nnrepro.reducer.store import Store
from nnrepro.runners.command import Command
from nnrepro.runners.judge import Judge, Subject
from nnrepro.runners.references import Invalid
from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict, invalid


class Checker:
    def __init__(
        self,
        judge: Judge,
        subject: Subject,
        store: Store,
        journal: Journal,
        jobs: int,
        admits: Callable[[Dialect, Graph], bool] = lambda dialect, graph: True,
    ) -> None:
        self.judge, self.subject, self.store, self.journal, self.jobs = judge, subject, store, journal, jobs
        self._admits = admits
        self._threads = ThreadPoolExecutor(jobs)
        self._running: dict[str, Future[Verdict]] = {}
        self._numbers = itertools.count()

    @property
    def checks(self) -> int:
        return self.journal.checks

    @property
    def has_room(self) -> bool:
        return sum(not future.done() for future in self._running.values()) < self.jobs

    def drop_waiting(self) -> None:
        """Give up the checks that have not started."""
        for future in self._running.values():
            future.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def submit(self, dialect: Dialect, graph: Graph, settings: Settings, attempt: int = 0) -> "Future[Verdict]":
        """Start a check. Another `attempt` at the same candidate is run afresh."""
        done: Future[Verdict] = Future()
        stem = self.store.folder / f"candidate{next(self._numbers)}"
        try:
            if not self._admits(dialect, graph):
                raise Invalid("a compiler may rightly differ on it")
            fragment = dialect.write(graph, stem, self.store)
        except Invalid as error:
            done.set_result(invalid(error))
            return done
        inputs = [source.array for source in graph.sources.values() if source.is_input]
        digest = hashlib.sha256(fragment.path.read_bytes() + "".join(map(self.store.digest, inputs)).encode())
        key = f"{digest.hexdigest()[:32]}.{attempt}"
        running = self._running.get(f"{key}{settings}")
        if running and not running.done():
            fragment.path.unlink()
            return running
        if known := self.journal.find(key, settings):
            fragment.path.unlink()
            done.set_result(known)
            return done
        self._running = {name: future for name, future in self._running.items() if not future.done()}
        future = self._threads.submit(self._check, key, dialect, graph, fragment, settings)
        future.add_done_callback(lambda _: fragment.path.unlink(missing_ok=True))
        self._running[f"{key}{settings}"] = future
        return future

    def _check(self, key: str, dialect: Dialect, graph: Graph, fragment: Fragment, settings: Settings) -> Verdict:
        """It holds `graph`, and so keeps its tensors in the store, until the check ends."""
        beside = fragment.path.with_suffix(".npz")
        try:
            if isinstance(self.subject, Command):
                # A command has no reference of its own to catch an invalid candidate.
                dialect.validate(graph, fragment)
                write_npz(beside, dialect.inputs(graph))
            verdict = self.judge.check(fragment, self.subject, settings)
            spent = verdict.outcome is not Outcome.INVALID or isinstance(self.subject, Command)
        except (Invalid, NoVerdict) as error:
            verdict, spent = invalid(error), False
        finally:
            beside.unlink(missing_ok=True)
        self.journal.add(key, settings, verdict, spent)
        return verdict

    def check_file_often(self, key: str, fragment: Fragment, settings: Settings, times: int) -> Iterator[Verdict]:
        """As many at a time as the jobs allow."""
        for start in range(0, times, self.jobs):
            keys = [f"{key}.{attempt}" for attempt in range(start, min(times, start + self.jobs))]
            yield from list(self._threads.map(lambda one: self.check_file(one, fragment, settings), keys))

    def check_file(self, key: str, fragment: Fragment, settings: Settings) -> Verdict:
        """Check a model as it stands on disk, once for each `key`."""
        verdict = self.journal.find(key, settings)
        if verdict is None:
            verdict = self.judge.check(fragment, self.subject, settings)
            self.journal.add(key, settings, verdict, True)
        return verdict
