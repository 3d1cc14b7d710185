from hypothesis import given, settings
from hypothesis import strategies as st
from small_graphs import assert_valid, models, parse, shapes_of

from nnrepro.reducer.ir.dialect import Knob
from nnrepro.reducer.ir.shapes import Solver

MATMUL = "g (float[4,6] x, float[6,5] w) => (float[4,5] y) { y = MatMul(x, w) }"
RESHAPE = "g (float[4,6] x) => (float[2,12] y) <int64[2] s = {2, 12}> { y = Reshape(x, s) }"


def solved(text, name, axis, size, **how):
    dialect, graph = parse(text)
    return Solver(dialect, graph).solve({Knob("dim", name, axis): size}, **how)


def test_a_free_size_changes_alone():
    assert shapes_of(solved(MATMUL, "x", 0, 2)) == {"x": (2, 6), "w": (6, 5)}


def test_a_size_takes_along_those_tied_to_it_upstream():
    text = "g (float[4,6] x, float[6,5] w) => (float[4,5] y) { a = Sin(x)  b = Cos(a)  y = MatMul(b, w) }"
    assert shapes_of(solved(text, "w", 0, 3)) == {"x": (4, 3), "w": (3, 5)}


def test_a_choice_of_the_caller_is_never_overridden():
    dialect, graph = parse(MATMUL)
    assert Solver(dialect, graph).solve({Knob("dim", "x", 1): 2, Knob("dim", "w", 0): 3}) is None


def test_a_reshape_gets_a_target_that_fits():
    text = "g (float[6,6] x) => (float[4,9] y) <int64[2] s = {4, 9}> { y = Reshape(x, s) }"
    assert solved(text, "x", 0, 1).sources["s"].array.tolist() == [2, 3]


def test_zero_is_not_a_size_in_a_reshape():
    dialect, graph = parse(RESHAPE)
    assert Solver(dialect, graph).solve({Knob("item", "s", 0): 0}) is None


def test_a_convolution_stays_grouped_if_its_channels_allow():
    text = "g (float[1,8,3] x, float[8,2,1] w) => (float[1,8,3] y) { y = Conv<group = 4>(x, w) }"
    graph = solved(text, "x", 1, 9)
    assert shapes_of(graph) == {"x": (1, 9, 3), "w": (3, 3, 1)}
    assert graph.nodes[0].call.proto.attribute[0].i == 3


def test_a_solution_that_is_far_larger_is_refused():
    assert solved(MATMUL, "x", 0, 100) is not None
    assert solved(MATMUL, "x", 0, 100_000) is None


def test_a_tensor_keeps_its_first_or_last_elements():
    whole = parse(MATMUL)[1].sources["x"].array
    assert (solved(MATMUL, "x", 0, 2).sources["x"].array == whole[:2]).all()
    assert (solved(MATMUL, "x", 0, 2, keep_end=True).sources["x"].array == whole[2:]).all()


@settings(max_examples=30)
@given(models(), st.data())
def test_a_solution_is_valid_and_has_the_size_that_was_asked_for(text, data):
    dialect, graph = parse(text)
    solver = Solver(dialect, graph)
    assert solver.fits()
    knob = data.draw(st.sampled_from(list(solver.sizes)))
    for size in (1, 2, 7):
        if solution := solver.solve({knob: size}):
            assert Solver(dialect, solution).sizes[knob] == size
            assert_valid(dialect, solution)
