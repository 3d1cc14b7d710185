"""`--all`: takes each reduced bug out of the whole model, so that the next one shows."""

import shutil
import time
from collections import Counter

from nnrepro.reducer.bug import Bug
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.edits import cut_out
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.graph import Graph, Node
from nnrepro.reducer.passes.locate import samples
from nnrepro.reducer.result import Reduction
from nnrepro.reducer.run import Run
from nnrepro.verdict import Verdict

MOST_BUGS = 20
Find = tuple[Graph, Verdict]


def _culprit(whole: Graph, reduced: Graph) -> Node:
    """The node of `whole` that is most likely at fault: a write if there is one, or else the rarest op."""
    counts = Counter(node.op for node in whole.nodes)
    kept = [whole.by_key[n.key] for n in reduced.nodes if n.key in whole.by_key and whole.by_key[n.key].op == n.op]
    # A node from inside a body has its holder's origin in front of its own.
    holders = [n for n in whole.nodes if n.ops > 1 and any(f"{n.origin} > " in inner.origin for inner in reduced.nodes)]
    return min(reversed(kept or holders or whole.nodes), key=lambda node: (not node.writes, counts[node.op]))


def _look_alikes(whole: Graph, node: Node, widely: bool) -> list[int]:
    """The nodes of the same op; unless `widely`, only those that are fed by the same ops too."""

    def pattern(other: Node) -> tuple[str, ...]:
        return (other.op, *(() if widely else (parent.op for parent in whole.parents[other.key])))

    return [other.key for other in whole.nodes if pattern(other) == pattern(node)]


def _next_failure(run: Run, dialect: Dialect, graph: Graph) -> Find | None:
    """What is left of the model with a failure of it, if it has one."""
    run.plan.progress(graph.ops, run.checker.checks, "look for another bug")
    for candidate in filter(None, (next(samples(dialect, graph), None), graph)):
        if time.monotonic() > run.deadline:
            return None
        verdict = run.checker.submit(dialect, candidate, run.plan.settings).result()
        if verdict.outcome.is_failure:
            return graph, verdict
    return None


def _identity(verdict: Verdict, op: str) -> tuple[str, str]:
    """A failure with a message is known by that; wrong values and crashes only by their op."""
    signature = verdict.signature
    if signature.operators:
        return str(signature.outcome), signature.operators[0]
    return str(signature), "" if signature.message else op


def every_bug(run: Run, bug: Bug) -> list[Reduction]:
    """`bug`, which is reduced already, and all that follow it."""
    dialect, found = bug.dialect, []
    remaining: Graph | None = bug.search.whole
    seen: set[tuple[str, str]] = set()
    side_finds: dict[str, Find] = {}
    for _ in range(3 * MOST_BUGS):
        node = _culprit(bug.search.whole, bug.search.problem.graph)
        identity = _identity(bug.search.problem.verdict, node.op)
        is_new = identity not in seen
        seen.add(identity)
        if is_new:
            found.append(bug.saved)
        else:
            shutil.rmtree(bug.folder)
        if len(found) >= MOST_BUGS or time.monotonic() > run.deadline:
            break
        side_finds |= bug.search.problem.side_finds
        following = None
        if remaining:
            remaining = cut_out(
                dialect, remaining, _look_alikes(remaining, node, widely=not is_new or bool(identity[1]))
            )
            following = _next_failure(run, dialect, remaining) if remaining else None
        if following is None:
            remaining = None
            known = {text for text, _ in seen}
            side_finds = {t: f for t, f in side_finds.items() if t not in known and _identity(f[1], "") not in seen}
            if not side_finds:
                break
            following = side_finds.pop(next(iter(side_finds)))
        bug = Bug(run, dialect, following[0], Goal(following[1]), run.folder / f"bug-{len(found) + 1}")
        bug.reduce(unless_lost=False)
    return found
