import pytest
from small_graphs import after, always, chain, feeds, has, ops, planted, verdict_of

from nnrepro.core.verdict import Outcome
from nnrepro.reducer.passes import locate

LONG = chain("Abs " * 8 + "Sin Cos " + "Abs " * 8)


@pytest.mark.parametrize("message", ["no kernel for onnx.Cos", "cannot lay out t10"])
def test_what_the_message_names_is_tried_alone(message):
    assert ops(after(locate.keep_named_nodes, LONG, always, verdict_of(Outcome.ERROR, message))) == "Cos"


def test_the_window_around_a_named_node_widens():
    graph = after(locate.keep_named_nodes, LONG, has("Sin Cos"), verdict_of(Outcome.ERROR, "no kernel for Cos"))
    assert ops(graph) == "Sin Cos Abs"


def test_one_of_many_repeated_blocks_is_kept():
    graph = after(locate.drop_repeated_blocks, chain("Sin Cos Tanh " * 10), feeds("Tanh", "Sin"))
    assert ops(graph) == "Sin Cos Tanh Sin"
    graph = after(locate.drop_repeated_blocks, chain("Sin Cos Tanh " * 10 + "Abs"), feeds("Tanh", "Abs"))
    assert ops(graph) == "Sin Cos Tanh Tanh Abs"


def test_halving_goes_on_and_keeps_a_bug_that_lies_across_the_middle():
    assert len(after(locate.keep_a_half, LONG, feeds("Sin", "Cos")).nodes) == 5


def test_both_ends_are_trimmed_in_few_checks():
    problem = planted(chain("Abs " * 4 + "Sin Cos " + "Abs " * 6), feeds("Sin", "Cos"))
    locate.trim_ends(problem)
    assert ops(problem.graph) == "Sin Cos" and len(problem.checker.seen) <= 10


def test_culprits_at_both_ends_are_joined():
    assert ops(after(locate.bridge_ends, chain("Sin " + "Abs " * 12 + "Cos"), feeds("Sin", "Cos"))) == "Sin Cos"
