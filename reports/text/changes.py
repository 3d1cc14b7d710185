"""Finds what changed between two results files, and what of it stops a release."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from tabulate import tabulate

from nnrepro.core.errors import InputError
from nnrepro.core.text import counted, one_line
from nnrepro.entries.comparing import Change, Group, compare
from nnrepro.entries.results import Result


def _by_check(results: list[Result], which: str) -> dict[tuple[str, str], Result]:
    for (name, compiler), count in Counter((result.name, result.compiler) for result in results).items():
        if count > 1:
            raise InputError(f"the {which} file has {name} on several releases of {compiler}; run one for each file")
    return {(result.name, result.compiler): result for result in results}


def changes(old: list[Result], new: list[Result]) -> list[Change]:
    """Return the changes, with regressions first. Checks that pass in both files are left out."""
    before, after = _by_check(old, "old"), _by_check(new, "new")
    if not before.keys() & after.keys():
        raise InputError("the two files have no entry on the same compiler and options; run the same -c for both")
    found = [compare(before.get(key), after.get(key)) for key in sorted(before | after)]
    return sorted(filter(None, found), key=lambda change: list(Group).index(change.group))


def read_allowed(path: Path) -> set[str]:
    """Return the lines of an `--allow` file, without their comments."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"--allow {path} is not text in UTF-8; save it as that") from None
    return {" ".join(line.partition("#")[0].split()) for line in lines} - {""}


def allowing_lines(change: Change) -> set[str]:
    """Return the lines that accept this change: its name alone, or with its compiler."""
    result = change.either
    return {one_line(result.name), one_line(f"{result.name} {result.compiler}")}


def is_allowed(change: Change, allowed: Collection[str]) -> bool:
    return stops_a_release(change, strict=True) and not allowing_lines(change).isdisjoint(allowed)


def stops_a_release(change: Change, strict: bool) -> bool:
    return change.begins_to_fail or (strict and change.group in (Group.CHANGED, Group.NOT_COMPARABLE))


def _side(result: Result | None) -> str:
    return one_line(f"{result.outcome or 'no verdict'} on {result.release}") if result else "not run"


def _section(group: Group, members: list[Change], allowed: Collection[str]) -> str:
    rows = []
    for change in members:
        row = [one_line(change.either.name), one_line(change.either.compiler), _side(change.old), "->"]
        notes = [change.reason] if change.reason else []
        if is_allowed(change, allowed):
            notes.append("allowed")
        rows.append([*row, _side(change.new), f"({'; '.join(notes)})" if notes else ""])
    lines = [f"{group} ({len(rows)})"]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    for change, line in zip(members, table.split("\n"), strict=True):
        lines.append(line)
        if group is Group.CHANGED and change.old and change.new:
            lines.append(f"    old: {one_line(change.old.signature, 600)}")
            lines.append(f"    new: {one_line(change.new.signature, 600)}")
    return "\n".join(lines)


def changes_text(found: list[Change], allowed: Collection[str] = ()) -> str:
    sections = []
    for group in Group:
        if members := [change for change in found if change.group is group]:
            sections.append(_section(group, members, allowed))
    return "\n\n".join(sections) or "Everything passes in both."


def coverage_warning(found: list[Change], total: int) -> str:
    """Say how many of the `total` checks could not be compared, and why. Return an empty string if all could."""
    reasons = Counter(change.reason for change in found if change.group is Group.NOT_COMPARABLE)
    if not reasons:
        return ""
    why = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
    share = f"{reasons.total():,} of {counted(total, 'check')}"
    return f"WARNING: {share} not run or not comparable ({why}). A regression among them would not show."
