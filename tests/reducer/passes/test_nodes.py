from small_graphs import after, always, chain, feeds, has, ops

from nnrepro.reducer.passes import nodes

PARTS = """g (float[2] x) => (float[2] a, float[2] c, float[2] d, float[2] e) {
    a = Abs(x)  b = Sin(x)  c = Cos(b)  d = Tanh(x)  e = Neg(x) }"""


def test_one_connected_part_is_kept_whole():
    assert ops(after(nodes.keep_one_part, PARTS, has("Sin"))) == "Sin Cos"


def test_what_depends_on_no_inputs_values_is_folded():
    text = """g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> {
        s = Shape(x)  n = Cast<to = 1>(s)  k = Mul(w, n)  y = Add(x, k) }"""
    graph = after(nodes.fold_constants, text, always)
    assert ops(graph) == "Add" and graph.sources["k"].array.tolist() == [6, 8]
    assert ops(after(nodes.fold_constants, text.replace("Mul(w, n)", "Neg(w)"), always)) == "Add"


def test_chunks_between_two_culprits_are_bypassed():
    graph = after(nodes.remove_chunks, chain("Sin " + "Abs " * 16 + "Cos"), feeds("Sin", "Cos"))
    assert len(graph.nodes) == 12


def test_single_nodes_go_from_the_ends_and_the_middle():
    assert ops(after(nodes.remove_single_nodes, chain("Abs Sin Abs Cos Abs"), feeds("Sin", "Cos"))) == "Sin Cos"


def test_two_casts_that_undo_each_other_go_together():
    text = chain("Sin Cast<to=11> Cast<to=1> Cos")
    assert ops(after(nodes.remove_single_nodes, text, feeds("Sin", "Cos"))) == "Sin Cos"


def test_a_branch_takes_the_place_of_its_if():
    text = """g (float[3] x) => (float[3] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[3] r) { r = Sin(x) }, else_branch = b () => (float[3] e) { e = Neg(x) }> }"""
    assert ops(after(nodes.open_bodies, text, lambda graph: ops(graph) in ("If", "Sin"))) == "Sin"
