"""Checks neighbours, and keeps those whose failure can only be the compiler's fault."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from nnrepro.compare import compare
from nnrepro.fragment import OnnxFragment
from nnrepro.reducer.checker import Checker
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.hunt.neighbours import Neighbour
from nnrepro.runners.references import Invalid
from nnrepro.settings import Settings
from nnrepro.verdict import Outcome, Verdict

CLEARLY_WRONG = 30.0
"""Times the tolerance. Compilers approximate functions such as exp and erf, by more than rounding."""
_LIMITATION = re.compile(
    r"not (?:yet |currently )?(?:support|implement)|unsupported|unimplemented|only support|n't support|NotImplemented",
    re.I,
)


def excuse(verdict: Verdict) -> str | None:
    """Why this verdict shows no bug."""
    if not verdict.outcome.is_failure:
        return "invalid" if verdict.outcome is Outcome.INVALID else "passed"
    is_refusal = verdict.outcome is Outcome.ERROR and _LIMITATION.search(verdict.message)
    if is_refusal or verdict.outcome in (Outcome.UNSUPPORTED, Outcome.FALLBACK):
        return "unsupported"
    if verdict.disputed or (verdict.difference and verdict.difference.excess < CLEARLY_WRONG):
        return "doubtful"
    return None


def references_agree(checker: Checker, dialect: Dialect, graph: Graph) -> bool:
    """An ONNX model counts only if both references run it, to the same result."""
    try:
        fragment = dialect.write(graph, checker.store.folder / "agreed", checker.store)
        if not isinstance(fragment, OnnxFragment):
            return True
        found = checker.judge.references.for_onnx(fragment, fragment.path)
    except Invalid:
        return False
    labels = [""] * len(found[0].outputs)
    return len(found) > 1 and not compare(found[1].outputs, found[0].outputs, labels, precision="float16").difference


def suspects(
    drawn: Iterable[Neighbour], checker: Checker, settings: Settings, tally: Counter[str]
) -> Iterator[tuple[Neighbour, Verdict]]:
    """In the order drawn, however many are checked at a time. `tally` counts the others by their excuse."""
    ahead: deque[tuple[Neighbour, Future[Verdict]]] = deque()
    pending = iter(drawn)
    while True:
        while len(ahead) < checker.jobs and (neighbour := next(pending, None)):
            ahead.append((neighbour, checker.submit(neighbour.seed.dialect, neighbour.graph, settings)))
        if not ahead:
            return
        neighbour, future = ahead.popleft()
        reason = excuse(verdict := future.result())
        if not reason and not references_agree(checker, neighbour.seed.dialect, neighbour.graph):
            reason = "doubtful"
        if reason:
            tally[reason] += 1
        else:
            yield neighbour, verdict
