"""Says what a verdict is worth when a run's flags replace an entry's own settings.

A record claims what a run without flags finds. So it may change only on a verdict that such a run would give too.
"""

from collections.abc import Collection

from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome

_TOLERANCES = ("rtol", "atol")
_DECIDED_BY = {Outcome.MISMATCH: _TOLERANCES, Outcome.TIMEOUT: ("timeout",), Outcome.MEMORY: ("memory",)}


def _values(settings: Settings) -> dict[str, float | None]:
    """Return the settings in force. The tolerances are `None` if they are measured; giving one makes the other 0."""
    values: dict[str, float | None] = {"timeout": settings.seconds, "memory": settings.memory_bytes}
    if settings.rtol is None and settings.atol is None:
        return {**values, "rtol": None, "atol": None}
    return {**values, "rtol": settings.rtol or 0, "atol": settings.atol or 0}


def overrides(flags: Settings, own: Settings) -> dict[str, float]:
    """Return the flags that make a check differ from one under the entry's `own` settings."""
    usual = _values(own)
    return {name: value for name, value in flags.chosen().items() if value != usual[name]}


def may_be_looser(changed: dict[str, float], own: Settings) -> list[str]:
    """Name the overrides that can hide a failure.

    Another seed always can. A measured tolerance differs for each element, so only 0 is sure to be as strict.
    """
    usual = _values(own)
    return [name for name, value in changed.items() if name == "seed" or value > (usual[name] or 0)]


def bearing_on(outcome: Outcome, names: Collection[str]) -> list[str]:
    """Return those of the overrides that can decide whether a check ends in this failure."""
    return [name for name in names if name == "seed" or name in _DECIDED_BY.get(outcome, ())]


def as_flags(names: Collection[str]) -> str:
    return " and ".join(f"--{name}" for name in names)


def caveat(outcome: Outcome, changed: dict[str, float], own: Settings) -> str:
    """Say why this outcome may not be recorded, or return an empty string if it may."""
    if "seed" in changed:
        return "--seed gives other inputs than the entry's own"
    if looser := may_be_looser(changed, own):
        return f"{as_flags(looser)} may be looser than the entry's own settings"
    if stricter := bearing_on(outcome, changed):
        return f"the stricter {as_flags(stricter)} may be what makes it fail"
    return ""
