"""Runs a seeded slice of `benchmarks/verdicts.py`, and checks that its targets can be missed."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def verdicts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("verdicts")


def test_a_seeded_slice_meets_the_targets(verdicts):
    compilers = ["onnxruntime", "openvino"]
    names = [model.name for model in verdicts.MODELS if not model.is_torch]
    pairs = verdicts.chosen(seed=0, size=10, names=names, only_on=compilers)

    trials = list(verdicts.run(pairs, seed=0, only_on=compilers, with_peers=False))

    wrong = [verdicts.describe(trial) for trial in trials if not verdicts.is_right(trial)]
    assert verdicts.shortfalls(trials) == [], wrong
    assert {trial.dtype for trial in trials} == {"float32", "float16", "bfloat16", "int8", "integers"}
    assert {trial.kind for trial in trials} == {"healthy", "gross", "subtle", "resolution"}
    assert len(verdicts.of_kind(trials, "gross", "subtle")) >= 40


@pytest.mark.parametrize(
    ("kind", "outcome", "shortfall"),
    [
        ("gross", "pass", "a gross fault passed"),
        ("subtle", "inconclusive", "under 95%"),
        ("subtle", "error", "under 95%"),
        ("healthy", "mismatch", "a healthy case failed"),
        ("healthy", "no verdict", "a healthy case failed"),
        ("healthy", "inconclusive", "over 2%"),
        ("resolution", "pass", "stated resolution"),
    ],
)
def test_each_kind_of_wrong_verdict_misses_a_target(verdicts, kind, outcome, shortfall):
    from verdict_cases.trials import Trial

    trial = Trial("case", "float32", kind, {"nnrepro": outcome}, "", None, is_promised=kind == "resolution")

    assert shortfall in verdicts.shortfalls([trial])[0]
