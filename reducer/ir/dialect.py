"""What the search needs to know about one kind of model."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np

from nnrepro.core.arrays import Array
from nnrepro.core.fragment import Fragment
from nnrepro.core.settings import REFERENCE_SECONDS
from nnrepro.core.verdict import Verdict
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.references import References
from nnrepro.reducer.ir.graph import Graph, Node, Source, Trace
from nnrepro.reducer.ir.store import Store


class Misfit(Exception):
    """Raised when a node does not take inputs of the shapes given."""


class Spec(NamedTuple):
    """Holds a tensor's type, and its elements if they are few and may decide a shape."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    items: tuple[Any, ...] | None = None


class Knob(NamedTuple):
    """Names a size to change: a source's "dim", a structural source's "item", or a node's "attribute"."""

    kind: str
    owner: str | int
    place: Hashable


class Convolution(NamedTuple):
    """Marks a node whose inputs are data, weight and perhaps bias, with the channels before the spatial axes."""

    groups: Knob | None


Shape = tuple[int, ...]


class Attribute(NamedTuple):
    value: Any
    """The value that holds. It is the default if the attribute is not written."""
    others: Sequence[Any] = ()
    """Other values that are worth trying, the most telling first."""
    is_omitted: bool = False
    """Whether the model leaves it out, in a format whose compilers have to know the default themselves."""


class Quirk(NamedTuple):
    """Something unusual in how a node is wired, with the model that computes the same in the usual way."""

    name: str
    unusual: str
    usual: str
    dialect: "Dialect"
    graph: Graph
    also: str = ""


class GraphRequest(NamedTuple):
    """What a form is given to turn a model into graphs."""

    references: References
    store: Store
    compiler: Compiler | None = None
    first: Verdict | None = None
    """The verdict on the user's model says which call failed, and whether that took autograd."""
    lost: Callable[[str], None] = lambda why: None
    """This hears of each way of capturing the model that did not work."""


def data_file(model: Path) -> Path:
    """Return the file that holds a saved model's inputs."""
    return model.with_name("inputs.npz" if model.stem == "model" else f"{model.stem}.npz")


class Sizing(Protocol):
    """The optional part with which sizes and ranks shrink. Without it, only those shrink that no other one rests on."""

    def infer(self, node: Node, inputs: Sequence[Spec | None]) -> tuple[Node, Sequence[Spec | None]]:
        """Return the node, with any attribute that repeats a shape updated, and its outputs. Raises `Misfit`."""
        return node, ()

    def numbers(self, node: Node) -> Mapping[Hashable, int]:
        """Return the sizes among a node's attributes."""
        return {}

    def with_numbers(self, node: Node, numbers: Mapping[Hashable, int]) -> Node:
        return node

    def convolution(self, node: Node) -> Convolution | None:
        return None

    def reshape_target(self, graph: Graph, node: Node) -> Sequence[Knob]:
        """Return the knobs whose product must be the size of the node's first input, if it is a reshape."""
        return []

    def without_axis(self, graph: Graph, rank: int, axis: int) -> Graph:
        """Return the graph with attributes adjusted, once tensors of `rank` have lost `axis`."""
        return graph


class Simplifying(Protocol):
    """The optional part that offers simpler forms of a node."""

    def simpler_calls(self, node: Node) -> Iterator[tuple[str, Node]]:
        """Yield the name of each attribute or optional input that can be reset, and the node with it reset."""
        return iter(())

    def without_operands(self, node: Node, names: Collection[str]) -> Node | None:
        """Return a node that takes any number of operands without these, or `None` if it is no such node."""
        return None

    def plain_ops(self, node: Node, operand: str) -> Sequence[Node]:
        """Return one-input ops that could stand where `node` does, the simplest first."""
        return []

    def rewrites(self, graph: Graph, node: Node) -> Iterator[Graph]:
        """Yield candidates that only this dialect can make, such as a Loop's body in place of the Loop."""
        return iter(())


