from dataclasses import replace

import numpy as np
from small_graphs import after, always, chain, has, ops, planted

from nnrepro.reducer.passes import simplify


def attributes(graph):
    return [attribute.name for attribute in graph.nodes[0].call.proto.attribute]


def test_only_the_symbol_that_matters_stays_dynamic():
    graph = after(simplify.make_static, chain("Sin", "n,m"), lambda graph: "m" in graph.sources["t0"].dynamic)
    assert graph.sources["t0"].dynamic == ("", "m")


def test_nested_outputs_are_flattened():
    problem = planted(chain("Sin"), always)
    problem.best = replace(problem.graph, nesting={"result": "t1"})
    simplify.flatten_outputs(problem)
    assert problem.graph.nesting is None


def test_only_the_attribute_that_matters_stays():
    text = """g (float[2,2] x, float[2,2] w, float[2] b) => (float[2,2] y) {
        y = Gemm<alpha = 2.0, transB = 1>(x, w, b) }"""
    graph = after(simplify.reset_attributes, text, lambda graph: "transB" in attributes(graph))
    assert attributes(graph) == ["transB"] and list(graph.sources) == ["x", "w"]


def test_attributes_that_can_only_go_together_do():
    text = chain("HardSigmoid<alpha=0.3,beta=0.4>")
    assert attributes(after(simplify.reset_attributes, text, lambda graph: len(attributes(graph)) != 1)) == []


def test_an_op_whose_kind_does_not_matter_becomes_a_relu():
    assert ops(after(simplify.use_plain_ops, chain("Tanh Sin"), has("Sin"))) == "Relu Sin"


def test_a_lone_op_is_not_replaced():
    assert ops(after(simplify.use_plain_ops, chain("Sin"), always)) == "Sin"


def test_tensors_become_float32_one_by_one_if_not_all_can():
    text = "g (double[2] x, double[2] z) => (double[2] a, double[2] b) { a = Sin(x)  b = Cos(z) }"
    graph = after(simplify.use_plain_tensors, text, lambda graph: graph.sources["x"].array.dtype == np.float64)
    assert [source.array.dtype for source in graph.sources.values()] == [np.float64, np.float32]


def test_tensors_become_contiguous():
    problem = planted(chain("Sin"), always)
    problem.best = problem.graph.with_sources({"t0": replace(problem.graph.sources["t0"], order=(1, 0))})
    simplify.use_plain_tensors(problem)
    assert problem.graph.sources["t0"].order == ()


def test_only_large_constants_become_inputs():
    text = f"""g (float[17] x) => (float[17] y) <float[17] w = {{{", ".join("3" * 17)}}}, float k = {{3}}> {{
        y = Sum(x, w, k) }}"""
    graph = after(simplify.turn_constants_into_inputs, text, always)
    assert [name for name, source in graph.sources.items() if source.is_input] == ["x", "w"]
