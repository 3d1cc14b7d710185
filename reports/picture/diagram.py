"""Holds a fragment's graph as boxes and arrows, whatever language it was written in."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from nnrepro.core.text import one_line

LINE_CHARACTERS = 38
MOST_DETAILS = 4
Kind = Literal["input", "constant", "op", "write", "output"]


@dataclass(frozen=True)
class Box:
    kind: Kind
    title: str
    details: tuple[str, ...]
    operands: tuple[int, ...]
    """These are the indexes of earlier boxes, in the order that this one takes them."""


@dataclass
class Diagram:
    boxes: list[Box] = field(default_factory=list)

    def add(self, kind: Kind, title: str, details: Iterable[str] = (), operands: Iterable[int] = ()) -> int:
        lines = [one_line(line, LINE_CHARACTERS) for line in details if line]
        if len(lines) > MOST_DETAILS:
            lines[MOST_DETAILS - 1 :] = [f"and {len(lines) - MOST_DETAILS + 1} more"]
        self.boxes.append(Box(kind, one_line(title, LINE_CHARACTERS), tuple(lines), tuple(operands)))
        return len(self.boxes) - 1

    @property
    def ops(self) -> int:
        return sum(1 for box in self.boxes if box.kind in ("op", "write"))
