"""One corpus run: which compilers, the checks themselves, and gathering their results."""

import functools
import os
import shlex
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from tabulate import tabulate

from nnrepro.corpus import remote
from nnrepro.corpus.collection import Check
from nnrepro.corpus.entry import BUILT_IN, Entry, require_corpus
from nnrepro.corpus.expectations import Finding, Status, assess, hardware, recorded
from nnrepro.corpus.matrix import LEGEND, matrix
from nnrepro.corpus.results import Result, read_results, write_results
from nnrepro.corpus.updating import update_entry
from nnrepro.errors import CannotWork, InputError, NoVerdict, unknown
from nnrepro.runners.registry import Compiler, installed_compilers, parse_compiler, require_installed
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings, parse_size
from nnrepro.verdict import Outcome

if TYPE_CHECKING:
    from nnrepro.runners.judge import Judge

FLAKY_RUNS = 5
CODE_BYTES = 20_000
LOG_CHARACTERS = 6000


class CorpusRun:
    """Registered as a plugin. Under xdist the workers check, and the controller gathers."""

    def __init__(self, config: pytest.Config) -> None:
        option = self._option = config.option
        self._is_controller = not hasattr(config, "workerinput")
        self._named = list(dict.fromkeys(map(parse_compiler, option.compiler)))
        self.settings = Settings(option.check_timeout, parse_size(option.memory), option.rtol, option.atol)
        self._results: list[Result] = []
        self._by_folder: dict[str, list[Result]] = defaultdict(list)
        self._updated: list[str] = []
        if option.accept_new and not option.update:
            raise InputError("--accept-new records failures, so it needs --update too")
        self._path = config.invocation_params.dir / option.results if option.results else None
        for corpus in option.corpus:
            require_corpus(config.invocation_params.dir / corpus)
        if self._is_controller and self._path:
            _require_writable(self._path)
        self._homes, self._sender = remote.receive(config), None
        if self._is_controller and remote.is_remote(getattr(option, "tx", [])):
            self._sender = remote.Sender(config, _model_argument)
            config.pluginmanager.register(self._sender)
            return
        for compiler in self._named if self._is_controller else ():
            require_installed(compiler, option.python)
        if option.python and not self._named and not self._installed:
            raise InputError(f"{option.python} has no compiler that nnrepro knows; see `nnrepro compilers`")

    @functools.cached_property
    def _installed(self) -> list[Compiler]:
        return installed_compilers(self._option.python)

    @functools.cached_property
    def judge(self) -> "Judge":
        from nnrepro.runners.judge import Judge

        return Judge(Workers(self._option.python))

    def compilers_for(self, entry: Entry, twin: bool) -> Iterator[Compiler]:
        """Those that were named; or every installed one, also with the options that the entry's failures need."""
        compilers = self._named
        if not compilers:
            names = {compiler.name for compiler in self._installed}
            needed = [
                f.compiler for f in entry.record.failures if f.compiler.partition(":")[0] in names and not f.hardware
            ]
            sources = {compiler.source for compiler in self._installed}  # an option may pick another SDK
            compilers = list(dict.fromkeys([*self._installed, *map(parse_compiler, needed)]))
            compilers = [compiler for compiler in compilers if compiler.source in sources]
        return (compiler for compiler in compilers if compiler.takes(entry.kind(twin)))

    def _home(self, entry: Entry) -> tuple[str, str]:
        """An entry's folder and its MODEL argument, where the user is."""
        return self._homes.get(entry.folder) or (str(entry.folder), _model_argument(entry.folder))

    def _rerun(self, entry: Entry, compiler: Compiler, twin: bool) -> str:
        flags = ["--twin"] * twin + (["--python", self._option.python] if self._option.python else [])
        flags += [part for key, value in self.settings.chosen().items() for part in (f"--{key}", str(value))]
        return shlex.join(["nnrepro", "check", self._home(entry)[1], "-c", compiler.pinned, *flags])

    def check(self, entry: Entry, compiler: Compiler, twin: bool) -> Result:
        from nnrepro.loading import load_file

        self.judge.start(compiler, entry.kind(twin))
        release, path = self.judge.release(compiler, entry.kind(twin)), entry.file(twin)
        recorded_as = str(compiler.for_kind(entry.kind(twin)))
        is_flaky = any(failure.flaky for failure in recorded(entry.record, recorded_as, release, twin))
        seen: dict[str, Any] = {}
        try:
            fragment = load_file(path, default_seed=self._option.seed)
            for _ in range(FLAKY_RUNS if is_flaky else 1):
                verdict = self.judge.check(fragment, compiler, self.settings.over(entry.settings))
                if verdict.outcome is not Outcome.PASS:
                    break
            finding = assess(entry.record, recorded_as, release, twin, verdict)
            seen = {**verdict.to_json(), "log": verdict.log[-LOG_CHARACTERS:] if verdict.outcome.is_failure else ""}
        except NoVerdict as error:
            finding = Finding(Status.SKIPPED, str(error))
        except CannotWork as error:
            if self._named:
                raise
            finding = Finding(Status.SKIPPED, str(error))
        except InputError as error:
            finding = Finding(Status.BROKEN, f"a broken entry: {error}")
        is_text = path.suffix != ".onnx" and path.stat().st_size < CODE_BYTES
        return Result(
            entry=entry.name,
            twin=twin,
            title=entry.record.title,
            tags=entry.record.tags,
            source=entry.record.source,
            compiler=str(compiler),
            recorded_as=recorded_as,
            options=dict(compiler.options),
            release=release,
            hardware=hardware(),
            status=finding.status,
            reason=finding.reason,
            code=path.read_text(encoding="utf-8-sig", errors="replace") if is_text else "",
            rerun=self._rerun(entry, compiler, twin),
            **seen,
        )

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        if wanted := set(self._option.tag):
            tags = {item: set(item.entry.record.tags) if isinstance(item, Check) else set() for item in items}
            for tag in wanted - set().union(*tags.values()):
                raise pytest.UsageError(str(unknown("tag", tag, set().union(*tags.values()))))
            config.hook.pytest_deselected(items=[item for item in items if not wanted & tags[item]])
            items[:] = [item for item in items if wanted & tags[item]]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, Check) and item.result and report.when == "call":
            report.nnrepro = [self._home(item.entry)[0], item.result.model_dump_json()]  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_controller and hasattr(report, "nnrepro"):
            folder, result = report.nnrepro
            self._results.append(Result.model_validate_json(result))
            self._by_folder[folder].append(self._results[-1])

    def pytest_sessionfinish(self) -> None:
        if self._is_controller and self._path and self._results:
            write_results(self._path, self._results, self._sender.versions if self._sender else None)
        # Only the controller writes, and only now, so xdist's workers never race.
        for folder, results in self._by_folder.items() if self._option.update else ():
            if update_entry(Path(folder), results, self._option.accept_new):
                self._updated.append(results[0].entry)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._results:
            return
        terminalreporter.section("entries by compilers")
        header, *rows = matrix(self._results)
        terminalreporter.line(tabulate(rows, header, disable_numparse=True))
        terminalreporter.line(LEGEND)
        for result in self._results:
            if result.status is Status.FIXED:
                terminalreporter.line(f"fixed: {result.name} on {result.compiler} {result.release}")

        if self._option.update:
            terminalreporter.line(f"updated: {', '.join(sorted(self._updated)) or 'nothing'}")

    def pytest_unconfigure(self) -> None:
        if "judge" in vars(self):
            self.judge.workers.close()


def _model_argument(folder: Path) -> str:
    return folder.name if folder.parent.resolve() == BUILT_IN.resolve() else os.path.relpath(folder)


def _require_writable(path: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"--results {path}: give a file in a folder that exists")
    if path.is_file() and path.stat().st_size:
        try:
            read_results(path)
        except InputError:
            raise InputError(f"--results {path} exists and is not a results file; give another name") from None
