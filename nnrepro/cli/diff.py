"""Defines the flags and the output of `nnrepro diff`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nnrepro.cli import options
from nnrepro.core.text import counted


def diff(
    old: Annotated[Path, Argument(metavar="OLD.json")],
    new: Annotated[Path, Argument(metavar="NEW.json")],
    strict: Annotated[
        bool, Option("--strict", help="Exit 1 also for a check that is missing, has no verdict or has changed.")
    ] = False,
    allow: Annotated[
        Path | None, Option(metavar="FILE", help="Accept these checks: one on each line, as ENTRY or ENTRY COMPILER.")
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Sort two results files into regressed, changed, fixed and still failing. Exits 1 on a regression."""
    from nnrepro.entries.comparing import Group
    from nnrepro.entries.results import read_results
    from nnrepro.reports.text import changes

    allowed = changes.read_allowed(allow) if allow else set()
    before, after = read_results(old).results, read_results(new).results
    found = changes.changes(before, after)
    accepted = [change for change in found if changes.is_allowed(change, allowed)]
    for line in sorted(allowed.difference(*map(changes.allowing_lines, accepted))):
        options.tell(f"{allow} allows {line!r}, but no such check needs it")
    if as_json:
        shown = {"release", "outcome", "signature"}
        groups: dict[str, list[dict[str, Any]]] = {group.name.lower(): [] for group in Group}
        for change in found:
            groups[change.group.name.lower()].append(
                {
                    **change.either.model_dump(include={"entry", "twin", "compiler"}),
                    "old": change.old and change.old.model_dump(include=shown),
                    "new": change.new and change.new.model_dump(include=shown),
                    "reason": change.reason,
                    "allowed": changes.is_allowed(change, allowed),
                }
            )
        options.print_json(groups)
    else:
        print(changes.changes_text(found, allowed))
    ending = sys.stderr if as_json else sys.stdout
    total = len({(result.name, result.compiler) for result in before + after})
    if warning := changes.coverage_warning(found, total):
        print(f"\n{warning}" + ("" if strict else " Pass --strict to fail on them."), file=ending)
    stopping = [c for c in found if changes.stops_a_release(c, strict) and not changes.is_allowed(c, allowed)]
    if stopping:
        print(f"\nFAILED on {counted(len(stopping), 'check')}.", file=ending)
    return 1 if stopping else 0
