"""All that is known about the one failure that a bundle reports."""

from dataclasses import dataclass, field

from nnrepro.corpus.entry import Failure, Record
from nnrepro.runners.registry import Compiler
from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict


@dataclass
class Case:
    record: Record
    compiler: Compiler
    twin: bool
    settings: Settings
    python: str | None
    """The interpreter that has the compiler."""
    release: str = ""
    verdict: Verdict | None = None
    """Absent where the compiler is."""
    agreeing: dict[str, list[str]] = field(default_factory=dict)
    """The other compilers that get the model right, with their releases."""

    @property
    def known(self) -> list[Failure]:
        return [f for f in self.record.failures if (f.compiler, f.twin) == (str(self.compiler), self.twin)]

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome if self.verdict else self.known[0].outcome

    @property
    def is_flaky(self) -> bool:
        return any(failure.flaky for failure in self.known)

    @property
    def is_the_entrys_own(self) -> bool:
        """An entry's title, source and conditions describe its first failure, not what other compilers do."""
        first = self.known[0] if self.known and self.known[0] is self.record.failures[0] else None
        if first is None or self.verdict is None:
            return first is not None
        is_open = first.flaky or not first.signature
        return str(self.verdict.signature) in first.signature or (is_open and first.outcome is self.outcome)
