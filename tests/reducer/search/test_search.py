"""Properties of the whole search, on graphs that Hypothesis builds."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_graphs import FAILS, PASSES, PlantedChecker, assert_valid, chain, has, models, ops, parse, real_checker

from nnrepro.core.settings import Settings
from nnrepro.reducer.ir.edits import bypassed, cut_out
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.search.search import Search


def searched(dialect, graph, checker, failure=FAILS):
    """Run a search to its end, and return each graph that was the best in its turn."""
    history = [graph]

    def on_step(step, shrank):
        if shrank:
            history.append(search.problem.graph)
            if len(history) > 200:
                pytest.fail("the search does not end")  # it would take an AssertionError for a fault in one step

    search = Search(dialect, graph, Goal(failure), checker, Settings(), math.inf, on_step)
    assert search.holds_the_bug()
    search.run()
    assert not search.faults
    return history


def culprits(graph, data):
    """Draw a few of the graph's ops."""
    nodes = data.draw(st.lists(st.sampled_from(graph.nodes), min_size=1, max_size=3, unique=True))
    return " ".join(node.op for node in nodes)


@settings(max_examples=12)
@given(models(), st.data())
def test_every_candidate_is_valid(text, data):
    dialect, graph = parse(text)
    # If every op is needed, the sizes are searched while all their ties are still there.
    for needed in (culprits(graph, data), ops(graph)):
        checker = PlantedChecker(has(needed))
        searched(dialect, graph, checker)
        for candidate in checker.seen:
            assert_valid(dialect, candidate)


@settings(max_examples=12)
@given(models(), st.data())
def test_the_key_falls_with_each_step(text, data):
    dialect, graph = parse(text)
    history = searched(dialect, graph, PlantedChecker(has(culprits(graph, data))))
    assert all(later.sort_key < earlier.sort_key for earlier, later in itertools.pairwise(history))


@settings(max_examples=15)
@given(models(most_nodes=14), st.data())
def test_no_single_node_can_go_from_the_result(text, data):
    dialect, graph = parse(text)
    last = data.draw(st.sampled_from(graph.keys[::-1]))
    first = data.draw(st.sampled_from(sorted(graph.around([last], up=len(graph.nodes)))))

    def fault(candidate):
        return last in candidate.by_key and first in candidate.around([last], up=len(candidate.nodes))

    result = searched(dialect, graph, PlantedChecker(fault))[-1]
    assert fault(result) and not result.holds_users_values
    for key in result.keys:
        smaller = [cut_out(dialect, result, [key]), *bypassed(dialect, result, [key])]
        assert not any(fault(candidate) for candidate in smaller if candidate)


@settings(max_examples=6)
@given(models(), st.data())
def test_the_number_of_jobs_does_not_change_a_step(tmp_path_factory, text, data):
    needed = Counter(culprits(parse(text)[1], data).split())
    slow = replace(FAILS, timings={"compile": 10.0})  # slow enough to be rehearsed

    def steps(jobs, failure):
        def answer(model):
            return failure if needed <= Counter(node.op_type for node in model.graph.node) else PASSES

        checker = real_checker(tmp_path_factory.mktemp("store"), answer, jobs)
        try:
            return [(graph.keys, graph.sort_key) for graph in searched(*parse(text), checker, failure)]
        finally:
            checker.close()

    assert steps(1, FAILS) == steps(4, FAILS) == steps(4, slow)


def test_nodes_are_removed_again_once_a_detail_has_changed():
    def fault(graph):
        return has("Sin")(graph) and (has("Cos")(graph) or not graph.holds_users_values)

    assert ops(searched(*parse(chain("Sin Cos")), PlantedChecker(fault))[-1]) == "Sin"
