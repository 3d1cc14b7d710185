"""How well a model works, and whether what it loses is a defect or the precision."""

import json

import numpy as np
import onnx
import pytest
from in_process import cli
from support import ROOT, ops_of, write_onnx, write_record, write_torch

from nnrepro.core.errors import InputError
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict
from nnrepro.entries.entry import load_entry
from nnrepro.entries.expectations import assess
from nnrepro.entries.record import Record
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.judge.compare import Expectation, compare
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.layers import layers_of
from nnrepro.reducer.driver.pieces import check_closely
from nnrepro.reducer.driver.plan import Plan
from nnrepro.reducer.driver.reduction import reduce_model
from nnrepro.reports.bundle.making import make_bundle
from nnrepro.runners.reference.values import Value, mean_bounds

INT8 = f"{ROOT}/tests/quantising.py"
DETECTOR = """g (float[1,4,16] x) => (float[1,16,8] y) <float stride = {200}> {
    [to_pixels] boxes = Mul(x, stride)  scores = Sigmoid(x)
    [head] joined = Concat<axis = 1>(boxes, scores)  y = Transpose<perm = [0, 2, 1]>(joined) }"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f4")


def with_weights(folder, body, x, **weights):
    path = write_onnx(folder, body)
    model = onnx.load(path)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, path)
    np.savez(path.with_suffix(".npz"), x=x)
    return path


def network(folder):
    """Only the middle convolution has 12 channels."""
    body = """g (float[1,3,24,24] x) => (float[1,8] y) {
        a = Conv(x, w1)  b = Relu(a)  [middle] c = Conv(b, w2, bias)  d = Relu(c)  e = Conv(d, w3)  f = Relu(e)
        p = GlobalAveragePool(f)  q = Flatten(p)  y = MatMul(q, w4) }"""
    weights = {"w1": normal(8, 3, 3, 3) / 4, "w2": normal(12, 8, 3, 3) / 6, "w3": normal(16, 12, 1, 1) / 3}
    bias = np.tile(np.float32([0.2, -0.25]), 6)
    return with_weights(folder, body, normal(1, 3, 24, 24), bias=bias, w4=normal(16, 8), **weights)


def verdict_on(judge, path, compiler, settings=None, **how):
    return check_closely(judge, Case(load_file(path, **how), parse_compiler(compiler), settings or Settings()))


def test_the_agreement_is_that_of_the_whole_model_under_the_users_names(tmp_path):
    body = """g (float[4,64] x) => (float[4,64] y, float[4,4] logits, int64[4,1] best) {
        y = Erf(x)  logits = Gemm<transB = 1>(x, x)  best = ArgMax<axis = 1>(x) }"""
    x = normal(4, 64)
    command = "check", with_weights(tmp_path, body, x), "-c", f"{ROOT}/tests/spoiling.py:fault=Erf"

    spoilt, scores = json.loads(cli(*command, "--json").stdout)["agreement"]

    assert (spoilt["output"], spoilt["top1"], scores["output"], scores["top1"]) == ("y", None, "logits", 1)
    assert (spoilt["cosine"], spoilt["snr_db"], spoilt["max_error"]) == pytest.approx((1, 40, 0.01), rel=1e-3)
    first, second, *_ = cli(*command).stdout.splitlines()
    assert first.startswith("mismatch") and second.startswith("agreement of y: cosine 1.000000, SNR 40.0 dB")


def test_the_agreement_is_told_before_the_rounding_is_measured(judge, tmp_path, monkeypatch):
    events, measure = [], judge.references.measure
    monkeypatch.setattr(judge, "on_agreement", lambda rows: events.append(next(iter(rows)).output))
    monkeypatch.setattr(judge.references, "measure", lambda *a, **k: events.append("measure") or measure(*a, **k))

    verdict_on(judge, write_onnx(tmp_path, "g (float[30000] x) => (float[30000] y) { y = Exp(x) }"), "onnxruntime")

    assert events == ["y", "measure"]


@pytest.mark.parametrize("options", ["", ":reports=true"])
def test_scores_that_share_the_scale_of_boxes_are_lost_at_the_concat(judge, tmp_path, options):
    verdict = verdict_on(judge, with_weights(tmp_path, DETECTOR, normal(1, 4, 16)), INT8 + options)

    assert verdict.outcome == "lossy" and verdict.agreement[0].cosine > 0.999
    assert (verdict.loss.output, verdict.loss.part, verdict.loss.fraction) == ("y", 1, pytest.approx(1))
    assert (verdict.loss.place.op, verdict.loss.place.node, verdict.loss.place.cause) == (
        "Concat",
        "head",
        "shared scale",
    )
    assert "lost at Concat (head)" in verdict.message


def test_lossy_exits_1_reduces_and_is_no_bug_to_record_or_report(judge, tmp_path):
    path = with_weights(tmp_path, DETECTOR, normal(1, 4, 16))
    checked = cli("check", path, "-c", INT8, "--json")
    assert checked.returncode == 1 and json.loads(checked.stdout)["loss"]["place"]["op"] == "Concat"
    assert verdict_on(judge, path, INT8, Settings(max_loss=2)).outcome == "pass"

    (result,) = reduce_model(Case(load_file(path), parse_compiler(INT8)), judge, Plan(tmp_path / "out"))
    assert result.verified and ops_of(tmp_path / "out/model.onnx") == ["Concat"]
    with pytest.raises(InputError, match="lossy"):
        make_bundle(load_entry(tmp_path / "out"), False, parse_compiler(INT8), Settings(), judge)
    lossy = Verdict(Signature(Outcome.LOSSY, Stage.COMPARE))
    assert assess(Record(title="t"), "quantising", "1.0", False, lossy).status == "skipped"


def test_a_call_past_the_calibrated_range_is_clipped_and_no_defect(judge, tmp_path):
    body = "g (float[4,64] x) => (float[4,64] y) { [first] a = Add(x, x)  y = Neg(a) }"
    path = with_weights(tmp_path, body, normal(4, 64))

    verdict = verdict_on(judge, path, INT8, calls=[{"x": 4 * normal(4, 64, seed=1)}])

    assert (verdict.outcome, verdict.call, verdict.loss.place.cause) == ("lossy", 2, "clipped range")


def test_an_overflow_of_float16_is_named_where_it_happens(judge, tmp_path):
    line = "def forward(self, x): return (x.tanh() * 300).square().sqrt()"
    path = write_torch(tmp_path, line, "torch.linspace(1, 2, 64).half()")

    verdict = verdict_on(judge, path, f"{ROOT}/tests/spoiling.py")

    assert (verdict.outcome, verdict.loss.place.op, verdict.loss.place.cause) == ("lossy", "pow", "float16 overflow")
    assert json.dumps(verdict.to_json(), allow_nan=False)


@pytest.mark.parametrize("options", ["", ":percentile=99.9", ":percentile=98,reports=true", ":bits=16,reports=true"])
def test_a_healthy_quantiser_raises_no_alarm_even_if_it_clips(judge, tmp_path, options):
    verdict = verdict_on(judge, network(tmp_path), INT8 + options)

    assert verdict.outcome == "pass" and verdict.agreement[0].top1 == 1
    assert ("calibrated on the first call" in verdict.notes) == ("reports" in options)


def test_16_bit_activations_are_held_to_16_bits(judge, tmp_path):
    path = with_weights(tmp_path, "g (float[4,64] x) => (float[4,64] y) { y = Add(x, x) }", normal(4, 64))
    coarse, fine = (verdict_on(judge, path, f"{INT8}:bits={bits},reports=true") for bits in (8, 16))
    assert fine.resolution < coarse.resolution / 10


@pytest.mark.parametrize("fault", ["bias", "zero-point"])
def test_a_small_bias_shows_inside_a_whole_model_in_8_bits(judge, tmp_path, fault):
    verdict = verdict_on(judge, network(tmp_path), f"{INT8}:fault={fault}")

    assert verdict.outcome == "mismatch" and "in a piece" in verdict.message and verdict.agreement[0].output == "y"


def test_the_script_of_a_bias_tests_the_mean(judge, tmp_path):
    body = "g (float[1,4,16,16] x) => (float[1,12,16,16] y) { y = Conv(x, w) }"
    with_weights(tmp_path, body, normal(1, 4, 16, 16), w=normal(12, 4, 1, 1))
    write_record(tmp_path)

    made = make_bundle(load_entry(tmp_path), False, parse_compiler(f"{INT8}:fault=zero-point"), Settings(), judge)

    assert "errors.mean" in made.files["repro.py"].decode() and "Not verified" not in made.files["issue.md"].decode()


def test_one_quantised_output_leaves_the_bounds_of_the_others_alone(judge, tmp_path):
    body = """g (float[8,64] x) => (float[8,64] y, uint8[8,64] q) <float step = {0.01}, uint8 zero = {0}> {
        y = Add(x, x)  r = Relu(x)  q = QuantizeLinear(r, step, zero) }"""
    assert verdict_on(judge, with_weights(tmp_path, body, normal(8, 64)), INT8).outcome == "pass"


def test_a_layers_own_error_is_apart_from_what_it_inherits(judge, tmp_path):
    body = "g (float[4,64] x) => (float[4,64] y) { a = Neg(x)  [spoilt] b = Erf(a)  c = Neg(b)  [sum] y = Add(c, c) }"
    case = Case(load_file(write_onnx(tmp_path, body)), parse_compiler(f"{ROOT}/tests/spoiling.py:fault=Erf"))

    layers = layers_of(judge, case, judge.check(case)).rows

    assert [(layer.op, layer.name) for layer in layers] == [
        ("Neg", "a"),
        ("Erf", "spoilt"),
        ("Neg", "c"),
        ("Add", "sum"),
    ]
    assert [layer.own.snr_db < 41 for layer in layers] == [False, True, False, False]
    assert [layer.accumulated.snr_db < 41 for layer in layers] == [False, True, True, True]


SPLITTING = """
import numpy as np
from nnrepro.runners.interface import QUANTISED, Runner, quantised

