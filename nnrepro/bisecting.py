"""Finds the first release of a compiler that breaks or fixes a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nnrepro.errors import InputError, NothingToReduce
from nnrepro.reducer.goal import Goal
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Verdict

_CANNOT_LOAD = {"IR version", "opset"}


@dataclass
class Bisection:
    last_old: str
    first_new: str
    old: Verdict
    new: Verdict
    skipped: dict[str, str] = field(default_factory=dict)
    """The releases between the two that gave no answer, and why."""


def _alike(first: Verdict, second: Verdict) -> bool:
    if first.outcome.is_failure and second.outcome.is_failure:
        return str(first.signature) == str(second.signature) or Goal(first).matches(second)
    return not first.outcome.is_failure and not second.outcome.is_failure


def bisect(releases: Sequence[str], check: Callable[[str], Verdict], tell: Callable[[str], None]) -> Bisection:
    """`releases` run from the old one to the new one. `check` raises `InputError` for one that cannot be used."""
    low, high = 0, len(releases) - 1
    old, new = check(releases[low]), check(releases[high])
    for release, verdict in ((releases[low], old), (releases[high], new)):
        tell(f"{release}: {verdict.signature}")
        if verdict.outcome is Outcome.INVALID:
            raise InputError(f"the model is invalid: {verdict.message}")
        if _CANNOT_LOAD.intersection(verdict.signature.operators):
            raise InputError(
                f"{release} cannot load the model ({one_line(verdict.message, 160)}); choose a later release"
            )
    if _alike(old, new):
        raise NothingToReduce(f"Both releases give the same result ({old.signature}), so there is nothing to bisect.")
    skipped: dict[int, str] = {}
    while untried := [position for position in range(low + 1, high) if position not in skipped]:
        middle = untried[len(untried) // 2]
        try:
            verdict = check(releases[middle])
        except InputError as error:
            skipped[middle] = one_line(error, 200)
        else:
            if _alike(old, verdict):
                low = middle
            elif _alike(new, verdict):
                high = middle
            else:
                skipped[middle] = f"another result: {verdict.signature}"
        tell(f"{releases[middle]}: " + (f"skipped: {skipped[middle]}" if middle in skipped else str(verdict.signature)))
    between = {releases[position]: why for position, why in sorted(skipped.items()) if low < position < high}
    return Bisection(releases[low], releases[high], old, new, between)
