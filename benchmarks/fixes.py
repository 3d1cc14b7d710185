"""Buries failing ONNX entries in a network, at other sizes, and asks `fix` to cure them and `check` to recognise them.

    python benchmarks/fixes.py ROWS.json [COMPILER [PATTERN ...]] [--every N] [--start N] [--only-known]

The entry's dimensions grow where it still fails then. Its float inputs and outputs each get an op beside them, and a
network of ten ops runs alongside. `fix` runs with the corpus and without it, and each fixed model is compared with
the original on ONNX Runtime, on new inputs. Finished rows are kept in ROWS.json, and are not run again.
"""

import argparse
import fnmatch
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import onnxruntime
from onnx import compose, helper, numpy_helper
from tabulate import tabulate

from nnrepro.core.errors import InputError, Invalid, NoVerdict
from nnrepro.core.files import write_npz
from nnrepro.entries.entry import BUILT_IN, entry_folders, load_entry
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.judge.remembering import RememberingJudge
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.pieces import check_closely
from nnrepro.reducer.fix.fixing import FixPlan, fix_model
from nnrepro.reducer.fix.known import recognised
from nnrepro.reducer.ir.dialect import GraphRequest
from nnrepro.reducer.ir.shapes import Solver
from nnrepro.reducer.ir.store import Store
from nnrepro.reducer.oracle.goal import Goal

MOST_GROWTHS = 3
SECONDS = 90
FLOAT = onnx.TensorProto.FLOAT


def grown(dialect, graph):
    """Return the graph with one more dimension of an input doubled each time, the largest graph first."""
    graphs = []
    for knob, size in reversed(Solver(dialect, graph).sizes.items()):
        if knob.kind == "dim" and graph.sources[knob.owner].is_input and 0 < size < 1000 and knob.place:
            graph = Solver(dialect, graph).solve({knob: 2 * size + size % 2}) or graph
            graphs += [graph] if graph not in graphs else []
    return graphs[::-1][:MOST_GROWTHS]


def buried(fragment, path):
    """Write the model with an Add before each float input, a Mul after each float output, and a network beside it."""
    rng, model = np.random.RandomState(0), compose.add_prefix(fragment.model, "case/")
    graph, before, after = model.graph, [], []
    inputs = {f"case/{name}": array for name, array in fragment.inputs.items()}

    def constant(array):
        graph.initializer.append(numpy_helper.from_array(array, f"host/w{len(graph.initializer)}"))
        return graph.initializer[-1].name

    for port in graph.input:
        if port.type.tensor_type.elem_type == FLOAT and (array := inputs.get(port.name)) is not None:
            shift = rng.uniform(-0.01, 0.01, array.shape[-1:]).astype(np.float32)
            before.append(helper.make_node("Add", [f"{port.name}/in", constant(shift)], [port.name]))
            port.name += "/in"
            inputs[port.name] = inputs.pop(before[-1].output[0])
    for port in graph.output:
        if port.type.tensor_type.elem_type == FLOAT:
            after.append(helper.make_node("Mul", [port.name, constant(np.float32(-1))], [f"{port.name}/out"]))
            port.name += "/out"
    inputs["image"], x = rng.standard_normal((1, 8, 8, 8)).astype(np.float32), "image"
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1], "group": 1}
    for layer in range(5):
        weight = constant(rng.normal(0, 0.15, (8, 8, 3, 3)).astype(np.float32))
        nodes = before if layer < 3 else after
        nodes += [helper.make_node("Conv", [x, weight], [f"host/c{layer}"], **window)]
        nodes += [helper.make_node("Relu", [f"host/c{layer}"], [x := f"host/r{layer}"])]
    graph.input.append(helper.make_tensor_value_info("image", FLOAT, [1, 8, 8, 8]))
    graph.output.append(helper.make_tensor_value_info(x, FLOAT, [1, 8, 8, 8]))
    nodes = [*before, *graph.node, *after]
    graph.ClearField("node")
    graph.node.extend(nodes)
    onnx.save(model, path)
    write_npz(path.with_suffix(".npz"), inputs)
    return load_file(path)


def computes_the_same(original, fixed):
    options, rng = onnxruntime.SessionOptions(), np.random.RandomState(1)
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    inputs = {name: rng.permutation(x.ravel()).reshape(x.shape) for name, x in original.inputs.items()}
    inputs |= {name: x for name, x in original.inputs.items() if x.dtype.kind != "f"}
    try:
        wanted = onnxruntime.InferenceSession(original.path, options).run(None, inputs)
    except Exception:  # ONNX Runtime refuses a few entries
        wanted = onnx.reference.ReferenceEvaluator(original.model).run(None, inputs)
    got = onnxruntime.InferenceSession(fixed, options).run(None, inputs)
    return all(
        one.shape == other.shape and np.allclose(one, other, rtol=1e-3, atol=1e-4, equal_nan=True)
        for one, other in zip(wanted, got, strict=True)
    )