class Varying(Protocol):
    """The optional part that offers variants of a node, to see what a failure needs."""

    def attributes(self, node: Node, shapes: Sequence[Shape]) -> Mapping[str, Attribute]:
        """Return the node's options, with those left at their default. `shapes` are those of its inputs."""
        return {}

    def with_attribute(self, node: Node, name: str, value: Any) -> Node:
        return node

    def with_axis(self, graph: Graph, rank: int, axis: int) -> Graph:
        """Return the graph with attributes adjusted, once tensors of `rank` have gained `axis`."""
        return graph

    def oddities(self, node: Node, operands: Sequence[Array | None], result: Array | None) -> Iterator[str]:
        """Name the rare relations between a node's numbers, such as a stride that is longer than its kernel."""
        return iter(())

    def quirks(self, graph: Graph, node: Node) -> Iterator[Quirk]:
        return iter(())


class Naming(Protocol):
    """The optional part that words a result."""

    def op_name(self, node: Node) -> str:
        """Return what to call the op in text that gets shared, where a name that the user chose has no place."""
        return node.op

    def operand_name(self, node: Node, position: int) -> str:
        return f"input {position}"

    def number_name(self, node: Node, place: Hashable) -> str:
        return str(place)


class Blanking(Protocol):
    """The optional part that takes the user's data out of attributes, bodies and names. Passes see to the tensors."""

    def private_places(self, graph: Graph) -> Sequence[Hashable]:
        """Return where the graph holds such data."""
        return []

    def blanked(self, graph: Graph, places: Collection[Hashable], attempt: int) -> Graph:
        """Return the graph with stand-ins at these places. There are others for each `attempt` below `BLANKS`."""
        return graph


class Dialect(Sizing, Simplifying, Varying, Naming, Blanking, Protocol):
    """A dialect that inherits from this class needs only the first four methods. All else has a default."""

    def trace(self, graph: Graph) -> Trace:
        """Run the graph on the reference. Raises `Invalid`."""

    def write(self, graph: Graph, stem: Path, store: Store) -> Fragment:
        """Write a candidate into the store's folder, with its large tensors in the store."""

    def save(self, graph: Graph, folder: Path, stem: str) -> Path:
        """Write a model for people to keep, and its inputs. Returns the file that an entry uses."""

    def private_data(self, saved: Path, graph: Graph) -> Iterator[str]:
        """Read back the files that `save` wrote, and describe each thing in them that may be the user's."""

    name: str = "the model"
    """This tells the user which form of their model is being reduced."""
    inline_elements: int = 0
    """A constant up to this size reads better in the model than as an input."""
    reference_seconds: float = REFERENCE_SECONDS
    """The reference gets this long for a candidate. A reduction lowers it once it has timed the whole model."""

    @cached_property
    def traces(self) -> WeakKeyDictionary[Graph, Trace]:
        """`trace_of` keeps its results here."""
        return WeakKeyDictionary()

    def inputs(self, graph: Graph) -> Mapping[str, Array]:
        """Return the graph's inputs, under the names that the written model gives them."""
        return {name: source.array for name, source in graph.sources.items() if source.is_input}

    def cut_source(self, name: str, source: Source, readers: Sequence[tuple[Node, int]]) -> Source:
        """Return `source` as it should stand in for the value `name`, which these nodes read at these positions."""
        return source

    def rounds_to_integers(self, node: Node) -> bool:
        """Say whether the node ends a quantised kernel: its results are integers that stand for reals."""
        return False

    def validate(self, graph: Graph, written: Fragment) -> None:
        """Raise `Invalid` unless the reference runs the candidate. Other threads call this."""
        if not graph.trace and graph not in self.traces:
            self.trace(graph)
        for position in range(1 + len(graph.later_traces), graph.calls + graph.samples):
            self.trace(graph.with_calls([position], ()))


class AtOpset(NamedTuple):
    dialect: Dialect
    graph: Graph
    is_same_text: bool
    """Whether only the opset's number differs, or the ops had to be rewritten for it."""


class Opsets(NamedTuple):
    """Lists the opsets that define one of a graph's ops otherwise than its own does, the nearest first."""

    own: int
    older: Sequence[int]
    newer: Sequence[int]
    convert: Callable[[int], AtOpset | None]


@runtime_checkable
class Versioned(Protocol):
    """A dialect whose ops have versions, as ONNX's do."""

    def opsets(self, graph: Graph) -> Opsets: ...
