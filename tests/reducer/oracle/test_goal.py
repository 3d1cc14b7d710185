import itertools
import re
from dataclasses import replace

import pytest
from small_graphs import FAILS, PASSES, mismatch, verdict_of

from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict
from nnrepro.reducer.oracle.goal import Goal


def changed(verdict, **changes):
    return replace(verdict, signature=replace(verdict.signature, **changes))


def refusing(*operators):
    return Verdict(Signature(Outcome.UNSUPPORTED, Stage.IMPORT, operators=operators))


@pytest.mark.parametrize(
    "change", [{"outcome": Outcome.CRASH}, {"stage": Stage.RUN}, {"kind": "K"}, {"frame": "f"}, {"message": "other"}]
)
def test_an_error_has_to_keep_each_part_of_its_signature(change):
    assert Goal(FAILS).matches(FAILS)
    assert not Goal(FAILS).matches(changed(FAILS, **change))


def test_the_users_names_may_go_from_a_message():
    named = changed(FAILS, message="it breaks encoder")
    assert Goal(named, names={"encoder"}).matches(FAILS)
    assert not Goal(named).matches(FAILS)


def test_a_pattern_replaces_the_signature_but_needs_a_failure():
    goal = Goal(FAILS, pattern=re.compile("bad layout"))
    assert goal.matches(verdict_of(Outcome.CRASH, log="a bad layout"))
    assert not goal.matches(FAILS)
    assert not goal.matches(replace(PASSES, log="a bad layout"))


def test_a_refusal_follows_its_first_operator():
    goal = Goal(refusing("Sin", "Cos"))
    assert goal.matches(refusing("Abs", "Sin"))
    assert not goal.matches(refusing("Cos"))


def test_a_timeout_has_to_keep_only_its_stage():
    goal = Goal(verdict_of(Outcome.TIMEOUT, "in one place"))
    assert goal.matches(verdict_of(Outcome.TIMEOUT, "elsewhere"))
    assert not goal.matches(verdict_of(Outcome.TIMEOUT, "in one place", Stage.RUN))


@pytest.mark.parametrize(("original", "least"), [(1000, 10), (6, 3)])
def test_wrong_values_may_not_fade_into_rounding(original, least):
    goal = Goal(mismatch(excess=original))
    assert goal.matches(mismatch(excess=least))
    assert not goal.matches(mismatch(excess=least * 0.99))


def test_a_mismatch_may_not_become_disputed():
    assert not Goal(mismatch()).matches(mismatch(disputed=True))
    assert Goal(mismatch(disputed=True)).matches(mismatch(disputed=True))


def test_each_kind_of_mismatch_is_a_bug_of_its_own():
    for wanted, seen in itertools.product(["structure", "shape", "dtype", "values", "non-finite"], repeat=2):
        assert Goal(mismatch(wanted)).matches(mismatch(seen)) == (wanted == seen)


@pytest.mark.parametrize("kind", ["values", "non-finite"])
def test_a_nan_that_an_edit_made_is_not_the_bug(kind):
    with_nan = mismatch(kind, reference_is_finite=False)
    assert not Goal(mismatch(kind)).matches(with_nan)
    assert Goal(with_nan).matches(with_nan)


def test_a_reworded_error_shares_its_place_and_most_words():
    goal = Goal(changed(FAILS, message="the graph called mine has no layout"))
    reworded = changed(FAILS, message="the graph called main has no layout")
    assert goal.is_reworded(reworded)
    assert not goal.is_reworded(changed(reworded, stage=Stage.RUN))
    assert not goal.is_reworded(FAILS)
