import pytest
from small_graphs import after, always, chain, planted, shapes_of

from nnrepro.reducer.passes import sizes

MATMUL = "g (float[5,50] x, float[50,6] w) => (float[5,6] y) { y = MatMul(x, w) }"


def test_all_sizes_fall_at_once_to_the_first_floor_that_fails():
    problem = planted(MATMUL, lambda graph: shapes_of(graph)["x"][1] > 1)
    sizes.shrink_all_sizes(problem)
    assert shapes_of(problem.graph) == {"x": (2, 2), "w": (2, 2)} and len(problem.checker.seen) == 2


@pytest.mark.parametrize("threshold", [3, 19, 37])
def test_a_size_stops_at_its_threshold(threshold):
    graph = after(sizes.shrink_each_size, MATMUL, lambda graph: shapes_of(graph)["x"][1] >= threshold)
    assert shapes_of(graph) == {"x": (1, threshold), "w": (threshold, 1)}


def test_a_size_that_needs_a_remainder_keeps_it():
    graph = after(sizes.shrink_each_size, chain("Sin", "41"), lambda graph: shapes_of(graph)["t0"][0] in (9, 41))
    assert shapes_of(graph) == {"t0": (9,)}


def test_equal_sizes_fall_together():
    graph = after(sizes.shrink_each_size, chain("Sin", "8,8"), lambda graph: len(set(shapes_of(graph)["t0"])) == 1)
    assert shapes_of(graph) == {"t0": (1, 1)}


def test_a_value_that_matters_is_kept_at_the_end_of_a_tensor():
    graph = after(sizes.shrink_each_size, chain("Sin", "4"), lambda g: 7 in g.sources["t0"].array, t0=[3, 4, 5, 7])
    assert graph.sources["t0"].array.tolist() == [7]


def test_a_pad_falls_to_zero_but_a_dimension_to_one():
    text = "g (float[4] x) => (float[9] y) <int64[2] p = {2, 3}> { y = Pad(x, p) }"
    graph = after(sizes.shrink_each_size, text, always)
    assert shapes_of(graph) == {"x": (1,)} and graph.sources["p"].array.tolist() == [0, 0]


def test_axes_of_size_one_go_and_attributes_follow():
    graph = after(sizes.drop_axes, chain("Softmax<axis=3>", "1,2,1,3"), always)
    assert shapes_of(graph) == {"t0": (2, 3)} and graph.nodes[0].call.proto.attribute[0].i == 1


def test_a_dimension_falls_with_the_size_that_a_resize_gives_it():
    body = 'g (float[1,16,2] x) => (float[1,16,1] y) <int64[3] k = {1,16,1}> { y = Resize(x, "", "", k) }'

    def keeps_its_channels(graph):
        return shapes_of(graph)["x"][1:] == (graph.sources["k"].array[1], 2)

    assert shapes_of(after(sizes.shrink_each_size, body, keeps_its_channels))["x"] == (1, 1, 2)
