"""What an explanation says of values, dtypes, opsets and calls, on planted faults."""

from dataclasses import replace

import numpy as np
import pytest
from small_graphs import PASSES, finished, mismatch, planted

from nnrepro.core.settings import Settings
from nnrepro.reducer.search.explain import explain

ADD = "g (float[2] x, float[2] z) => (float[2] y) { y = Add(x, z) }"


def first_operand(graph):
    return graph.sources[graph.nodes[0].inputs[0]]


@pytest.mark.parametrize(
    ("value", "test", "word"),
    [
        (np.nan, np.isnan, "NaN"),
        (-np.inf, np.isinf, "infinite"),
        (1e-40, lambda x: (x > 0) & (x < 1e-38), "denormal"),
        (-3, lambda x: x < 0, "negative"),
        (0, lambda x: x == 0, "zero"),
        (90, lambda x: x > 88, "past 16 in size"),
    ],
)
def test_it_names_the_kind_of_value_and_only_the_operand_that_needs_it(value, test, word):
    def fault(graph):
        return test(first_operand(graph).array).any()

    found = explain(planted(ADD, fault, mismatch(), x=[value, 1], z=[value, 1]))
    assert found.conditions == [f"Add: some of A has to be {word}; it passes with a plain positive value"]
    assert not fault(found.twin)


def test_values_that_do_not_matter_are_no_condition():
    found = explain(planted(ADD, lambda graph: True, mismatch(), x=[np.nan, -1]))
    assert found.conditions == []
    assert "the model fails the same way with no value that is NaN" in found.incidental


def test_it_names_the_dtype():
    text = "g (int8[1] x) => (int8[1] y) { y = Abs(x) }"
    found = explain(planted(text, lambda graph: first_operand(graph).array.dtype.kind == "i", x=[3]))
    assert found.conditions == ["the model passes with float32 in place of int8"]
    assert "the model fails the same way with int64 in place of int8" in found.incidental


def test_it_names_the_opset():
    problem = planted("g (float[1,1] x) => (float[1,1] y) { y = ReduceMax<keepdims = 1>(x) }", lambda graph: True)

    def submit(dialect, graph, settings, attempt=0, look=None):
        opset = dialect.opsets(graph).own
        return planted_submit(dialect, graph, Settings()) if opset < 20 else finished(PASSES)

    planted_submit, problem.checker.submit = problem.checker.submit, submit
    assert explain(problem).conditions == ["the model, at opset 18, passes at opset 20"]


def test_it_names_the_order_of_calls():
    problem = planted("g (float[N] x) => (float[N] y) { y = Abs(x) }", lambda graph: True, x=[1, 1])
    source = problem.graph.sources["x"]
    longer = replace(source, array=np.ones(5, np.float32))
    problem.best = replace(problem.graph.with_sources({"x": replace(source, later=(longer,))}), calls=2)

    def grows(graph):
        sizes = [version.array.size for version in first_operand(graph).versions]
        return sizes[-1] > sizes[0]

    problem.checker.fault = grows
    conditions = explain(problem).conditions
    assert "call 2 passes without those before it" in conditions
    assert "the model passes with its 2 calls in the opposite order" in conditions
