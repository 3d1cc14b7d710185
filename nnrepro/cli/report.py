"""`nnrepro report`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnrepro.cli import options
from nnrepro.errors import InputError
from nnrepro.text import counted


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    HTML = "html"


_BY_SUFFIX = {".md": Format.MARKDOWN, ".markdown": Format.MARKDOWN, ".html": Format.HTML, ".htm": Format.HTML}


def leave_page(folder: Path) -> None:
    """For `reduce`, whose result stands whatever becomes of its page."""
    try:
        from nnrepro.reports.reduction_page import leave_pages

        leave_pages(folder)
    except Exception as error:
        options.tell(f"report.html could not be written ({error}); try `nnrepro report` on {folder}")


def _of_reduction(folder: Path, kind: Format) -> str:
    from nnrepro.reports.reduction_page import read_reductions, reduction_page
    from nnrepro.reports.tables import reductions_table

    found = read_reductions(folder)
    return reduction_page(found) if kind is Format.HTML else reductions_table(found, kind is Format.MARKDOWN)


def _of_results(paths: list[Path], kind: Format) -> str:
    from nnrepro.corpus.results import read_results
    from nnrepro.reports.tables import results_table

    runs = [read_results(path) for path in paths]
    results = [result for run in runs for result in run.results]
    if not results:
        raise InputError(f"{paths[0]} holds no results; write it again with `nnrepro run --results`")
    last = {(r.name, r.compiler, r.release): r.outcome for r in results}
    if hidden := [r for r in results if r.outcome != last[r.name, r.compiler, r.release]]:
        example = f"{hidden[0].name} on {hidden[0].compiler} {hidden[0].release}"
        options.tell(f"the files disagree on {counted(len(hidden), 'result')}, such as {example}; the last file counts")
    if kind is not Format.HTML:
        return results_table(results, kind is Format.MARKDOWN)
    from nnrepro.reports.results_page import results_page

    return results_page(runs)


def _save(text: str, path: Path) -> None:
    from nnrepro.files import write_atomically
    from nnrepro.reports.pages import is_page
    from nnrepro.reports.tables import is_table

    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"-o {path}: give a file in a folder that exists")
    if path.exists() and not path.is_file():  # a pipe or a device, which has to stay one
        path.write_text(text, encoding="utf-8")
        return
    old = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    if old and not (is_page(old) or is_table(old)):
        raise InputError(f"-o {path} exists and is not a report, so it is not overwritten; give another name")
    write_atomically(path.resolve(), text)


def report(
    paths: Annotated[
        list[Path], Argument(metavar="RESULTS.json...", help="Results files, or one folder that `reduce` wrote.")
    ],
    kind: Annotated[Format | None, Option("--format", help="Default: by the suffix of FILE, or else table.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Default: standard output.")] = None,
) -> None:
    """Show entries by compilers and releases, regressions first; or show a reduction."""
    kind = kind or _BY_SUFFIX.get(output.suffix.lower() if output else "", Format.TABLE)
    if any(path.is_dir() for path in paths) and len(paths) > 1:
        raise InputError("give results files, or one folder that `nnrepro reduce` wrote")
    text = _of_reduction(paths[0], kind) if paths[0].is_dir() else _of_results(paths, kind)
    if output:
        _save(text, output)
    elif kind is Format.TABLE:
        print(text, end="")
    else:
        sys.stdout.buffer.write(text.encode())  # a file's encoding does not follow the locale
