"""Results and reductions as a table, for a terminal or in Markdown."""

import re
from urllib.parse import quote

from tabulate import tabulate

from nnrepro.corpus.matrix import LEGEND, columns, matrix, rows
from nnrepro.corpus.results import Result
from nnrepro.reducer.result import Reduction
from nnrepro.text import one_line

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain
_REDUCTIONS_LEGEND = "Ops: in the model, and in the fragment."


def web_link(source: str | None) -> str | None:
    """`source` as an address that is safe to link to, if it is one."""
    is_web = source and re.fullmatch(r"https?://[^\s/]\S*", source, re.IGNORECASE) and source.isprintable()
    return quote(source, safe=":/?#@!$&*+,;=%") if source and is_web else None


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _table(header: list[str], body: list[list[str]], markdown: bool) -> str:
    return tabulate(body, header, tablefmt="github" if markdown else "simple", disable_numparse=True)


def results_table(results: list[Result], markdown: bool) -> str:
    """The table, a line for each regression, and the legend."""
    plain = escaped if markdown else str
    header, *body = matrix(results, " " if markdown else "\n")
    cells, order = rows(results), columns(results)
    if markdown:
        for line, row in zip(body, cells.values(), strict=True):
            link = web_link(next(iter(row.values())).result.source)
            line[0] = f"[{escaped(line[0])}]({link})" if link else escaped(line[0])
            line[1:] = [f"**{text}**" if text[0].isupper() else text for text in line[1:]]
    # The word in front keeps a name from starting a list or a heading.
    alarms = [
        f"- {cell.alarm} " + plain(one_line(f"{name} on {' '.join(column)}: {_why(cell.reason, cell.result)}", 400))
        for name, row in cells.items()
        for column in order
        if (cell := row.get(column)) and cell.alarm
    ]
    parts = _table(list(map(plain, header)), body, markdown), "\n".join(alarms), LEGEND
    return "\n\n".join(filter(None, parts)) + "\n"


def _why(reason: str, result: Result) -> str:
    reason = re.sub(r"^(new|changed|regressed): ", "", reason)
    return f"{reason} ({result.message})" if result.message and result.message not in reason else reason


def reductions_table(reductions: list[Reduction], markdown: bool) -> str:
    plain = escaped if markdown else str
    body = [
        [
            plain(one_line(value, 120))
            for value in (
                result.folder.absolute().name,
                f"{result.ops_before:,} to {result.ops_after:,}",
                f"{result.checks:,}",
                f"{result.seconds:.1f}",
                result.outcome,
                result.message,
            )
        ]
        for result in reductions
    ]
    header = ["entry", "ops", "checks", "seconds", "outcome", "message"]
    return f"{_table(header, body, markdown)}\n\n{_REDUCTIONS_LEGEND}\n"


def is_table(text: str) -> bool:
    """Whether `text` is one of these tables and nothing else."""
    return text.lstrip("| ").startswith("entry ") and text.rstrip().endswith((LEGEND, _REDUCTIONS_LEGEND))
