"""`Problem` knows nothing of graphs, so these tests shrink plain lists."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_graphs import FAILS, PASSES, finished

from nnrepro.core.errors import Invalid
from nnrepro.core.verdict import invalid
from nnrepro.reducer.oracle.goal import Goal
from nnrepro.reducer.oracle.problem import OutOfBudget, Problem


@dataclass(kw_only=True)
class ListProblem(Problem[list]):
    check: Callable
    submitted: list = field(default_factory=list)

    def sort_key(self, candidate):
        return (len(candidate),)

    def submit(self, candidate, attempt=0):
        self.submitted.append(candidate)
        return finished(self.check(candidate, attempt))


class CureProblem(ListProblem):
    def accepts(self, verdict):
        return not verdict.outcome.is_failure


def problem_of(items, fails, kind=ListProblem, **rest):
    def check(candidate, attempt):
        return FAILS if fails(candidate) else PASSES

    return kind(best=list(items), verdict=FAILS, goal=Goal(FAILS), check=check, **rest)


def without(items, unwanted):
    return [[item for item in items if item != unwanted]]


def shrink(problem):
    while problem.sweep(problem.best, without):
        pass
    return problem.best


@settings(max_examples=40)
@given(st.lists(st.sets(st.integers(0, 7), min_size=1, max_size=4), min_size=1, max_size=3), st.integers(2, 5))
def test_a_list_shrinks_to_one_cause_however_far_the_search_looks_ahead(causes, ahead):
    def fails(items):
        return any(cause <= set(items) for cause in causes)

    result = shrink(problem_of(range(8), fails))
    assert fails(result) and not any(fails(set(result) - {item}) for item in result)
    assert shrink(problem_of(range(8), fails, most_ahead=lambda: ahead)) == result


def test_the_fewest_passes_to_switch_off_are_found():
    def fails(switched_off):
        return not {"fuse", "fuse again"} <= set(switched_off)

    problem = problem_of(["fold", "fuse", "inline", "fuse again"], fails, CureProblem)
    assert shrink(problem) == ["fuse", "fuse again"] and problem.verdict == PASSES


def test_an_empty_list_is_a_candidate():
    assert shrink(problem_of("ab", lambda items: True)) == []


def test_only_smaller_candidates_are_checked():
    problem = problem_of("ab", lambda items: True)
    assert not problem.offer(lambda best: [None, ["b", "a"], ["a", "b", "c"]])
    assert not problem.submitted


def test_a_sweep_goes_on_from_the_next_item_with_the_new_best():
    reported = []
    problem = problem_of("abc", lambda items: "a" in items, on_verdict=lambda *report: reported.append(report))
    assert problem.sweep("abc", without)
    assert reported == [(["b", "c"], PASSES, False), (["a", "c"], FAILS, True), (["a"], FAILS, True)]


def test_checks_start_ahead_of_time_but_the_first_in_order_wins():
    problem = problem_of("abcd", lambda items: True, most_ahead=lambda: 3)
    assert problem.offer(lambda best: [[item] for item in best])
    assert (problem.best, problem.submitted) == (["a"], [["a"], ["b"], ["c"]])


def test_an_invalid_edit_ends_only_its_own_candidates():
    def edit(items, unwanted):
        if unwanted == "a":
            raise Invalid
        return without(items, unwanted)

    problem = problem_of("ab", lambda items: True)
    assert problem.sweep("ab", edit) and problem.best == ["a"]


@pytest.mark.parametrize(
    ("runs", "counted"),
    [([PASSES, FAILS, PASSES], 2), ([PASSES, PASSES, PASSES, FAILS], 3), ([invalid("no"), FAILS], 1)],
)
def test_a_flaky_check_repeats_until_it_fails_or_is_invalid(runs, counted):
    problem = ListProblem(best=[], verdict=FAILS, goal=Goal(FAILS), check=lambda _, attempt: runs[attempt], repeats=3)
    assert problem.judged([]) == runs[counted - 1] and len(problem.submitted) == counted


def test_the_deadline_ends_the_search_and_keeps_the_best():
    problem = problem_of("ab", lambda items: True, deadline=0)
    with pytest.raises(OutOfBudget):
        shrink(problem)
    assert problem.best == ["a", "b"]
