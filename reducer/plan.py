"""What the user asked of a reduction."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nnrepro.errors import InputError
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.graph import Graph
from nnrepro.settings import Settings


@dataclass(frozen=True)
class Plan:
    output: Path
    settings: Settings = field(default_factory=Settings)
    match: re.Pattern[str] | None = None
    budget: float | None = None
    jobs: int = 1
    every_bug: bool = False
    resume: bool = False
    progress: Callable[[int, int, str], None] = lambda ops, checks, step: None
    admits: Callable[[Dialect, Graph], bool] = lambda dialect, graph: True
    """A candidate that it refuses counts as invalid."""

    def __post_init__(self) -> None:
        if self.jobs < 1 or not (self.budget is None or self.budget > 0):
            raise InputError("-j and --budget must be above 0")
