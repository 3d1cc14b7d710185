import contextlib
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from in_process import cli
from support import RELU, STAND_IN, nnrepro, ops_of, write_onnx, write_torch

from nnrepro.core.settings import Settings
from nnrepro.entries.entry import find_entry, load_entry
from nnrepro.forms import form
from nnrepro.forms.onnx.dialect.dialect import forms
from nnrepro.forms.onnx.vocabulary import OnnxVocabulary
from nnrepro.forms.torch.dialect import capture
from nnrepro.hosts.registry import parse_compiler
from nnrepro.hunt.hazards import hazard
from nnrepro.hunt.hunting import Hunt
from nnrepro.hunt.neighbours import nearest, neighbours
from nnrepro.hunt.seeds import load_seed
from nnrepro.hunt.vocabulary import Choices, Unfit
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file
from nnrepro.reducer.ir.dialect import GraphRequest
from nnrepro.reducer.ir.store import Store

SIN = "g (float[2,3] x) => (float[2,3] y) { r = Relu(x) s = Sin(r) y = Neg(s) }"
FIXED = """format = 1
title = "t"

[[failures]]
compiler = "{}"
releases = "<1.0"
outcome = "mismatch"
signature = "mismatch at compare"
evidence = "measured"
measured_on = ["0.9"]
"""


def entry_at(folder, body, record='format = 1\ntitle = "t"\n'):
    folder.mkdir(parents=True)
    write_onnx(folder, body)
    (folder / "entry.toml").write_text(record)
    return load_entry(folder)


@pytest.mark.parametrize(
    ("dtype", "values", "nodes", "reason"),
    [
        ("float", [0.3, 1.7], "y = Floor(x)", None),
        ("float", [0.3, 1.7], "s = Div(x, x) y = Floor(s)", "a tie"),
        ("float", [0.3, 2.5], "y = Round(x)", "a tie"),
        ("float", [-0.3, -1.7], "r = Relu(x) y = Hardmax(r)", "a tie"),
        ("float", [0.3, 1.7], "c = Less(x, x) y = Where(c, x, x)", "a tie"),
        ("float", [0.3, 90], "y = Exp(x)", "overflow"),
        ("float", [-0.3, 1.7], "y = Sqrt(x)", "overflow"),
        ("int8", [100, 3], "y = Add(x, x)", "overflow"),
        ("int8", [100, 3], "y = Max(x, x)", None),
        ("int32", [40000, 3], "y = Mul(x, x)", "overflow"),
        ("float", [-1.5, 1.7], "c = Cast<to = 2>(x) y = Cast<to = 1>(c)", "undefined behaviour"),
        ("float", [1e-4, 1.7], "y = Reciprocal(x)", "an ill-conditioned input"),
        ("float", [1.3, 1.3], "y = LayerNormalization(x, x)", "an ill-conditioned input"),
        ("int64", [1, 1], "y = ScatterElements(x, x, x)", "undefined behaviour"),
    ],
)
def test_what_a_compiler_may_rightly_differ_on_is_a_hazard(judge, tmp_path, dtype, values, nodes, reason):
    path = write_onnx(tmp_path, f"g ({dtype}[2] x) => ({dtype}[2] y) {{ {nodes} }}")
    fragment = load_file(path, inputs={"x": np.array(values, dtype.replace("float", "float32"))})
    dialect, graph = next(forms(fragment, judge.references, Store(tmp_path)))
    assert hazard(graph, dialect.trace(graph), form("onnx").describe) == reason


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x[1:] = x[:-1].clone(); return x", None),
        ("x[:, 1:] = x[:, :-1]; return x", "undefined behaviour"),
        ("return x.relu().argmax(1)", "a tie"),
        ("return x.relu() > 0", "a tie"),
        ("return x.clamp(-1, 1).remainder(1)", "a tie"),
    ],
)
def test_hazards_of_pytorch(tmp_path, line, reason):
    dialect, graph = next(capture.forms(load_file(write_torch(tmp_path, f"def forward(self, x): {line}")), print))
    assert hazard(graph, dialect.trace(graph), form("torch").describe) == reason


