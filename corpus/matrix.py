"""Results as a table of entries by compilers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import Version

from nnrepro.corpus.entry import public_release
from nnrepro.corpus.expectations import Status
from nnrepro.corpus.results import Result
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Stage

LEGEND = (
    "Capitals mark what is new, or worse than on an older release. A dash: not run. "
    "n/a: the model never reached that compiler. compiled: built, but never run."
)
Column = tuple[str, str]
"""A compiler and its release."""


@dataclass(frozen=True)
class Cell:
    result: Result
    older: Result | None = None
    """The latest result on an older release that was free of this failure."""

    @property
    def alarm(self) -> str:
        """One word for what needs attention, if anything does."""
        status = self.result.status
        return status.upper() if status.is_red else Status.REGRESSED.upper() if self.older else ""

    @property
    def reason(self) -> str:
        result, older = self.result, self.older
        if older is None:
            return result.reason
        before = f"it {'passes' if older.outcome is Outcome.PASS else 'compiles'} on {older.release}"
        return f"{result.reason}; {before}" if result.status.is_red else f"regressed: {before}"

    def __str__(self) -> str:
        result = self.result
        if self.alarm:
            return f"{self.alarm} {result.outcome or ''}".strip()
        if result.outcome is None:
            return "n/a"
        return f"{result.outcome} (fixed)" if result.status is Status.FIXED else str(result.outcome)


def _version(release: str) -> Version:
    return Version(public_release(release))


def columns(results: Iterable[Result]) -> list[Column]:
    """Compilers with their releases, oldest first."""
    found = {(result.compiler, result.release) for result in results}
    return sorted(found, key=lambda column: (column[0], _version(column[1]), column[1]))


def _older(result: Result, releases: list[Result]) -> Result | None:
    if not (result.outcome and result.outcome.is_failure):
        return None
    # Compiling says nothing about a failure that takes a run to show.
    good = (Outcome.PASS,) if result.stage in (Stage.RUN, Stage.COMPARE) else (Outcome.PASS, Outcome.COMPILED)
    older = [r for r in releases if r.outcome in good and _version(r.release) < _version(result.release)]
    return max(older, key=lambda r: _version(r.release), default=None)


def rows(results: Iterable[Result]) -> dict[str, dict[Column, Cell]]:
    """By entry: first those that failed the run, then those that an older release got right, then the rest.

    Of several results for one cell, the last counts.
    """
    by_check: dict[tuple[str, str], dict[str, Result]] = defaultdict(dict)
    for result in results:
        by_check[result.name, result.compiler][result.release] = result
    found: dict[str, dict[Column, Cell]] = defaultdict(dict)
    for (name, compiler), releases in by_check.items():
        for release, result in releases.items():
            found[name][compiler, release] = Cell(result, _older(result, list(releases.values())))

    def rank(name: str) -> tuple[bool, bool, str]:
        cells = found[name].values()
        return not any(cell.result.status.is_red for cell in cells), not any(cell.older for cell in cells), name

    return {name: found[name] for name in sorted(found, key=rank)}


def matrix(results: list[Result], separator: str = "\n") -> list[list[str]]:
    """The header, then the rows, as text."""
    shown = columns(results)
    header = ["entry", *(one_line(compiler) + separator + one_line(release) for compiler, release in shown)]
    body = [[one_line(name), *(str(row.get(column, "-")) for column in shown)] for name, row in rows(results).items()]
    return [header, *body]
