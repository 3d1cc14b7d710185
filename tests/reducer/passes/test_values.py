import numpy as np
from small_graphs import after, always, chain, mismatch, parse

from nnrepro.reducer.passes import values

ADD = "g (float[4] x, float[4] z) => (float[4] y) { y = Add(x, z) }"


def test_values_that_do_not_matter_to_an_error_become_ones():
    graph = after(values.replace_values, ADD, always)
    assert not graph.holds_users_values and all((source.array == 1).all() for source in graph.sources.values())


def test_a_mismatch_gets_varied_values_that_stay_positive_where_they_were():
    graph = after(values.replace_values, ADD, always, mismatch(), x=[3, 4, 5, 6], z=[3, 4, 5, 6])
    drawn = np.concatenate([source.array for source in graph.sources.values()])
    assert not graph.holds_users_values and len(set(drawn)) == 8 and drawn.min() >= 0.5


def test_only_the_tensor_that_matters_stays_the_users():
    graph = after(values.replace_values, ADD, lambda graph: 7 in graph.sources["x"].array, x=[3, 7, 5, 6])
    assert [name for name, source in graph.sources.items() if source.is_users] == ["x"]


def test_a_tensor_of_one_round_number_keeps_it():
    source = after(values.replace_values, chain("Sin", "2"), always, t0=[0.5, 0.5]).sources["t0"]
    assert source.array.tolist() == [0.5, 0.5] and not source.is_users


def test_seeding_leaves_shapes_and_other_sources_alone():
    _, graph = parse(
        "g (float[4] x, float[4] z) => (float[4] y) <int64[1] s = {4}> { a = Add(x, z) y = Reshape(a, s) }"
    )
    seeded = values.seeded(graph, ["x", "s"])
    assert [name for name, source in seeded.sources.items() if source is not graph.sources[name]] == ["x"]
    assert not seeded.sources["x"].is_users


def test_all_elements_but_the_one_that_matters_are_blanked():
    graph = after(values.blank_elements, chain("Sin", "7"), lambda g: 7 in g.sources["t0"].array, t0=range(3, 10))
    assert graph.sources["t0"].array.tolist() == [1, 1, 1, 1, 7, 1, 1]