def compile_onnx(path, inputs, samples, outside):
    '''A stand-in that computes a - b as (a + b) - 2b, and calibrates that sum too.'''
    most = max((sample["a"] + sample["b"]).max() for sample in samples)
    quantised(ranges={"a": (-1, 1), "b": (-1, 1), "y": (-2, 2)})

    def run(inputs):
        total = inputs["a"] + inputs["b"]
        return [np.where(total > most, most if outside == "clip" else -most, total) - 2 * inputs["b"]]

    return run

RUNNER = Runner(name="splitting", distribution="numpy", install="", on_pypi=False, prepare=lambda kind: None,
    compile_onnx=compile_onnx, precision=QUANTISED, options={"outside": ["clip", "wrap"]})
"""


@pytest.mark.parametrize(("outside", "outcome"), [("clip", "pass"), ("wrap", "mismatch")])
def test_clipping_inside_an_op_is_no_defect_but_wrapping_around_is(judge, tmp_path, outside, outcome):
    path = write_onnx(tmp_path, "g (float[256] a, float[256] b) => (float[256] y) { y = Sub(a, b) }")
    (tmp_path / "splitting.py").write_text(SPLITTING)
    a = np.linspace(-1, 1, 256, dtype="f4")
    b = np.random.default_rng(0).permutation(a).clip(max=1.2 - a)
    np.savez(tmp_path / "sample.npz", a=a, b=b)
    b[-1] = 0.6
    np.savez(path.with_suffix(".npz"), a=a, b=b)
    compiler = f"{tmp_path}/splitting.py:outside={outside}"
    verdict = verdict_on(judge, path, compiler, calibration=[str(tmp_path / "sample.npz")])
    assert verdict.outcome == outcome and any("clipped inside" in note for note in verdict.notes) == (outside == "clip")


def test_one_element_within_its_bound_does_not_make_a_bias():
    truth, bound = np.zeros((40, 8), "f4"), np.full((40, 8), 1e-3)
    bound[3, 5] = 0.8
    value = Value(truth, "float32", [truth + 1e-5, truth - 1e-5])
    wanted = Expectation(truth, "float32", bound, is_smooth=True, means=mean_bounds(value, bound, 1e-5))
    assert compare([np.where(bound > 0.1, np.float32(0.2), truth)], [wanted], ["y"]).difference is None
    assert compare([truth + np.float32(3e-4) * (np.arange(8) == 2)], [wanted], ["y"]).difference.is_bias


def test_the_quantised_softmax_of_onnx_runtime_may_be_a_step_off(judge, tmp_path):
    graph = """g (uint8[40,4] x) => (uint8[40,4] y) <float s = {0.02}, float t = {0.003911}, uint8 z = {0}> {
        d = DequantizeLinear(x, s, z) p = Softmax(d) y = QuantizeLinear(p, t, z) }"""
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).integers(0, 256, (40, 4), np.uint8))
    fragment = load_file(write_onnx(tmp_path, graph), inputs=tmp_path / "x.npz")
    verdict = judge.check(Case(fragment, parse_compiler("onnxruntime")))
    assert verdict.outcome == "pass" and "quantised Softmax" in verdict.notes[0]


def test_a_quantised_exponent_is_the_whole_number_that_the_model_makes_of_it(judge, tmp_path):
    graph = """g (float[64] x) => (float[64] y) <float two = {2}, float s = {0.007843138}, uint8 z = {0}> {
        q = QuantizeLinear(two, s, z) exponent = DequantizeLinear(q, s, z) y = Pow(x, exponent) }"""
    np.savez(tmp_path / "x.npz", x=np.linspace(-2, 2, 64, dtype=np.float32))
    fragment = load_file(write_onnx(tmp_path, graph), inputs=tmp_path / "x.npz")
    verdict = judge.check(Case(fragment, parse_compiler("onnxruntime")))
    assert (verdict.outcome, verdict.message) == ("pass", "") and verdict.resolution < 1e-4
