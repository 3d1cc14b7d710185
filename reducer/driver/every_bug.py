"""`--all`: takes each reduced bug out of the whole model, so that the next one shows."""

import shutil
import time
from collections import Counter
from typing import NamedTuple

from nnrepro.core.verdict import Verdict
from nnrepro.reducer.blame.identity import blame_key
from nnrepro.reducer.driver.bug import Bug
from nnrepro.reducer.driver.result import Reduction
from nnrepro.reducer.driver.run import Run
from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import cut_out
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.oracle.problem import OutOfBudget
from nnrepro.reducer.passes.locate import samples

MOST_BUGS = 20
Find = tuple[Graph, Verdict]


def _culprit(whole: Graph, reduced: Graph) -> Node:
    """Return the node of `whole` that is most likely at fault: a write if there is one, or else the rarest op."""
    counts = Counter(node.op for node in whole.nodes)
    kept = [whole.by_key[n.key] for n in reduced.nodes if n.key in whole.by_key and whole.by_key[n.key].op == n.op]
    # A node from inside a body has its holder's origin in front of its own.
    holders = [n for n in whole.nodes if n.ops > 1 and any(f"{n.origin} > " in inner.origin for inner in reduced.nodes)]
    return min(reversed(kept or holders or whole.nodes), key=lambda node: (not node.writes, counts[node.op]))


def _look_alikes(whole: Graph, node: Node, widely: bool) -> list[int]:
    """Return the keys of the nodes with the same op. Unless `widely`, the same ops have to feed them too."""

    def feeders(other: Node) -> list[str]:
        return [parent.op for parent in whole.parents[other.key]]

    return [other.key for other in whole.nodes if other.op == node.op and (widely or feeders(other) == feeders(node))]


def _next_failure(run: Run, dialect: Dialect, graph: Graph) -> Find | None:
    """Check what is left of the model, and return it with its verdict if it still fails."""
    run.plan.progress(graph.ops, run.checker.checks, "look for another bug")
    for candidate in filter(None, (next(samples(dialect, graph), None), graph)):
        if time.monotonic() > run.deadline:
            return None
        verdict = run.checker.submit(dialect, candidate, run.case.settings).result()
        if verdict.outcome.is_failure:
            return graph, verdict
    return None


def _identity(verdict: Verdict, op: str) -> tuple[str, str]:
    """A failure with a message is known by that; wrong values and crashes only by their op."""
    signature = verdict.signature
    if signature.operators:
        return str(signature.outcome), signature.operators[0]
    return str(signature), "" if signature.message else op


class _Reduced(NamedTuple):
    identity: tuple[str, str]
    passes: list[str]
    ops: list[str]

    def repeats(self, earlier: "_Reduced") -> bool:
        """The same passes on the same ops are one bug. Other passes make another, unless a message says not."""
        key = blame_key(self.passes, self.ops)
        if key and key == blame_key(earlier.passes, earlier.ops):
            return True
        has_other_passes = self.passes and earlier.passes and set(self.passes).isdisjoint(earlier.passes)
        is_known_by_its_op = bool(self.identity[1])
        return self.identity == earlier.identity and not (has_other_passes and is_known_by_its_op)


def every_bug(run: Run, bug: Bug, whole: Graph) -> list[Reduction]:
    """Return the result of `bug`, which is reduced already, and reduce each bug that shows in `whole` after it."""
    found = []
    remaining: Graph | None = whole
    seen: set[tuple[str, str]] = set()
    earlier: list[_Reduced] = []
    side_finds: dict[str, Find] = {}
    is_saved = True
    for _ in range(3 * MOST_BUGS):
        node = _culprit(bug.search.whole, bug.search.problem.graph)
        identity = _identity(bug.search.problem.verdict, node.op)
        ops = [bug.dialect.op_name(kept) for kept in bug.search.problem.graph.nodes]
        reduced = _Reduced(identity, bug.saved.passes if is_saved else [], ops)
        is_new = not any(map(reduced.repeats, earlier))
        if is_saved:
            seen.add(identity)
            earlier.append(reduced)
        if is_saved and is_new:
            found.append(bug.saved)
        elif is_saved:
            shutil.rmtree(bug.folder)
        if len(found) >= MOST_BUGS or time.monotonic() > run.deadline:
            break
        side_finds |= bug.search.problem.side_finds
        following = None
        if remaining:
            alike = _look_alikes(remaining, node, widely=not is_new or bool(identity[1]))
            remaining = cut_out(bug.dialect, remaining, alike)
            following = _next_failure(run, bug.dialect, remaining) if remaining else None
        if following is None:
            remaining = None
            known = {text for text, _ in seen}
            side_finds = {t: f for t, f in side_finds.items() if t not in known and _identity(f[1], "") not in seen}
            if not side_finds:
                break
            following = side_finds.pop(next(iter(side_finds)))
        bug = Bug(run, bug.dialect, following[0], Goal(following[1]), run.folder / f"bug-{len(found) + 1}")
        try:
            is_saved = bug.reduce()
        except OutOfBudget:
            break
    return found
