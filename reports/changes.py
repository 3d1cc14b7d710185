"""What changed between two results files."""

from collections import Counter
from dataclasses import dataclass

from tabulate import tabulate

from nnrepro.corpus.results import Result
from nnrepro.errors import InputError
from nnrepro.text import one_line
from nnrepro.verdict import Outcome

REGRESSED = "regressed"
GROUPS = (REGRESSED, "changed", "fixed", "still failing", "not comparable")


@dataclass(frozen=True)
class Change:
    group: str
    old: Result | None
    new: Result | None

    @property
    def either(self) -> Result:
        result = self.new or self.old
        assert result
        return result


def _group(old: Result | None, new: Result | None) -> str | None:
    if not (old and new and old.outcome and new.outcome) or Outcome.INVALID in (old.outcome, new.outcome):
        return None if old and new and old.outcome == new.outcome else "not comparable"
    if not old.outcome.is_failure:
        return REGRESSED if new.outcome.is_failure else None
    if new.outcome.is_failure:
        return "still failing" if old.signature == new.signature else "changed"
    # Compiling says nothing about a failure that took a run to show.
    return "not comparable" if new.outcome is Outcome.COMPILED and old.stage in ("run", "compare") else "fixed"


def _by_check(results: list[Result], which: str) -> dict[tuple[str, str], Result]:
    for (name, compiler), count in Counter((result.name, result.compiler) for result in results).items():
        if count > 1:
            raise InputError(f"the {which} file has {name} on several releases of {compiler}; run one for each file")
    return {(result.name, result.compiler): result for result in results}


def changes(old: list[Result], new: list[Result]) -> list[Change]:
    """Regressions first. Checks that pass in both are left out."""
    before, after = _by_check(old, "old"), _by_check(new, "new")
    if not before.keys() & after.keys():
        raise InputError("the two files have no entry on the same compiler and options; run the same -c for both")
    pairs = [(before.get(key), after.get(key)) for key in sorted(before | after)]
    found = [Change(group, *pair) for pair in pairs if (group := _group(*pair))]
    return sorted(found, key=lambda change: GROUPS.index(change.group))


def changes_text(found: list[Change]) -> str:
    def side(result: Result | None) -> str:
        return one_line(f"{result.outcome or 'no verdict'} on {result.release}") if result else "not run"

    sections = []
    for group in GROUPS:
        rows = [
            [one_line(c.either.name), one_line(c.either.compiler), side(c.old), "->", side(c.new)]
            for c in found
            if c.group == group
        ]
        sections += [f"{group} ({len(rows)})\n{tabulate(rows, tablefmt='plain')}"] if rows else []
    return "\n\n".join(sections) or "Everything passes in both."
