"""A corpus run records, and is green on, only what it really saw. The compiler here is a stand-in."""

import json

import numpy as np
import pytest
from support import RELU, STAND_IN, nnrepro, write_onnx, write_record

from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict
from nnrepro.entries.entry import load_entry
from nnrepro.entries.expectations import assess
from nnrepro.entries.overrides import caveat, may_be_looser, overrides
from nnrepro.entries.record import Failure, Record

OWN = Settings(timeout=15, memory=1 << 30, atol=0.1)
MEASURED = Settings()
OUTCOMES = {"pass", "error", "mismatch", "timeout", "memory"}


@pytest.mark.parametrize(
    ("own", "flags", "not_recorded"),
    [
        (OWN, {}, set()),
        (OWN, {"timeout": 15, "atol": 0.1, "rtol": 0}, set()),
        (MEASURED, {"timeout": 300}, set()),
        (OWN, {"timeout": 16}, OUTCOMES),
        (OWN, {"timeout": 1}, {"timeout"}),
        (OWN, {"memory": 2 << 30}, OUTCOMES),
        (OWN, {"memory": 1 << 20}, {"memory"}),
        (OWN, {"atol": 1000}, OUTCOMES),
        (OWN, {"atol": 0.01}, {"mismatch"}),
        (OWN, {"atol": 0.01, "rtol": 0.01}, OUTCOMES),
        (MEASURED, {"atol": 1e-9}, OUTCOMES),
        (MEASURED, {"atol": 0}, {"mismatch"}),
    ],
)
def test_which_outcomes_may_be_recorded(own, flags, not_recorded):
    changed = overrides(Settings(**flags), own)
    assert {outcome for outcome in OUTCOMES if caveat(Outcome(outcome), changed, own)} == not_recorded


@pytest.mark.parametrize(
    ("recorded", "changed", "status"),
    [
        (["mismatch"], {"atol": 1000}, "skipped"),
        (["mismatch"], {"atol": 0.01}, "fixed"),
        (["mismatch"], {"timeout": 900}, "fixed"),
        (["crash", "mismatch"], {"atol": 1000}, "skipped"),
        (["timeout"], {"timeout": 900}, "skipped"),
        (["timeout"], {"timeout": 1}, "fixed"),
        (["memory"], {"memory": 2 << 30}, "skipped"),
        (["error"], {"atol": 1000}, "fixed"),
        (["error"], {"seed": 1}, "skipped"),
    ],
)
def test_a_pass_is_no_fix_where_a_flag_can_hide_the_failure(recorded, changed, status):
    signatures = [f"{outcome} at run" for outcome in recorded]
    failure = Failure(compiler="tvm", outcome=recorded[0], signature=signatures, evidence="measured")
    passed = Verdict(Signature(Outcome.PASS, Stage.COMPARE))
    looser = may_be_looser(changed, OWN)
    assert assess(Record(title="t", failures=[failure]), "tvm", "1", False, passed, looser).status == status


def write_entry(folder, body, *failures):
    folder.mkdir(parents=True)
    write_onnx(folder, body)
    write_record(folder, failures=list(failures))
    return folder


@pytest.fixture
def run(tmp_path):
    return lambda *flags: nnrepro("run", "--corpus", "corpus", *flags, cwd=tmp_path)


def test_a_loose_tolerance_fixes_nothing(tmp_path, run):
    wrong = {"outcome": "mismatch", "signature": "mismatch at compare", "evidence": "measured"}
    failure = Failure(compiler="stand-in:fault=wrong", **wrong)
    record = write_entry(tmp_path / "corpus/bug", RELU.replace("Relu", "Sin"), failure) / "entry.toml"
    before = record.read_text()
    done = run("-c", f"{STAND_IN}:fault=wrong", "--update", "--atol", 1000, "--results", "r.json")
    assert done.returncode == 0 and "fixed" not in done.stdout and record.read_text() == before
    assert "not recorded: 1 check, because --atol may be looser" in done.stdout
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (result["reason"], result["overrides"]) == ("--atol may be hiding its recorded mismatch", {"atol": 1000})


def test_a_seed_keeps_only_generated_inputs_out_of_the_records(tmp_path, run):
    generated, stored = (write_entry(tmp_path / "corpus" / name, RELU) for name in ("generated", "stored"))
    np.savez(stored / "inputs.npz", x=np.ones(2, "f4"))
    assert run("-c", STAND_IN, "--update", "--seed", 1).returncode == 0
    assert load_entry(stored).record.passes and not load_entry(generated).record.passes


@pytest.mark.slow
def test_a_run_without_any_verdict_is_red_but_one_of_refusals_is_not(tmp_path, run):
    write_entry(tmp_path / "corpus/random", RELU.replace("Relu", "RandomNormalLike"))
    done = run("-c", STAND_IN, "-n", 1)
    assert done.returncode == 1 and "FAILED: no check got a verdict" in done.stdout
    write_entry(tmp_path / "corpus/refused", RELU.replace("Relu", "Sin"))
    done = run("-c", f"{STAND_IN}:fault=unsupported")
    assert done.returncode == 0 and "2 skipped" in done.stdout


def test_results_that_cannot_be_written_at_the_end_do_not_cost_the_update(tmp_path, run):
    entry = write_entry(tmp_path / "corpus/fine", RELU)
    done = run("-c", STAND_IN, "--update", "--results", "r" * 254)  # the name of its temporary file is too long
    assert done.returncode == 1 and "could not be written" in done.stdout and "Traceback" not in done.stderr
    assert load_entry(entry).record.passes
