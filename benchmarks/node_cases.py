"""Puts ONNX's own backend node cases through a whole reduction: `python benchmarks/node_cases.py [STEP]`.

Each case is checked on ONNX Runtime; then reduced against a stand-in fault, "its op is present", which
makes every pass and the explanation run. It prints the verdicts, and any internal error. STEP takes
every n-th case.
"""

import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from nnrepro.errors import InputError, NoVerdict
from nnrepro.loading import load_file
from nnrepro.onnx_files import all_nodes
from nnrepro.reducer.plan import Plan
from nnrepro.reducer.reduction import reduce_model
from nnrepro.runners.judge import Judge
from nnrepro.runners.registry import parse_compiler
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

COMPILER = parse_compiler("onnxruntime")


class Present(Judge):
    op = ""

    def check(self, fragment, subject, settings):
        fails = any(node.op_type == self.op for node in all_nodes(fragment.model))
        return Verdict(Signature(Outcome.ERROR if fails else Outcome.PASS, Stage.COMPILE))


def run(case, judge, present, folder):
    onnx.save(case.model, path := folder / "model.onnx")
    arrays = [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in case.data_sets[0][0]]
    are_tensors = all(isinstance(array, np.ndarray | np.generic) for array in arrays)
    names = [value.name for value in case.model.graph.input]
    fragment = load_file(path, inputs=dict(zip(names, map(np.asarray, arrays), strict=True)) if are_tensors else None)
    try:
        verdict = judge.check(fragment, COMPILER, Settings())
        if (outcome := verdict.outcome) not in (Outcome.PASS, Outcome.UNSUPPORTED):
            print(f"{case.name}: {outcome}: {one_line(verdict.message, 200)}", flush=True)
    except NoVerdict:
        outcome = "no verdict"
    if outcome is not Outcome.INVALID:
        present.op = case.model.graph.node[-1].op_type
        (result,) = reduce_model(fragment, COMPILER, present, Plan(folder / "reduced"))
        if faults := [note for note in result.notes if note.startswith("Internal error")]:
            raise RuntimeError(faults)
    return str(outcome)


def main(step=1):
    warnings.simplefilter("ignore")
    counts = Counter()
    with Judge() as judge:
        present = Present(judge.workers)
        for case in collect_testcases(None)[::step]:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    result = run(case, judge, present, Path(folder))
                except InputError as error:
                    result = "refused: " + re.sub(r"'.*?'", "_", one_line(error, 70))
                except Exception:
                    result = "internal error"
                    print(case.name, traceback.format_exc(limit=-2), flush=True)
            counts[result] += 1
    print(*(f"{count:5} {result}" for result, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
