"""Passes that find the part of a large model where the bug is, with as few large checks as they can."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from nnrepro.reducer.ir.dialect import Dialect
from nnrepro.reducer.ir.edits import bypassed, cut_to, pruned
from nnrepro.reducer.ir.graph import Graph, Node
from nnrepro.reducer.oracle.graph_problem import GraphProblem

SMALL = 12
"""With fewer nodes than this, removing them one at a time is as quick."""
RADII = (0, 1, 2, 4, 8)
WORTHWHILE = 0.6
"""A guess that keeps more of the nodes than this costs about as much as a half."""
_OUTPUT = re.compile(r"\boutput (\d+)")
_NAME = re.compile(r"[\w./:-]+")


def _plain(op: str) -> str:
    """`aten.add_.Tensor`, `torch.add` and `onnx.Add` all give "add"."""
    parts = [part for part in re.split(r"[.:]+", op.lower()) if part not in ("default", "tensor", "scalar")]
    return re.sub(r"-\d+$", "", parts[-1]).strip("_") if parts else ""


def _named(problem: GraphProblem) -> list[Node]:
    """Return the nodes that the error message names, or else the first node of each op that it names."""
    graph = problem.graph
    verdict = problem.goal.verdict
    words = {word.strip(".:") for word in _NAME.findall(verdict.message)} - {""}
    distinctive = {word for word in words if not word.isalpha() or re.search(rf"['\"(]{word}['\")]", verdict.message)}
    distinctive -= {word for word in words if word.isdecimal() and f"'{word}'" not in verdict.message}
    by_name = [node for node in graph.nodes if distinctive.intersection((node.origin, *node.outputs))]
    if by_name and not problem.goal.operator:
        return by_name[:8]
    ops = {_plain(problem.goal.operator)} if problem.goal.operator else {_plain(word) for word in words}
    first_of_each = {node.op: node for node in reversed(graph.nodes) if _plain(node.op) in ops}
    return list(first_of_each.values())[:8]


def keep_named_nodes(problem: GraphProblem) -> None:
    named = [node.key for node in _named(problem)]

    def windows(graph: Graph) -> Iterator[Graph | None]:
        for radius in RADII:
            # The other operands of a named node's readers are part of the pattern too.
            keys = graph.around(graph.around(named, 0, radius), radius)
            if len(keys) <= max(1, WORTHWHILE * len(graph.nodes)):
                yield cut_to(problem.dialect, graph, keys)

    if named:
        problem.offer(windows)


def samples(dialect: Dialect, graph: Graph) -> Iterator[Graph | None]:
    """Yield graphs with the first instance of each pattern: of each op, of each op with its parents, and so on."""
    patterns = {node.key: hash((node.op, node.ops)) for node in graph.nodes}
    for depth in (0, 1, 2, 4):
        for _ in range(depth - depth // 2):
            patterns = {key: hash((patterns[key], *(patterns[p.key] for p in ps))) for key, ps in graph.parents.items()}
        first = {patterns[key]: key for key in reversed(graph.keys)}
        chosen = list(first.values())
        if depth == 0:
            counts = Counter(patterns.values())
            chosen += [key for key in graph.keys if counts[patterns[key]] <= 2]
        keys = graph.around(chosen, up=max(depth, 1))
        if len(keys) <= WORTHWHILE * len(graph.nodes):
            yield cut_to(dialect, graph, keys)


def drop_repeated_blocks(problem: GraphProblem) -> None:
    if len(problem.graph.nodes) > 2 * SMALL:
        problem.offer(lambda graph: samples(problem.dialect, graph))


def keep_the_wrong_output(problem: GraphProblem) -> None:
    """Of several outputs, the verdict says which is wrong. Only what that one is computed from can matter."""
    named = _OUTPUT.search(problem.verdict.message) if problem.verdict.difference else None
    if not named or len(problem.graph.nodes) <= SMALL // 2 or len(problem.graph.outputs) == 1:
        return
    outputs = problem.graph.outputs[int(named[1]) :][:1]
    if outputs and len(pruned(replace(problem.graph, outputs=outputs)).nodes) <= WORTHWHILE * len(problem.graph.nodes):
        problem.offer(lambda graph: [pruned(replace(graph, outputs=outputs))])


def keep_a_half(problem: GraphProblem) -> None:
    def halves(graph: Graph) -> Iterator[Graph | None]:
        half = (len(graph.keys) + 1) // 2
        found = [cut_to(problem.dialect, graph, keys) for keys in (graph.keys[:half], graph.keys[-half:])]
        yield from sorted(filter(None, found), key=lambda candidate: candidate.sort_key[1])
        yield cut_to(problem.dialect, graph, graph.keys[half // 2 :][:half])

    while len(problem.graph.nodes) > SMALL // 2 and problem.is_new_to("halves") and problem.offer(halves):
        keep_the_wrong_output(problem)


def trim_ends(problem: GraphProblem) -> None:
    def without_last(graph: Graph, count: int) -> list[Graph | None]:
        return [cut_to(problem.dialect, graph, graph.keys[:-count])]

    def without_first(graph: Graph, count: int) -> list[Graph | None]:
        return [cut_to(problem.dialect, graph, graph.keys[count:])]

    if not problem.is_new_to("trim"):
        return
    for trim in (without_last, without_first):
        if len(problem.graph.nodes) > 3 and problem.sweep([1], trim):
            powers = range((len(problem.graph.nodes) // 2).bit_length())
            problem.sweep([1 << power for power in reversed(powers)], trim)


def bridge_ends(problem: GraphProblem) -> None:
    """Once neither end can go, the culprits are at the ends, and the network between them may not matter."""

    def bridges(graph: Graph) -> Iterator[Graph]:
        for start, end in ((1, 1), (1, 2), (2, 2), (1, 3), (2, 4), (4, 4), (4, 8), (8, 16), (16, 32)):
            if 2 * (start + end) <= len(graph.keys):
                yield from bypassed(problem.dialect, graph, graph.keys[start:-end])

    if len(problem.graph.nodes) > SMALL:
        problem.offer(bridges)
