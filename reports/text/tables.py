"""Shows results and reductions as a table, for a terminal or in Markdown."""

import re
from urllib.parse import quote

from tabulate import tabulate

from nnrepro.core.text import one_line
from nnrepro.entries.matrix import LEGEND, columns, matrix, rows, simulators
from nnrepro.entries.results import Result
from nnrepro.reducer.driver.result import Reduction

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain
_REDUCTIONS_LEGEND = "Ops: in the model, and in the fragment."


def web_link(source: str | None) -> str | None:
    """Return `source` as an address that is safe to link to, or `None` if it is not a web address."""
    is_web = source and re.fullmatch(r"https?://[^\s/]\S*", source, re.IGNORECASE) and source.isprintable()
    return quote(source, safe=":/?#@!$&*+,;=%") if source and is_web else None


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _table(header: list[str], body: list[list[str]], markdown: bool) -> str:
    return tabulate(body, header, tablefmt="github" if markdown else "simple", disable_numparse=True)


def results_table(results: list[Result], markdown: bool) -> str:
    """Return the table, a line for each regression, and the legend."""
    plain = escaped if markdown else str
    header, *body = matrix(results, " " if markdown else "\n")
    cells = rows(results)
    order = columns(results)
    if markdown:
        for line, row in zip(body, cells.values(), strict=True):
            link = web_link(next(iter(row.values())).result.source)
            line[0] = f"[{escaped(line[0])}]({link})" if link else escaped(line[0])
            line[1:] = [f"**{text}**" if text[0].isupper() else text for text in line[1:]]
    alarms = []
    for name, row in cells.items():
        for column in order:
            cell = row.get(column)
            if cell and cell.alarm:
                said = one_line(f"{name} on {' '.join(column)}: {_why(cell.reason, cell.result)}", 400)
                # The word in front keeps a name from starting a list or a heading.
                alarms.append(f"- {cell.alarm} {plain(said)}")
    simulated = [f"{' '.join(column)} on {name}" for column, name in sorted(simulators(results).items())]
    note = plain(one_line(f"Simulated, with no device: {'; '.join(simulated)}.", 2000)) if simulated else ""
    parts = _table(list(map(plain, header)), body, markdown), "\n".join(alarms), note, LEGEND
    return "\n\n".join(filter(None, parts)) + "\n"


def _why(reason: str, result: Result) -> str:
    reason = re.sub(r"^(new|changed|regressed): ", "", reason)
    return f"{reason} ({result.message})" if result.message and result.message not in reason else reason


def reductions_table(reductions: list[Reduction], markdown: bool) -> str:
    plain = escaped if markdown else str
    body = []
    for result in reductions:
        figures = [f"{result.ops_before:,} to {result.ops_after:,}", f"{result.checks:,}", f"{result.seconds:.1f}"]
        values = [result.folder.absolute().name, *figures, result.outcome, result.message]
        body.append([plain(one_line(value, 120)) for value in values])
    header = ["entry", "ops", "checks", "seconds", "outcome", "message"]
    return f"{_table(header, body, markdown)}\n\n{_REDUCTIONS_LEGEND}\n"


def is_table(text: str) -> bool:
    """Return whether `text` is one of these tables and nothing else."""
    return text.lstrip("| ").startswith("entry ") and text.rstrip().endswith((LEGEND, _REDUCTIONS_LEGEND))
