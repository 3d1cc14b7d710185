from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from small_graphs import assert_valid, chain, models, ops, parse, shapes_of

from nnrepro.reducer.ir.edits import bypassed, cut_out, cut_to, depends_on_inputs, observed, pruned, trace_of
from nnrepro.reducer.ir.graph import Graph, Node, Source

WEIGHTED = "g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> { a = Sin(x)  b = Cos(w)  y = Add(b, a) }"


def writing_through_a_view(outputs, is_input=False):
    """Return `v = view(w); v.add_(x)`, as PyTorch would have it."""
    nodes = (Node(0, "view", ("w",), ("v",), None, view_of=0), Node(1, "add_", ("v", "x"), (), None, writes=(0,)))
    return Graph(nodes, {"w": Source(np.ones(2), is_input), "x": Source(np.ones(2), True)}, outputs)


def test_pruning_drops_dead_nodes_and_their_sources():
    graph = pruned(replace(parse(WEIGHTED)[1], outputs=("a",)))
    assert (ops(graph), list(graph.sources)) == ("Sin", ["x"])


def test_a_write_lives_while_its_memory_can_be_seen():
    assert ops(pruned(writing_through_a_view(("w",)))) == "view add_"
    assert ops(pruned(writing_through_a_view(("x",)))) == ""
    assert ops(pruned(writing_through_a_view(("x",), is_input=True))) == "view add_"


def test_a_constant_that_is_written_to_becomes_an_input_and_an_output():
    graph = observed(writing_through_a_view(()))
    assert graph.outputs == ("w",) and graph.sources["w"].is_input


def test_a_write_makes_its_target_depend_on_the_inputs():
    assert depends_on_inputs(writing_through_a_view(("w",))) == {"x", "w"}


def test_the_reference_runs_once_for_a_graph_and_its_cuts():
    dialect, graph = parse(WEIGHTED)
    trace = trace_of(dialect, graph)
    assert trace_of(dialect, graph) is trace
    assert trace_of(dialect, cut_out(dialect, graph, [0])) is trace


def test_a_cut_value_is_an_input_only_if_it_depended_on_one():
    dialect, graph = parse(WEIGHTED)
    for as_inputs, expected in ((None, {"a"}), (True, {"a", "b"}), (False, set())):
        cut = cut_to(dialect, graph, [2], as_inputs=as_inputs)
        assert {name for name, source in cut.sources.items() if source.is_input} == expected


def test_a_cut_can_expose_what_the_dropped_nodes_read():
    dialect, graph = parse("g (float[2] x) => (float[2] y) { a = Sin(x)  b = Cos(a)  y = Add(a, b) }")
    assert cut_out(dialect, graph, [2]).outputs == ("b",)
    assert cut_out(dialect, graph, [2], expose=True).outputs == ("a", "b")


def test_a_sequence_is_not_cut():
    text = "g (float[2] x) => (float[2] y) { a = Sin(x) s = SequenceConstruct(a) y = ConcatFromSequence<axis = 0>(s) }"
    assert ops(cut_to(*parse(text), [2])) == "SequenceConstruct ConcatFromSequence"


def test_a_bypass_prefers_a_computed_value_to_an_input_and_leaves_weights_out():
    text = """g (float[2] x, float[2] z) => (float[2] y) <float[2] w = {3, 4}> {
        a = Sin(x)  b = Sum(w, z, a)  y = Cos(b) }"""
    assert [graph.nodes[-1].inputs for graph in bypassed(*parse(text), [1], ways=3)] == [("a",), ("z",)]


def test_a_bypass_solves_shapes_again():
    text = """g (float[4,6] x, float[6,3] v, float[3,5] w) => (float[4,5] y) {
        a = Sin(x)  b = MatMul(a, v)  y = MatMul(b, w) }"""
    (graph,) = bypassed(*parse(text), [1])
    assert shapes_of(graph) == {"x": (4, 6), "w": (6, 5)}


def test_a_bypass_never_changes_a_dtype():
    text = "g (float[2] x) => (double[2] y) { a = Cast<to = 11>(x)  y = Sin(a) }"
    assert not list(bypassed(*parse(text), [0]))


def test_a_window_reaches_as_far_as_it_is_asked_to():
    graph = parse(chain("Sin " * 7))[1]
    assert graph.around([3], up=2, down=1) == {1, 2, 3, 4}


@settings(max_examples=30)
@given(models(), st.data())
def test_the_nodes_that_a_cut_keeps_compute_what_they_did(text, data):
    dialect, graph = parse(text)
    keys = data.draw(st.sets(st.sampled_from(graph.keys), min_size=1))
    cut = cut_to(dialect, graph, keys)
    assert cut.keys == sorted(keys)
    assert_valid(dialect, cut)
    for name, array in dialect.trace(cut).values.items():
        np.testing.assert_allclose(array, trace_of(dialect, graph).values[name], rtol=1e-4, atol=1e-4)


@settings(max_examples=30)
@given(models(), st.data())
def test_a_bypass_is_valid_and_keeps_every_other_node_in_order(text, data):
    dialect, graph = parse(text)
    keys = data.draw(st.sets(st.sampled_from(graph.keys), min_size=1, max_size=2))
    for candidate in bypassed(dialect, graph, keys, ways=2):
        assert candidate.keys == [key for key in graph.keys if key not in keys]
        assert_valid(dialect, candidate)
