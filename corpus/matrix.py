"""Results as a table of entries by compilers."""

from collections.abc import Iterable

from packaging.version import Version

from nnrepro.corpus.entry import public_release
from nnrepro.corpus.expectations import Status
from nnrepro.corpus.results import Result
from nnrepro.text import one_line

LEGEND = "Failures in lower case are recorded ones. A dash: not run. n/a: the model never reached that compiler."


def cell(result: Result) -> str:
    if result.status.is_red:
        return f"{result.status.upper()} {result.outcome or ''}".strip()
    if result.outcome is None:
        return "n/a"
    return f"{result.outcome} (fixed)" if result.status is Status.FIXED else str(result.outcome)


def columns(results: Iterable[Result]) -> list[tuple[str, str]]:
    """Compilers with their releases, oldest first."""
    found = {(result.compiler, result.release) for result in results}
    return sorted(found, key=lambda column: (column[0], Version(public_release(column[1])), column[1]))


def matrix(results: list[Result], separator: str = "\n") -> list[list[str]]:
    """The header, then the rows; those with something new come first."""
    cells = {(result.name, result.compiler, result.release): cell(result) for result in results}
    red = {result.name for result in results if result.status.is_red}
    names = sorted({result.name for result in results}, key=lambda name: (name not in red, name))
    shown = columns(results)
    header = ["entry", *(one_line(compiler) + separator + one_line(release) for compiler, release in shown)]
    return [header, *([one_line(name), *(cells.get((name, *column), "-") for column in shown)] for name in names)]
