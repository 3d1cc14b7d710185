import pytest
from small_graphs import FAILS, always, chain, mismatch, ops, planted, verdict_of

from nnrepro.core.verdict import Outcome
from nnrepro.reducer.ir.edits import cut_to


def offer_cuts(problem, *kept):
    return problem.offer(lambda graph: [cut_to(problem.dialect, graph, keys) for keys in kept])


def test_a_graph_with_no_nodes_is_not_a_candidate():
    assert not planted(chain("Sin"), always).offer(lambda graph: [graph.edited(nodes=())])


def test_a_step_sees_the_same_nodes_once_until_a_restart():
    problem = planted(chain("Sin Cos"), always)
    assert [problem.is_new_to(step) for step in ("trim", "trim", "halves")] == [True, False, True]
    assert offer_cuts(problem, [0]) and problem.is_new_to("trim")
    problem.restart(problem.graph, FAILS)
    assert problem.is_new_to("trim")


def test_the_smallest_graph_with_another_failure_is_kept():
    crash = verdict_of(Outcome.CRASH)
    problem = planted(chain("Sin Cos Abs Tanh"), lambda graph: crash)
    assert not offer_cuts(problem, [0, 1], [2], [1, 2, 3])
    assert [(ops(graph), verdict) for graph, verdict in problem.side_finds.values()] == [("Abs", crash)]


@pytest.mark.parametrize("other", [verdict_of(Outcome.TIMEOUT), verdict_of(Outcome.FALLBACK), mismatch(excess=1.1)])
def test_a_timeout_a_fallback_or_a_faded_mismatch_is_no_side_find(other):
    problem = planted(chain("Sin Cos"), lambda graph: other, failure=mismatch())
    assert not offer_cuts(problem, [0]) and not problem.side_finds
