"""What the search needs to know about one kind of model."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from nnrepro.compare import Array
from nnrepro.fragment import Fragment
from nnrepro.reducer.graph import Graph, Node, Source, Trace
from nnrepro.reducer.store import Store


class Misfit(Exception):
    """A node does not take inputs of these shapes."""


class Spec(NamedTuple):
    """A tensor's type; and its elements, where they are few and may decide a shape."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    items: tuple[Any, ...] | None = None


class Knob(NamedTuple):
    """A size that can be turned: a source's "dim", a structural source's "item", or a node's "attribute"."""

    kind: str
    owner: str | int
    place: Hashable


class Convolution(NamedTuple):
    """Marks a node whose inputs are data, weight and perhaps bias, laid out as ONNX and PyTorch both do."""

    groups: Knob | None


class Dialect(Protocol):
    name: str
    """Which form of the user's model this is."""
    inline_elements: int
    """A constant up to this size reads better in the model than as an input."""

    def trace(self, graph: Graph) -> Trace:
        """Run the graph on the reference. Raises `Invalid`."""

    def cut_source(self, name: str, source: Source, readers: Sequence[tuple[Node, int]]) -> Source:
        """`source` as it should stand in for the value `name`, which these nodes read at these positions."""

    def write(self, graph: Graph, stem: Path, store: Store) -> Fragment:
        """Write a candidate into the store's folder, with its large tensors in the store."""

    def inputs(self, graph: Graph) -> Mapping[str, Array]:
        """The graph's inputs, under the names that the written model gives them."""

    def validate(self, graph: Graph, written: Fragment) -> None:
        """Raises `Invalid` unless the reference runs the candidate. Other threads call this."""

    def save(self, graph: Graph, folder: Path, stem: str) -> Path:
        """Write a model for people to keep, and its inputs. Returns the file that an entry uses."""

    def infer(self, node: Node, inputs: Sequence[Spec | None]) -> tuple[Node, Sequence[Spec | None]]:
        """The node with attributes that repeat a shape brought up to date, and its outputs. Raises `Misfit`."""

    def numbers(self, node: Node) -> Mapping[Hashable, int]:
        """The sizes among a node's attributes."""

    def with_numbers(self, node: Node, numbers: Mapping[Hashable, int]) -> Node: ...

    def number_name(self, node: Node, place: Hashable) -> str: ...

    def operand_name(self, node: Node, position: int) -> str: ...

    def convolution(self, node: Node) -> Convolution | None: ...

    def reshape_target(self, graph: Graph, node: Node) -> Sequence[Knob]:
        """The knobs whose product must be the size of the node's first input, if it is a reshape."""

    def simpler_calls(self, node: Node) -> Iterator[tuple[str, Node]]:
        """The node with one attribute or optional input reset, and the name of what was reset."""

    def plain_ops(self, node: Node, operand: str) -> Sequence[Node]:
        """The simplest one-input ops, to stand where `node` does; the simplest first."""

    def without_axis(self, graph: Graph, rank: int, axis: int) -> Graph:
        """The graph with attributes adjusted, once tensors of `rank` have lost `axis`."""

    def rewrites(self, graph: Graph, node: Node) -> Iterator[Graph]:
        """Candidates that only this dialect can make, such as a Loop's body in place of the Loop."""
