import math

import pytest
from small_graphs import after, assert_valid, has, ops, planted

from nnrepro.reducer.passes import wide

PARTS = """g (float[2] x) => (float[2] a, float[2] c, float[2] d, float[2] e) {
    a = Abs(x)  b = Sin(x)  c = Cos(b)  d = Tanh(x)  e = Neg(x) }"""
WIDTH, CULPRITS = 128, {3, 40, 41, 127}
NAMES = [f"t{number}" for number in range(WIDTH)]
BRANCHES = " ".join(f"t{number} = {'Sin' if number in CULPRITS else 'Abs'}(x)" for number in range(WIDTH))
MOST_CHECKS = 2 * len(CULPRITS) * math.log2(WIDTH)


def test_an_output_goes_with_what_only_it_needs():
    assert ops(after(wide.drop_outputs, PARTS, has("Abs Neg"))) == "Abs Neg"


def test_outputs_go_by_halves_first():
    problem = planted(PARTS, has("Abs"))
    wide.drop_outputs(problem)
    assert [graph.outputs for graph in problem.checker.seen] == [("a", "c"), ("a",)]


def test_scattered_culprits_among_many_outputs_take_few_checks():
    outputs = ", ".join(f"float[2] {name}" for name in NAMES)
    problem = planted(f"g (float[2] x) => ({outputs}) {{ {BRANCHES} }}", has("Sin " * len(CULPRITS)))
    wide.drop_outputs(problem)
    assert ops(problem.graph) == "Sin Sin Sin Sin" and len(problem.checker.seen) <= MOST_CHECKS


@pytest.mark.parametrize(("join", "size"), [("Sum", 2), ("Concat<axis = 0>", 2 * WIDTH)])
def test_scattered_culprits_among_many_operands_take_few_checks(join, size):
    text = f"g (float[2] x) => (float[{size}] y) {{ {BRANCHES} j = {join}({', '.join(NAMES)}) y = Cos(j) }}"
    problem = planted(text, has("Cos " + "Sin " * len(CULPRITS)))
    wide.drop_operands(problem)
    assert_valid(problem.dialect, problem.graph)
    assert problem.graph.ops == len(CULPRITS) + 2 and len(problem.checker.seen) <= MOST_CHECKS
