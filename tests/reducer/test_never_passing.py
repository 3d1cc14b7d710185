"""However a reduction ends, its folder holds a model that fails, or none. A stand-in compiler gives the verdicts."""

import math
import re
from types import SimpleNamespace

import pytest
from support import Planted, ops_of, reduce_planted, write_onnx, write_torch

from nnrepro.core.errors import InputError
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict
from nnrepro.reducer.oracle.journal import LOG_CHARACTERS

CHAIN = "g (float[2] x) => (float[2] y) { a = Abs(x) b = Sin(a) c = Tanh(b) d = Cos(c) y = Exp(d) }"
PASS = Verdict(Signature(Outcome.PASS, Stage.COMPARE))


def saved(folder):
    return [path.name for path in folder.rglob("*") if path.name != ".journal"]


def has(model, op):
    return any(node.op_type == op for node in model.graph.node)


class Acting(Planted):
    """A stand-in for a compiler, whose `fault` gives the whole verdict on a case."""

    def check(self, case):
        return self.fault(case) or PASS


def error(message, log=""):
    return Verdict(Signature(Outcome.ERROR, Stage.COMPILE, "Planted", message), message, log)


def test_a_budget_that_ends_before_a_rewritten_model_fails_saves_nothing_and_resumes(judge, tmp_path):
    planted = Planted(judge, lambda model: any("b" in node.output for node in model.graph.node) and "it breaks")
    path = write_onnx(tmp_path, CHAIN)
    with pytest.raises(InputError, match="--budget ran out"):
        reduce_planted(judge, path, planted, tmp_path / "out", budget=1e-9)
    assert not saved(tmp_path / "out") and (tmp_path / "out/.journal").exists()
    assert reduce_planted(judge, path, planted, tmp_path / "out", resume=True).verified


def test_a_budget_that_ends_at_once_still_saves_a_whole_model_that_fails(judge, tmp_path):
    path = write_onnx(tmp_path, CHAIN)
    result = reduce_planted(judge, path, lambda model: has(model, "Sin") and "it breaks", tmp_path / "out", budget=1e-9)
    assert (result.stop_reason, result.verified, result.ops_after) == ("budget", True, 5)


@pytest.mark.parametrize("every_bug", [False, True])
def test_files_that_do_not_fail_once_written_are_withdrawn(judge, tmp_path, every_bug):
    def fault(case):
        return case.fragment.path.suffix == ".onnx" and has(case.fragment.model, "Sin") and error("it breaks")

    with pytest.raises(InputError, match="not once it is rewritten"):
        reduce_planted(judge, write_onnx(tmp_path, CHAIN), Acting(judge, fault), tmp_path / "out", every_bug=every_bug)
    assert not (tmp_path / "out").exists()


def test_all_leaves_out_a_later_bug_whose_files_pass(judge, tmp_path):
    def fault(case):
        if has(case.fragment.model, "Sin"):
            return error("first bug")
        return case.fragment.path.suffix == ".onnx" and has(case.fragment.model, "Cos") and error("second bug")

    results = reduce_planted(judge, write_onnx(tmp_path, CHAIN), Acting(judge, fault), tmp_path / "out", every_bug=True)
    assert [result.message for result in results] == ["first bug"] and not (tmp_path / "out/bug-2").exists()


def test_a_submodule_that_passes_is_not_saved(judge, tmp_path):
    path = write_torch(tmp_path, "def forward(self, x): return x.sin()")
    with pytest.raises(InputError, match="recorded inputs"):
        reduce_planted(judge, path, lambda checked: checked == path and "it breaks", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ending", [KeyboardInterrupt, InputError])
def test_a_model_that_was_only_taken_to_hang_is_not_saved(judge, tmp_path, monkeypatch, ending):
    def fault(case):
        """Each op takes 70 s, so only the whole model is past the limit of 300 s."""
        limit = case.settings.seconds
        if 70 * len(case.fragment.model.graph.node) > limit:
            return Verdict(Signature(Outcome.TIMEOUT, Stage.COMPILE), timings={"compile": limit})

    def stop(ops, checks, step):
        if ops < 5 and ending is KeyboardInterrupt:
            raise KeyboardInterrupt
        if ops < 5:
            monkeypatch.setattr("nnrepro.reducer.oracle.problem.time", SimpleNamespace(monotonic=lambda: math.inf))

    with pytest.raises(ending):
        reduce_planted(
            judge, write_onnx(tmp_path, CHAIN), Acting(judge, fault), tmp_path / "out", budget=1e5, progress=stop
        )
    assert not saved(tmp_path / "out")


def test_match_finds_the_start_of_a_long_log_in_a_cached_verdict_too(judge, tmp_path):
    def fault(case):
        return has(case.fragment.model, "Sin") and error("it breaks", "the needle" + "." * 2 * LOG_CHARACTERS)

    path, plan = write_onnx(tmp_path, CHAIN), {"match": re.compile("needle")}
    fresh = reduce_planted(judge, path, Acting(judge, fault), tmp_path / "out", **plan)
    cached = reduce_planted(judge, path, Acting(judge, pytest.fail), tmp_path / "out", resume=True, **plan)
    assert ops_of(tmp_path / "out/model.onnx") == ["Sin"] and fresh.verified and cached.verified
