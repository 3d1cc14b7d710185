"""Places a diagram's boxes in rows, top to bottom (Sugiyama's method), with a lane for each long arrow."""

from dataclasses import dataclass, field
from statistics import fmean

from nnrepro.reports.picture.diagram import Box

GAP, ROW_GAP, LANE = 16, 34, 2
SWEEPS = 4


@dataclass(eq=False)
class Place:
    """A place holds a box, or the lane where an arrow crosses a row. `x` is its middle."""

    width: float
    height: float
    row: int
    x: float = 0
    y: float = 0
    above: list["Place"] = field(default_factory=list)
    below: list["Place"] = field(default_factory=list)

    def port(self, position: int) -> float:
        """Return the x at which an operand's arrow arrives. Operands go from left to right."""
        return self.x + min(self.width / len(self.above), 36) * (position - (len(self.above) - 1) / 2)


def _rows_of(boxes: list[Box]) -> list[int]:
    rows: list[int] = []
    for box in boxes:
        rows.append(1 + max((rows[operand] for operand in box.operands), default=-1))
    # Each box then sinks to just above its first reader, which shortens the arrows.
    lowest: dict[int, int] = {}
    for index in reversed(range(len(boxes))):
        rows[index] = lowest.get(index, rows[index])
        for operand in boxes[index].operands:
            lowest[operand] = min(lowest.get(operand, rows[index]), rows[index] - 1)
    return rows


def _settle(row: list[Place], wanted: dict[Place, float]) -> None:
    """Move a row's places as near to `wanted` as they go without overlap, by pooling neighbours that collide."""
    row.sort(key=wanted.__getitem__)
    offsets = []
    edge = 0.0
    pools: list[list[float]] = []
    for place in row:
        offsets.append(edge + place.width / 2)
        edge += place.width + GAP
        pools.append([wanted[place] - offsets[-1]])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    shifts = [shift for pool in pools for shift in [fmean(pool)] * len(pool)]
    for place, offset, shift in zip(row, offsets, shifts, strict=True):
        place.x = offset + shift


def lay_out(boxes: list[Box], sizes: list[tuple[float, float]]) -> tuple[list[Place], list[Place]]:
    """Return the boxes' places and the lanes, with the top left corner of the whole at the origin."""
    places = [Place(*size, row) for size, row in zip(sizes, _rows_of(boxes), strict=True)]
    lanes: dict[tuple[int, int], Place] = {}
    for box, place in zip(boxes, places, strict=True):
        for operand in box.operands:
            source = places[operand]
            for level in range(source.row + 1, place.row):
                if (operand, level) not in lanes:  # the readers of one value share its lane
                    lanes[operand, level] = Place(LANE, 0, level, above=[source])
                    source.below.append(lanes[operand, level])
                source = lanes[operand, level]
            place.above.append(source)
            source.below.append(place)
    everything = [*places, *lanes.values()]
    rows: list[list[Place]] = [[] for _ in range(1 + max(place.row for place in places))]
    for place in everything:
        rows[place.row].append(place)
    for _ in range(SWEEPS):
        for row in rows:
            _settle(row, {p: fmean(a.x for a in p.above) if p.above else p.x for p in row})
        for row in reversed(rows):
            _settle(row, {p: fmean(b.port(b.above.index(p)) for b in p.below) if p.below else p.x for p in row})
    left = min(place.x - place.width / 2 for place in everything)
    top = 0.0
    for row in filter(None, rows):
        height = max(place.height for place in row)
        for place in row:
            place.height = height
            place.x, place.y = place.x - left, top
        top += height + ROW_GAP
    return places, list(lanes.values())
