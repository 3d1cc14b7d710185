"""Takes the user's data out of a reduced graph's attributes, bodies and names, as far as the bug allows.

The passes replace its data tensors. This comes after them, because it makes no graph smaller.
"""

from collections import deque
from collections.abc import Callable, Iterator

from nnrepro.core.verdict import Verdict
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.ir.privacy import BLANKS
from nnrepro.reducer.oracle.goal import Goal

MOST_GROUPS = 40


def without_private_data(
    dialect: Dialect, graph: Graph, goal: Goal, judged: Callable[[Graph], Verdict]
) -> Iterator[tuple[Graph, Verdict]]:
    """Yield failing graphs that hold ever less. All places are tried at once, and then in ever smaller groups."""
    groups = deque([dialect.private_places(graph)])
    for _ in range(MOST_GROUPS):
        if not groups or not groups[0]:
            return
        places = groups.popleft()
        for attempt in range(BLANKS):
            candidate = dialect.blanked(graph, places, attempt)
            verdict = judged(candidate)
            if goal.matches(verdict):
                graph = candidate
                yield graph, verdict
                break
        else:
            half = len(places) // 2
            if half:
                groups += [places[:half], places[half:]]
