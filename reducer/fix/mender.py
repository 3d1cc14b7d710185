"""What `fix` needs from a form: the model as a graph, the rules that rewrite it, and a way to save it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from nnrepro.core.arrays import Array
from nnrepro.core.errors import NoVerdict
from nnrepro.core.fragment import Fragment
from nnrepro.reducer.driver.pieces import saved_piece
from nnrepro.reducer.fix.values import Values
from nnrepro.reducer.ir.dialect import Dialect, GraphRequest
from nnrepro.reducer.ir.edits import array_of
from nnrepro.reducer.ir.graph import Graph, Trace


@dataclass
class Mender:
    """A form that has rules makes a subclass. Without any, only the compiler's settings can cure a model."""

    fragment: Fragment
    dialect: Dialect
    graph: Graph
    for_losses: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Those of its rules that may cure a `lossy` model, by the cause of the loss."""
    for_constants: ClassVar[str] = ""
    """Its rule that stores a result which no input can change, if it has one."""

    @property
    def rules(self) -> Mapping[str, str]:
        return self.fragment.form.rules

    @classmethod
    def of(cls, fragment: Fragment, request: GraphRequest) -> "Mender":
        lost: list[str] = []
        for dialect, graph in fragment.form.graphs(fragment, request._replace(lost=lost.append)):
            return cls(fragment, dialect, graph)
        raise NoVerdict(f"the model cannot be captured as a graph, so it cannot be rewritten ({'; '.join(lost)})")

    def rewritten(self, graph: Graph, rule: str, keys: Collection[int], values: Values) -> Graph:
        """Apply a rule to those of these nodes that it fits. If it fits none, return the very same graph."""
        return graph

    def results(self, graph: Graph, trace: Trace) -> list[Array | None]:
        """Return all that a caller of the model sees."""
        return [array_of(graph, trace, name) for name in graph.outputs]

    def shown(self, graph: Graph, keys: Collection[int]) -> str:
        """Return these nodes as code that the user could put into their own source, if the form has such code."""
        return ""

    def text_of(self, path: Path) -> str:
        """Return a piece that the dialect has saved as the text that its picture is drawn from, if there is any."""
        return path.read_text(encoding="utf-8") if path.suffix == self.fragment.form.stored_as[0] else ""

    def save(self, graph: Graph, folder: Path) -> Fragment:
        """Write the whole model and its inputs, with all of the user's that the rules have not changed."""
        return saved_piece(self.dialect, graph, folder)
