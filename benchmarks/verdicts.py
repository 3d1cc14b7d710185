"""Scores nnrepro's verdicts beside `numpy.allclose` and `torch._dynamo.utils.same`: `python benchmarks/verdicts.py`.

Awkward models run on real compilers, first as they are and then with planted faults. All three judges see the same
outputs. Only a `mismatch` catches a fault, so `inconclusive` is a miss. It prints each case that nnrepro got wrong,
and exits 1 if nnrepro falls short of a target.
"""

import argparse
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from verdict_cases.catalogue import MODELS, WHOLE_MODEL_FAULTS
from verdict_cases.rig import Rig
from verdict_cases.trials import trials_of, trials_of_whole_model

from nnrepro.core.text import one_line
from nnrepro.judge.judge import Judge

LEAST_CAUGHT = 0.95
MOST_INCONCLUSIVE = 0.02
FAULTS = ("gross", "subtle")


def chosen(seed, size=None, names=None, only_on=None):
    """Return pairs of a model and a dtype: all of them, or a seeded slice in which the dtypes take turns."""
    pairs = [(model, dtype) for model in MODELS for dtype in model.dtypes if not names or model.name in names]
    if only_on:
        pairs = [(model, dtype) for model, dtype in pairs if set(model.compilers(dtype)) & set(only_on)]
    if size is None:
        return pairs
    random.Random(seed).shuffle(pairs)
    seen, turns = Counter(), []
    for _, dtype in pairs:
        turns.append(seen[dtype])
        seen[dtype] += 1
    return [pairs[index] for index in sorted(range(len(pairs)), key=turns.__getitem__)[:size]]


def run(pairs, seed, only_on=None, with_peers=True):
    with Judge(Rig()) as judge, tempfile.TemporaryDirectory() as folder:
        for model, dtype in pairs:
            yield from trials_of(judge, model, dtype, seed, Path(folder), only_on, with_peers)


def run_whole_models(models):
    with Judge(Rig()) as judge, tempfile.TemporaryDirectory() as folder:
        for name, faults in WHOLE_MODEL_FAULTS.items():
            yield from trials_of_whole_model(judge, models / f"{name}.onnx", faults, Path(folder))


def is_right(trial):
    return trial.outcomes["nnrepro"] == ("pass" if trial.kind == "healthy" else "mismatch")


def count(trials, judge, *outcomes):
    return sum(trial.outcomes.get(judge) in outcomes for trial in trials)


def of_kind(trials, *kinds):
    return [trial for trial in trials if trial.kind in kinds]


def shortfalls(trials):
    """List the targets that nnrepro misses."""
    healthy, faults = of_kind(trials, "healthy"), of_kind(trials, *FAULTS)
    missed = []
    if count(of_kind(trials, "gross"), "nnrepro", "pass"):
        missed.append("a gross fault passed")
    if count(faults, "nnrepro", "mismatch") < LEAST_CAUGHT * len(faults):
        missed.append(f"under {LEAST_CAUGHT:.0%} of the faults were caught")
    if count(healthy, "nnrepro", "pass", "inconclusive") < len(healthy):
        missed.append("a healthy case failed, or had no verdict")
    if count(healthy, "nnrepro", "inconclusive") > MOST_INCONCLUSIVE * len(healthy):
        missed.append(f"over {MOST_INCONCLUSIVE:.0%} of the healthy cases were inconclusive")
    if any(trial.is_promised and not is_right(trial) for trial in trials):
        missed.append("a factor that is larger than the stated resolution was missed")
    return missed


def print_scores(trials):
    healthy, faults = of_kind(trials, "healthy"), of_kind(trials, *FAULTS)
    rows = [("Faults caught", faults, "mismatch")]
    for dtype in sorted({trial.dtype for trial in faults}):
        rows.append((f"... in {dtype}", [trial for trial in faults if trial.dtype == dtype], "mismatch"))
    rows += [
        ("... inside a kernel", [trial for trial in faults if "@" in trial.name], "mismatch"),
        ("Gross faults passed", of_kind(trials, "gross"), "pass"),
        ("False alarms", healthy, "mismatch"),
        ("Healthy, but inconclusive", healthy, "inconclusive"),
    ]
    judges = list(dict.fromkeys(judge for trial in trials for judge in trial.outcomes))
    print(f"\n| | Cases | {' | '.join(judges)} |\n|---|---|{'---|' * len(judges)}")
    for title, cases, outcome in rows:
        print(f"| {title} | {len(cases)} | {' | '.join(str(count(cases, judge, outcome)) for judge in judges)} |")
    promised = [trial for trial in trials if trial.is_promised]
    print(f"\nFactors past the stated resolution: {count(promised, 'nnrepro', 'mismatch')} of {len(promised)} caught")
    compilers = Counter(trial.name.split()[-1] for trial in healthy)
    print("Healthy cases:", ", ".join(f"{cases} on {compiler}" for compiler, cases in compilers.most_common()))


def describe(trial):
    outcomes = ", ".join(f"{judge} {outcome}" for judge, outcome in trial.outcomes.items())
    resolution = "" if trial.resolution is None else f"; resolution {trial.resolution:.2g}"
    mark = "right" if is_right(trial) else "WRONG"
    return f"{mark} [{trial.kind}] {trial.name}: {outcomes}{resolution}; {one_line(trial.message, 200)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the values, the faults drawn and the slice")
    parser.add_argument("--slice", type=int, metavar="N", help="run only N pairs of a model and a dtype")
    parser.add_argument("--only", nargs="+", metavar="MODEL", choices=[model.name for model in MODELS])
    parser.add_argument("--on", nargs="+", metavar="COMPILER", help="leave out the other compilers")
    parser.add_argument("--no-peers", action="store_true", help="score nnrepro alone")
    parser.add_argument("--verbose", action="store_true", help="print the cases that nnrepro got right too")
    whole = "run FOLDER/resnext.onnx (ResNeXt-50) and FOLDER/minilm.onnx in float16, in place of the small models"
    parser.add_argument("--whole-models", type=Path, metavar="FOLDER", help=whole)
    flags = parser.parse_args()

    warnings.simplefilter("ignore")
    if flags.whole_models:
        coming = run_whole_models(flags.whole_models)
    else:
        coming = run(chosen(flags.seed, flags.slice, flags.only, flags.on), flags.seed, flags.on, not flags.no_peers)
    trials = []
    for trial in coming:
        trials.append(trial)
        if flags.verbose or not is_right(trial):
            print(describe(trial), flush=True)
    if not trials:
        parser.error("these flags leave no case to run")
    print_scores(trials)
    missed = shortfalls(trials)
    if missed:
        sys.exit("Short of the targets: " + "; ".join(missed))


if __name__ == "__main__":
    main()