@pytest.mark.parametrize(
    ("names", "compiler", "count"),
    [
        (["ort_pad_maxpool_zeros", "tvm_layernorm_broadcast_scale"], f"{STAND_IN}:fault=no-device", 24),
        (["tvm_fx_dead_copy", "jit_freeze_linear_bn_axis"], "torchscript", 12),
    ],
)
@pytest.mark.slow
def test_neighbours_are_valid_varied_and_the_same_for_a_seed(judge, tmp_path, names, compiler, count):
    store = Store(tmp_path)
    seeds = [load_seed(find_entry(name, []), GraphRequest(judge.references, store)) for name in names]

    def drawn(seed):
        found = list(itertools.islice(neighbours(seeds, seeds, seed, False, lambda: True), count))
        written = [one.seed.dialect.write(one.graph, tmp_path / f"n{seed}_{i}", store) for i, one in enumerate(found)]
        return found, written, [fragment.path.read_bytes() for fragment in written]

    found, written, files = drawn(1)
    assert len(set(files)) > 0.9 * count and len({step.change for one in found for step in one.steps}) >= 5
    assert files == drawn(1)[2] != drawn(2)[2]
    assert "invalid" not in {judge.check(Case(fragment, parse_compiler(compiler))).outcome for fragment in written}


def test_a_failing_neighbour_loses_the_changes_that_it_does_not_need(judge, tmp_path):
    seeds = [load_seed(entry_at(tmp_path / "start", SIN), GraphRequest(judge.references, Store(tmp_path)))]
    far = next(one for one in neighbours(seeds, seeds, 0, False, lambda: True) if len(one.steps) > 3)
    assert nearest(far, lambda fewer: far.steps[0] in fewer.steps).steps == far.steps[:1]
    assert nearest(far, lambda fewer: False) is far


@pytest.mark.parametrize(("opset", "wraps"), [(18, False), (19, True)])
def test_a_value_of_a_later_opset_is_not_drawn(opset, wraps):
    modes = set()
    for seed in range(40):
        with contextlib.suppress(Unfit):
            node = OnnxVocabulary(opset).node(Choices(seed), "Pad", "x", np.ones(4), "y")
            modes.add(node.call.proto.attribute[0].s)
    assert b"edge" in modes and (b"wrap" in modes) == wraps


def hunted(judge, entries, output):
    output.mkdir()
    with Hunt(parse_compiler(f"{STAND_IN}:fault=wrong"), judge, Settings()) as hunt:
        seeds = hunt.learn(entries)
        found = [hunt.new_bug(*suspect, output) for suspect in hunt.failing(seeds, seeds, 12)]
    return [result for result in found if result], hunt.tally


def test_a_planted_bug_is_written_once_and_not_again_once_it_is_known(judge, tmp_path):
    start = entry_at(tmp_path / "corpus/start", SIN)
    (result,), tally = hunted(judge, [start], tmp_path / "first")
    assert ops_of(result.folder / "model.onnx") == ["Sin"] and result.verified and tally["known"] > 5
    found, tally = hunted(judge, [start, load_entry(result.folder)], tmp_path / "second")
    assert not found and tally["known"] > 5 and not list((tmp_path / "second").iterdir())


def test_hunt_ends_by_itself_and_leaves_nothing_where_the_user_is(tmp_path, monkeypatch):
    entries = [entry_at(tmp_path / "start", SIN)]
    monkeypatch.setattr("nnrepro.commands.hunting.starting_entries", lambda corpora: entries)
    # The hunt's clock goes on by a second each time that it is read, so the machine's speed decides nothing.
    monkeypatch.setattr("nnrepro.hunt.hunting.time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr("nnrepro.cli.hunt.time", SimpleNamespace(monotonic=lambda: 0))
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    done = cli("hunt", "-c", STAND_IN, "--budget", "20", "-j", "1", "-o", "out", "--json")
    assert done.returncode == 0, done.stderr
    assert 0 < sum(json.loads(done.stdout)["neighbours"].values()) < 20
    assert list(here.rglob("*")) == [here / "out"]


@pytest.mark.slow
def test_neighbours_show_a_fix_that_covers_only_the_reported_shape(tmp_path):
    runner = tmp_path / "half_fixed.py"
    only_that_shape = 'b"\\x03Sin" in file.read() and [a.shape for a in inputs.values()] != [(2, 3)]'
    runner.write_text(STAND_IN.read_text().replace('b"\\x03Sin" in file.read()', only_that_shape))
    entry_at(tmp_path / "corpus/half", SIN, FIXED.format("stand-in:fault=wrong"))
    entry_at(tmp_path / "corpus/never_failed", RELU)
    command = ["run", "--corpus", "corpus", "-c", f"{runner}:fault=wrong", "--neighbours", "10"]
    done = nnrepro(*command, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert "half is fixed, but its neighbours are not" in done.stdout and "1 failed, 2 passed" in done.stdout
    runner.write_text(STAND_IN.read_text().replace('b"\\x03Sin" in file.read()', "False"))
    assert "3 passed" in nnrepro(*command, cwd=tmp_path).stdout
