"""Decides whether written files show the failure, and so may be handed to the user as a result."""

from enum import Enum, auto
from pathlib import Path

from nnrepro.reducer.driver.run import Run
from nnrepro.reducer.oracle.goal import Goal

SECOND_CHANCE = 4
"""Files that did not fail each time get this many times the runs, in case the failure is flaky."""


class Reproduction(Enum):
    ALWAYS = auto()
    SOMETIMES = auto()
    NEVER = auto()

    @property
    def notes(self) -> list[str]:
        if self is Reproduction.SOMETIMES:
            return ["The written files failed the same way in only some runs, so check them more than once."]
        return []


def reproduction(run: Run, folder: Path, goal: Goal, repeats: int) -> Reproduction:
    """Check the entry in `folder` as a user would. `repeats` is more than 1 for a failure that is known to be flaky."""
    if run.verify(folder, goal, repeats):
        return Reproduction.ALWAYS
    # A run that ends within the limit settles it, and each costs nearly the whole limit.
    if not goal.is_a_limit and run.verify(folder, goal, SECOND_CHANCE * repeats):
        return Reproduction.SOMETIMES
    return Reproduction.NEVER
