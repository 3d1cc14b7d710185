"""Decides whether a candidate fails in the same way as the user's model."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from nnrepro.core.masking import likeness, same_words
from nnrepro.core.verdict import Outcome, Verdict

REWORDED = 0.75
CLEAR_EXCESS = 10.0
"""Wrong values have to stay this many times past the tolerance, so that they cannot fade into rounding."""


@dataclass(frozen=True)
class Goal:
    verdict: Verdict
    names: Collection[str] = ()
    """Messages about the user's model hold these names, and those about a candidate do not."""
    pattern: re.Pattern[str] | None = None
    """If the user gave a pattern, it defines the failure in place of the signature."""

    @property
    def is_a_limit(self) -> bool:
        return self.verdict.outcome in (Outcome.TIMEOUT, Outcome.MEMORY)

    @property
    def operator(self) -> str:
        """Return the refused operator that is being reduced, if there is one."""
        return next(iter(self.verdict.signature.operators), "")

    def matches(self, verdict: Verdict) -> bool:
        wanted, seen = self.verdict.signature, verdict.signature
        if self.pattern:
            return seen.outcome.is_failure and bool(self.pattern.search(f"{seen}\n{verdict.message}\n{verdict.log}"))
        if seen.outcome is not wanted.outcome:
            return False
        if wanted.outcome is Outcome.UNSUPPORTED:
            return self.operator in seen.operators
        if wanted.outcome is Outcome.MISMATCH:
            return self._has_not_drifted(verdict)
        if self.is_a_limit:
            return seen.stage is wanted.stage
        same_place = (seen.stage, seen.kind, seen.frame) == (wanted.stage, wanted.kind, wanted.frame)
        return same_place and same_words(wanted.message, seen.message, self.names)

    def is_reworded(self, verdict: Verdict) -> bool:
        """Say whether a verdict on the whole captured model is this error, with names that masking missed."""
        wanted, seen = self.verdict.signature, verdict.signature
        is_alike = bool(wanted.message) and likeness(wanted.message, seen.message) >= REWORDED
        return not self.pattern and is_alike and replace(seen, message=wanted.message) == wanted

    def _has_not_drifted(self, verdict: Verdict) -> bool:
        wanted, seen = self.verdict.difference, verdict.difference
        assert wanted and seen
        if verdict.disputed and not self.verdict.disputed:
            return False
        if (seen.kind, bool(seen.gradient)) != (wanted.kind, bool(wanted.gradient)):
            return False
        if wanted.kind in ("structure", "dtype", "shape"):
            return True
        if wanted.reference_is_finite and not seen.reference_is_finite:
            return False  # a NaN or an overflow of our making
        return seen.excess >= min(CLEAR_EXCESS, wanted.excess / 2)
