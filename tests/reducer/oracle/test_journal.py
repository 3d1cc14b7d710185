import io
from dataclasses import replace

import pytest
from small_graphs import FAILS, PASSES, mismatch, verdict_of

from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome
from nnrepro.reducer.oracle.journal import LOG_CHARACTERS, Journal

LIMITS = Settings(timeout=10, memory=1 << 30)


def test_verdicts_and_their_count_are_on_disk_at_once(tmp_path):
    wrong = mismatch("shape", excess=float("inf"), timings={"run": 0.5})
    with (tmp_path / "journal").open("a+b") as file:
        journal = Journal(file)
        journal.add("a#0", LIMITS, wrong, spent=True)
        journal.add("b#0", LIMITS, PASSES, spent=False)
        again = Journal(io.BytesIO((tmp_path / "journal").read_bytes()))
    assert [again.find(key, LIMITS) for key in ("a#0", "b#0", "c#0")] == [wrong, PASSES, None]
    assert journal.checks == again.checks == 1


def test_a_line_cut_short_loses_only_itself():
    file = io.BytesIO()
    journal = Journal(file)
    for key in ("before#0", "cut#0"):
        journal.add(key, LIMITS, FAILS, spent=True)
    file = io.BytesIO(file.getvalue()[:-20])
    Journal(file).add("after#0", LIMITS, FAILS, spent=True)
    again = Journal(io.BytesIO(file.getvalue()))
    assert [again.find(key, LIMITS) for key in ("before#0", "cut#0", "after#0")] == [FAILS, None, FAILS]


@pytest.mark.parametrize(
    ("outcome", "higher"), [(Outcome.TIMEOUT, {"timeout": 11}), (Outcome.MEMORY, {"memory": 2 << 30})]
)
def test_going_past_a_limit_says_nothing_about_a_higher_one(outcome, higher):
    journal = Journal(io.BytesIO())
    journal.add("limit#0", LIMITS, verdict_of(outcome), spent=True)
    journal.add("error#0", LIMITS, FAILS, spent=True)
    assert journal.find("limit#0", LIMITS).outcome is outcome
    assert journal.find("limit#0", replace(LIMITS, **higher)) is None
    assert journal.find("error#0", replace(LIMITS, **higher)) == FAILS


def test_only_the_end_of_a_failures_log_is_kept():
    journal = Journal(io.BytesIO())
    end = "e" * LOG_CHARACTERS
    journal.add("fails#0", LIMITS, replace(FAILS, log="start" + end), spent=True)
    journal.add("passes#0", LIMITS, replace(PASSES, log="chatter"), spent=True)
    assert (journal.find("fails#0", LIMITS).log, journal.find("passes#0", LIMITS).log) == (end, "")