def failing_case(entry, compiler, judge, folder):
    """Return the buried entry at the largest size at which it fails as the entry does.

    At the entry's own size another error counts too. `fix` has to cure that, but it is not to be recognised.
    """
    fragment, store = entry.fragment(), Store(folder)
    mender = fragment.form.mender(fragment, GraphRequest(judge.references, store))
    for graph in [*grown(mender.dialect, mender.graph), mender.graph]:
        try:
            model = buried(mender.dialect.write(graph, folder / "own", store), folder / "buried.onnx")
            case = Case(model, compiler, entry.settings)
            verdict = check_closely(judge, case)
        except (Invalid, InputError, NoVerdict):
            continue
        failure = entry.record.failures[0]
        if failure.has_signature(str(verdict.signature)) or (Goal(verdict).names_its_cause and graph is mender.graph):
            return case, verdict, graph is not mender.graph
    return None


def fixed(case, judge, folder, uses_corpus):
    result = fix_model(case, judge, FixPlan(folder, budget=SECONDS, uses_corpus=uses_corpus))
    return {
        "outcome": str(result.outcome),
        "same": not result.changes or computes_the_same(case.fragment, folder / "model.onnx"),
        "checks": result.checks,
        "cure": [line for change in result.changes for line in change.cure],
    }


def measure(entry, compiler, judge, only_known):
    with tempfile.TemporaryDirectory() as scratch:
        found = failing_case(entry, compiler, judge, Path(scratch))
        if found is None:
            return {"fails": False}
        case, verdict, is_resized = found
        row = {"fails": True, "resized": is_resized, "known": [one.name for one in recognised(judge, case, verdict)]}
        row["as itself"] = entry.record.failures[0].has_signature(str(verdict.signature))
        for key in () if only_known else ("with corpus", "rules alone"):
            row[key] = fixed(case, judge, Path(scratch, key), uses_corpus=key == "with corpus")
        return row


def counts(rows):
    """`rows` maps the names of one compiler's entries to their rows."""
    failing = {name: row for name, row in rows.items() if row["fails"]}
    found = {
        "fail": len(failing),
        "resized": sum(row["resized"] for row in failing.values()),
        "as itself": sum(row["as itself"] for row in failing.values()),
        "recognised": sum(row["known"] == [name] for name, row in failing.items()),
        "taken for another": sum(row["known"] not in ([], [name]) for name, row in failing.items()),
        "given to fix": sum("with corpus" in row for row in failing.values()),
    }
    for key in ("with corpus", "rules alone"):
        outcomes = [row[key]["outcome"] for row in failing.values() if key in row]
        found[key] = f"{outcomes.count('pass')} pass, {outcomes.count('fallback')} fall back"
    results = [result for row in failing.values() for result in row.values() if isinstance(result, dict)]
    return found | {"compute something else": sum(not result["same"] for result in results)}


def entries_of(compiler, patterns):
    return [
        entry
        for entry in map(load_entry, entry_folders(BUILT_IN))
        if entry.kind() == "onnx" and [failure.compiler for failure in entry.record.failures[:1]] == [str(compiler)]
        if any(fnmatch.fnmatch(entry.name, pattern) for pattern in patterns)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("compiler", nargs="?", type=parse_compiler)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--every", type=int, default=1, help="take only every Nth entry")
    parser.add_argument("--start", type=int, default=0, help="from this one on, counted from 0")
    parser.add_argument("--only-known", action="store_true", help="leave out `fix`, which is most of the time")
    flags = parser.parse_args()
    kept = json.loads(flags.rows.read_text()) if flags.rows.exists() else {}
    with RememberingJudge(Judge()) as judge:  # the runs with and without the corpus share most of their checks
        for entry in entries_of(flags.compiler, flags.patterns)[flags.start :: flags.every]:
            rows = kept.setdefault(str(flags.compiler), {})
            row = rows.get(entry.name)
            if row is None or (row["fails"] and "with corpus" not in row and not flags.only_known):
                rows[entry.name] = measure(entry, flags.compiler, judge, flags.only_known)
                flags.rows.write_text(json.dumps(kept, indent=1))
                print(entry.name, rows[entry.name], file=sys.stderr, flush=True)
    print(tabulate([{"compiler": name, **counts(rows)} for name, rows in kept.items()], "keys", "github"))


if __name__ == "__main__":
    main()
