"""For `--all`: takes a reduced bug out of the whole model, so that the next one shows."""

from collections import Counter

from nnrepro.reducer.graph import Graph, Node


def culprit(whole: Graph, reduced: Graph) -> Node:
    """The node of `whole` that is most likely at fault: a write if there is one, or else the rarest op."""
    counts = Counter(node.op for node in whole.nodes)
    kept = [
        whole.by_key[n.key] for n in reduced.nodes if n.key in whole.by_key and whole.by_key[n.key].op == n.op
    ]
    # A node from inside a body has its holder's origin in front of its own.
    holders = [
        n
        for n in whole.nodes
        if n.ops > 1 and any(f"{n.origin} > " in inner.origin for inner in reduced.nodes)
    ]
    return min(reversed(kept or holders or whole.nodes), key=lambda node: (not node.writes, counts[node.op]))


def look_alikes(whole: Graph, node: Node, widely: bool) -> list[int]:
    """The nodes of the same op; unless `widely`, only those that are fed by the same ops too."""

    def pattern(other: Node) -> tuple[str, ...]:
        return (other.op, *(() if widely else (parent.op for parent in whole.parents[other.key])))

    return [other.key for other in whole.nodes if pattern(other) == pattern(node)]
