import itertools
import json

import pytest
from in_process import cli, refusal
from made_up_results import HOSTILE, result, saved

from nnrepro.core.verdict import Outcome
from nnrepro.entries.matrix import rows
from nnrepro.reports.text.changes import changes


@pytest.fixture
def diff(tmp_path):
    def run(old, new, *flags):
        return cli("diff", saved(tmp_path / "old.json", *old), saved(tmp_path / "new.json", *new), *flags)

    return run


def test_a_partial_run_is_called_out(diff):
    old, new = [result(name) for name in "abc"], [result("a")]
    warning = "WARNING: 2 of 3 checks not run or not comparable (missing from the new run: 2)"
    done = diff(old, new)
    assert done.returncode == 0 and done.stdout.splitlines()[-1].startswith(warning)
    done = diff(old, new, "--json")
    assert warning in done.stderr and len(json.loads(done.stdout)["not_comparable"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "plain", "strict"),
    [
        ([result("a")], [result("a")], 0, 0),
        ([result("a", "error")], [result("a")], 0, 0),
        ([result("a", "error")], [result("a", "error")], 0, 0),
        ([result("a", "compiled")], [result("a")], 0, 0),
        ([result("a")], [result("a", "error")], 1, 1),
        ([result("a", "compiled")], [result("a", "mismatch")], 1, 1),
        ([result("a")], [], 0, 1),
        ([], [result("a", "error")], 0, 1),
        ([result("a")], [result("a", None)], 0, 1),
        ([result("a", None)], [result("a", None)], 0, 1),
        ([result("a")], [result("a", "invalid")], 0, 1),
        ([result("a")], [result("a", "compiled")], 0, 1),
        ([result("a", "error", signature="A")], [result("a", "error", signature="B")], 0, 1),
        ([result("a", "mismatch")], [result("a", overrides={"atol": 9}, caveat="loose")], 0, 1),
        ([result("a", "timeout", overrides={"timeout": 1})], [result("a")], 0, 1),
        ([result("a")], [result("a", overrides={"atol": 9}, caveat="loose")], 0, 1),
        ([result("a")], [result("a", overrides={"timeout": 900}, caveat="loose")], 0, 0),
    ],
)
def test_what_fails_the_gate(diff, tmp_path, old, new, plain, strict):
    old, new = [*old, result("other")], [*new, result("other")]
    (tmp_path / "allow").write_text("a\n")
    flags = [[], ["--strict"], ["--strict", "--allow", tmp_path / "allow"]]
    assert [diff(old, new, *more).returncode for more in flags] == [plain, strict, 0]


def test_a_line_allows_only_what_it_names(diff, tmp_path):
    checks = [{"compiler": "tvm"}, {"compiler": "iree"}, {"compiler": "tvm", "twin": True}]
    old, new = ([result("a", outcome, **check) for check in checks] for outcome in ("pass", "error"))
    allow = tmp_path / "allow"
    allow.write_text("# accepted\n\na   tvm  # until 2.0\ngone\n", encoding="utf-8-sig", newline="\r\n")
    done = diff(old, new, "--allow", allow, "--json")
    allowed = [(c["compiler"], c["twin"]) for c in json.loads(done.stdout)["regressed"] if c["allowed"]]
    assert done.returncode == 1 and allowed == [("tvm", False)]
    assert "allows 'gone'" in done.stderr and "a tvm" not in done.stderr
    allow.write_text("a\na (twin) tvm\n")
    done = diff(old, new, "--allow", allow)
    assert done.returncode == 0 and done.stdout.count("(allowed)") == 3
    allow.write_text("a\n", encoding="utf-16")
    assert "UTF-8" in refusal("diff", tmp_path / "old.json", tmp_path / "new.json", "--allow", allow)


def test_a_changed_check_shows_both_signatures_as_text(diff):
    lines = diff([result("a", "error", signature="A")], [result("a", "error", signature=HOSTILE)]).stdout.split("\n")
    assert lines[2] == "    old: A" and lines[3].startswith("    new: </script>") and all(map(str.isprintable, lines))


def test_diff_and_report_agree_on_what_regressed():
    for before, after in itertools.product([None, *Outcome], repeat=2):
        old, new = result("a", before, "known", release="1"), result("a", after, "known", release="2")
        in_diff = [change.group for change in changes([old], [new])] == ["regressed"]
        assert in_diff == (rows([old, new])["a"]["tvm", "2"].alarm == "REGRESSED"), (before, after)
