"""The bugs that a hunt need not find again."""

from collections import Counter
from dataclasses import dataclass, field

from nnrepro.compare import is_float
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.edits import trace_of
from nnrepro.reducer.graph import Graph
from nnrepro.reducer.hunt.hazards import arrays_of, plain_name
from nnrepro.verdict import Verdict

Ops = Counter[tuple[str, bool]]


def ops_of(dialect: Dialect, graph: Graph) -> Ops:
    """Each op's name, and whether it works on floats."""
    arrays = arrays_of(graph, trace_of(dialect, graph))
    return Counter(
        (plain_name(node), any(is_float(arrays[name]) for name in node.inputs[:1] if name in arrays))
        for node in graph.nodes
    )


@dataclass
class Known:
    """A failure with a message is known by its signature. Wrong values, crashes and hangs are known by their ops."""

    bugs: list[tuple[str, Ops]] = field(default_factory=list)

    def _same(self, verdict: Verdict) -> list[Ops]:
        return [ops for signature, ops in self.bugs if signature == str(verdict.signature)]

    def explains(self, verdict: Verdict, ops: Ops) -> bool:
        """Whether a model that is not yet reduced holds a known bug."""
        return any(verdict.signature.message or (known and known <= ops) for known in self._same(verdict))

    def holds(self, verdict: Verdict, ops: Ops) -> bool:
        """Whether a reduced model is a known bug, or the core of an entry that fails in the same way."""
        return self.explains(verdict, ops) or any(ops <= known for known in self._same(verdict))
