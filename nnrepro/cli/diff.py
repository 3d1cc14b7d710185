"""`nnrepro diff`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from nnrepro.cli import options


def diff(
    old: Annotated[Path, Argument(metavar="OLD.json")],
    new: Annotated[Path, Argument(metavar="NEW.json")],
    as_json: options.Json = False,
) -> int:
    """Sort two results files into regressed, changed, fixed and still failing. Exits 1 on a regression."""
    from nnrepro.corpus.results import read_results
    from nnrepro.reports.changes import GROUPS, REGRESSED, changes, changes_text

    found = changes(read_results(old).results, read_results(new).results)
    if as_json:
        shown = {"release", "outcome", "signature"}
        groups = {
            group.replace(" ", "_"): [
                {
                    **change.either.model_dump(include={"entry", "twin", "compiler"}),
                    "old": change.old and change.old.model_dump(include=shown),
                    "new": change.new and change.new.model_dump(include=shown),
                }
                for change in found
                if change.group == group
            ]
            for group in GROUPS
        }
        print(json.dumps(groups, indent=2))
    else:
        print(changes_text(found))
    return int(any(change.group == REGRESSED for change in found))
