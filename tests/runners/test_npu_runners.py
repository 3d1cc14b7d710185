"""These run the vendors' real SDKs, under `pytest -m sdk`. Each skips unless `-c NAME==RELEASE` was used before."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, write_onnx, write_record

from nnrepro.core.errors import BoardIsSilent, InputError, NoVerdict
from nnrepro.core.settings import Settings
from nnrepro.entries.entry import find_entry, load_entry
from nnrepro.hosts.cache import is_whole
from nnrepro.hosts.environments import folder_for
from nnrepro.hosts.registry import interpreter_for, parse_compiler, variables_for
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.pieces import check_closely
from nnrepro.reducer.fix.fixing import FixPlan, fix_model
from nnrepro.reports.bundle.making import make_bundle

pytestmark = pytest.mark.sdk

QNN = "qnn==2.7.0"
NNCASE = "nncase==2.11.0"
RKNN = "rknn==2.5.0"
RTX = "tensorrt-rtx==1.7.1.116"
INT8 = ":precision=int8"

IMAGE = "float[1,4,8,8]"
CONV = "Conv<pads=[1,1,1,1], kernel_shape=[3,3]>"
NEAREST = f'({IMAGE} x) => (float[1,4,13,11] y) <int64[4] s = {{1,4,13,11}}> {{ y = Resize<mode="nearest">(x, , , s) }}'
GROUPED = "ConvTranspose<pads=[1,1,1,1], kernel_shape=[3,3], strides=[2,2], output_padding=[1,1], group=2>"
SINE = f"({IMAGE} x) => ({IMAGE} y) {{ c = {CONV}(x, w) y = Sin(c) }}"
ONE_BY_ONE = "k = Constant<value = float[4,1,1,1] {1,1,1,1}>() y = Conv<group=4, kernel_shape=[1,1]>(x, k)"
DET = f"({IMAGE} x) => (float[1,4] y) {{ y = Det(x) }}"


def cached(text):
    compiler = parse_compiler(text)
    if not is_whole(folder_for(compiler.runner, compiler.release, compiler.setup(compiler.release))):
        pytest.skip(f"{text} is not installed; any check with -c {text} installs it")
    return compiler


def write(folder, graph):
    """The graph may use the weights `w` of a convolution, and `v` of one with two groups."""
    path = write_onnx(folder, f"g {graph}", opsets='"": 17')
    model = onnx.load(path)
    for name, channels in (("w", 4), ("v", 2)):
        if f", {name})" in graph:
            weights = np.random.default_rng(0).standard_normal((4, channels, 3, 3), np.float32) / 6
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)
    return path


@pytest.fixture
def check(judge, tmp_path):
    return lambda compiler, graph: judge.check(Case(load_file(write(tmp_path, graph)), cached(compiler)))


@pytest.mark.parametrize("compiler", [QNN, QNN + INT8, NNCASE, RKNN, RKNN + INT8])
def test_several_inputs_and_outputs_keep_their_places_whatever_is_unused_or_dynamic(check, compiler):
    ports = f"(float[2] u, float[N,4,8,8] x, {IMAGE} z) => ({IMAGE} b, {IMAGE} a)"
    graph = f"{ports} {{ a = {CONV}(x, w) c = {CONV}(z, w) b = Relu(c) }}"
    verdict = check(compiler, graph)
    assert verdict.outcome == "pass" and verdict.simulator


@pytest.mark.parametrize(
    ("compiler", "graph", "left"),
    [
        (QNN, f"({IMAGE} x) => (float[1,4] y) {{ c = {CONV}(x, w) y = Det(c) }}", "Det"),
        (QNN + INT8, DET, "Det"),
        (QNN, "(float[3,8] x) => (float[3,1] y) { y = ReduceL1<axes=[1]>(x) }", "ReduceL1"),
        (QNN, "() => (float[2] y) <float[2] k = {1, 2}> { y = Neg(k) }", "the whole graph"),
        (NNCASE, SINE, "Sin"),
        (NNCASE, f"({IMAGE} x) => ({IMAGE} y) {{ y = Identity(x) }}", "the whole graph"),
        (RKNN, SINE, "Sin"),
    ],
)
def test_what_is_left_to_the_cpu_is_a_fallback(check, compiler, graph, left):
    assert str(check(compiler, graph).signature) == f"fallback at compile: left to the CPU: {left}"


@pytest.mark.parametrize(
    ("compiler", "graph", "operator"),
    [
        (NNCASE, DET, "Det"),
        (NNCASE, "(float[2,2] x) => (float[4] y) <int64[1] s = {4}> { y = Reshape<allowzero=1>(x, s) }", "allowzero"),
        (NNCASE, NEAREST.replace("nearest", "cubic"), "Resize Mode cubic"),
        (RKNN, "(float[3,8] x) => (int64[2,N] y) { y = NonZero(x) }", "NonZero"),
        (RKNN, "(float[0,8] x) => (float[0,8] y) { y = Relu(x) }", "input shape"),
        (RTX, DET, "Det"),
        (RTX, "(int32[2,2] x) => (int32[2,2] y) { y = MatMul(x, x) }", "INT32"),
    ],
)
def test_a_clean_refusal_is_unsupported(check, compiler, graph, operator):
    signature = check(compiler, graph).signature
    assert (signature.outcome, signature.operators) == ("unsupported", (operator,))


def test_a_fallback_does_not_hide_a_wrong_result(check):
    graph = f"({IMAGE} x) => (float[1,4,16,16] y) {{ t = {GROUPED}(x, v) y = Sin(t) }}"
    assert check(NNCASE, graph).outcome == "mismatch"


def test_an_abort_and_an_exit_are_signed_with_their_reasons(check):
    aborted = check(RKNN + INT8, "(int32[1,4,8,8] x) => (int32[1,4,8,8] y) <int32[1] k = {3}> { y = Add(x, k) }")
    assert str(aborted.signature).startswith("crash at compile: SIGABRT: Can not find quantize information")
    exited = check(RKNN + INT8, f"({IMAGE} x) => (float[1,4,16,16] y) {{ y = {GROUPED}(x, v) }}")
    assert str(exited.signature) == "error at run: exit status 1: scale_inf.shape error!"


def test_nncase_says_why_its_native_code_aborts(check):
    verdict = check(NNCASE, "(float[1,1,4] x) => (float[1,1,3] y) { y = MaxPool<kernel_shape=[2]>(x) }")
    assert verdict.outcome == "crash" and "Attribute strides has incorrect size" in str(verdict.signature)


def test_qnn_says_which_operator_it_could_not_add(check):
    steps = "e = Reshape<allowzero=1>(x, s) u = Unsqueeze(e, a) y = Relu(u)"
    graph = f"(float[0,5,4] x) => (float[5,0,1] y) <int64[2] s = {{5, 0}}, int64[1] a = {{2}}> {{ {steps} }}"
    assert "of type Reshape" in str(check(QNN, graph).signature)


def test_the_conventions_of_an_api_are_no_bugs(check):
    assert check(RKNN, "(float16[3,8] x) => (float16[3,8] y) { y = Relu(x) }").outcome == "pass"
    with pytest.raises(NoVerdict, match="scalar"):
        check(RKNN, "(float[3,8] x, float s) => (float[3,8] y) { y = Mul(x, s) }")


def test_a_quantised_model_keeps_its_own_scales(check):
    """Its steps are far coarser than those of a calibration, which would also not saturate."""
    steps = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) r = Abs(d) p = QuantizeLinear(r, t, z)"
    scales = "<float s = {0.03}, float t = {0.001}, uint8 z = {128}>"
    graph = f"({IMAGE} x) => ({IMAGE} y) {scales} {{ {steps} y = DequantizeLinear(p, t, z) }}"
    assert check(QNN + INT8, graph).outcome == "pass"


def test_nncase_runs_a_model_with_an_op_that_its_listing_of_passes_aborts_on(check):
    verdict = check(NNCASE, f"({IMAGE} x) => ({IMAGE} y) {{ c = {CONV}(x, w) y = Erf(c) }}")
    assert str(verdict.signature) == "fallback at compile: left to the CPU: Erf" and verdict.simulator


def test_qnn_runs_a_model_that_partly_falls_back_and_gives_the_providers_reason(check):
    verdict = check(QNN, f"({IMAGE} x) => (float[1,4] y) {{ c = {CONV}(x, w) [head] y = Det(c) }}")
    assert verdict.simulator and "Det 'head': Operators of type `Det` are not supported" in verdict.message
    wrong = NEAREST.replace("float[1,4,13,11] y", "float[1,4,13,11] y, float[1,4] d").replace(
        " y = ", " d = Det(x) y = "
    )
    assert check(QNN, wrong).outcome == "mismatch"


def test_qnn_gets_the_gelu_of_an_exporter_whole_in_8_bits(check):
    steps = "d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
    constants = "<float r = {1.4142135}, float one = {1}, float half = {0.5}>"
    assert check(QNN + INT8, f"({IMAGE} x) => ({IMAGE} y) {constants} {{ {steps} }}").outcome == "pass"


def test_an_error_that_rknn_logs_and_swallows_is_a_failure(check):
    graph = "(float[1,4,64,64] x) => (float[1,4,4,4] y) { y = Conv<strides=[STRIDE,STRIDE], kernel_shape=[3,3]>(x, w) }"
    assert "logged error: REGTASK" in str(check(RKNN, graph.replace("STRIDE", "17")).signature)


def test_rknn_blames_a_model_only_on_a_board_that_runs_another(check):
    """The board is a stand-in."""
    compiler = f"{ROOT}/tests/stand_ins/board/rknn_board.py==2.5.0:chip=rk3576,device="
    graph = f"({IMAGE} x) => ({IMAGE} y) {{ y = {CONV}(x, w) }}"
    verdict = check(compiler + "good", graph)
    assert verdict.outcome == "pass" and not verdict.simulator
    assert "RKNN_ERR_MODEL_INVALID" in str(check(compiler + "picky", graph).signature)
    for serial, said in (("unplugged", "Connect to Device"), ("too-old", "a lone Relu")):
        with pytest.raises(BoardIsSilent, match=said):
            check(compiler + serial, graph)


def test_a_verdict_says_that_dynamic_dimensions_were_fixed(check):
    (note,) = check(QNN, "(float[N,8] x) => (float[N,8] y) { y = Relu(x) }").notes
    assert "the dynamic dimensions of 'x' were fixed" in note


@pytest.mark.parametrize(
    ("compiler", "said"),
    [
        (f"{QNN}:chip=sm8560", "choose from sm8650, sm8350"),
        (f"{QNN}:flag.soc_model=9999", "does not start"),
        (f"{QNN}:flag.per_channel=true", "add precision=int8"),
        (f"{RKNN}:precision=w8a16", "not support in 'rk3588'"),
        (f"{RKNN}:flag.disable_rule=[]", "disable_rules"),
        (f"{NNCASE}:flag.input_mean=1", "never reads"),
    ],
)
def test_options_that_cannot_have_their_effect_are_a_usage_error(check, compiler, said):
    with pytest.raises(InputError, match=said):
        check(compiler, f"({IMAGE} x) => ({IMAGE} y) {{ y = Relu(x) }}")


@pytest.mark.parametrize("compiler", [f"{QNN}:chip=sm7325", f"{RKNN}:chip=rv1106"])
def test_a_chip_without_float16_gets_a_quantised_model(check, compiler):
    verdict = check(compiler, f"({IMAGE} x) => ({IMAGE} y) {{ y = {CONV}(x, w) }}")
    assert verdict.outcome == "pass" and "has no float16" in verdict.notes[0]


def test_an_integer_kernel_may_be_a_step_off_under_any_precision(check):
    steps = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) r = Tanh(d) p = QuantizeLinear(r, s, z)"
    scales = "<float s = {0.011}, uint8 z = {128}>"
    graph = f"({IMAGE} x) => ({IMAGE} y) {scales} {{ {steps} y = DequantizeLinear(p, s, z) }}"
    assert check(QNN, graph).outcome == check(QNN + INT8, graph).outcome == "pass"


def test_tensorrt_rtx_builds_an_engine_for_dynamic_shapes_and_an_input_that_is_an_output(check):
    graph = "(float[N,8] x) => (float[N,8] y, float[N,8] x) { y = Relu(x) }"
    assert check(RTX, graph).outcome == ("pass" if cached(RTX).runs_on == "device" else "compiled")


@pytest.mark.parametrize(
    ("compiler", "graph", "shown", "heading"),
    [
        (QNN, NEAREST, "WRONG RESULT", "Execution Provider Library Version"),
        (NNCASE, NEAREST, "WRONG RESULT", "Origin model and code"),
        (RKNN, SINE, "left to the CPU: Sin", "To reproduce"),
        (RTX, DET, "Det", "Steps to reproduce"),
    ],
)
def test_a_bundle_shows_the_failure_without_nnrepro(judge, tmp_path, compiler, graph, shown, heading):
    compiler = cached(compiler)
    write(tmp_path, graph)
    write_record(tmp_path, passes={"onnxruntime": ["1.32.0"]})
    files = make_bundle(load_entry(tmp_path), False, compiler, Settings(), judge).files
    script, issue = files["repro.py"].decode(), files["issue.md"].decode()
    assert "nnrepro" not in script and f"{compiler.runner.distribution}=={compiler.release}" in script
    assert all(name in script for name in variables_for(compiler, interpreter_for(compiler, None)))
    log = issue.replace(script.strip(), "")
    assert shown in log and "failed as described" in issue and f"### {heading}" in issue


@pytest.mark.parametrize(
    ("compiler", "entry", "right", "on_cpu", "broken"),
    [
        (QNN, "qnn_resize_nearest_tie", "Relu", "Det", ('"57"', '"9999"')),
        (NNCASE, "nncase_resize_half_pixel", "Relu", "Identity", ("\ntry:", "\nos.putenv('DOTNET_ROOT', '/no')\ntry:")),
        (RKNN, "rknn_reducemean_all_keepdims", "Relu", "Sin", ('"rk3588"', '"rk9999"')),
    ],
)
def test_a_short_script_exits_0_only_for_what_ran_right_on_the_npu(
    judge, tmp_path, compiler, entry, right, on_cpu, broken
):
    compiler = cached(compiler)
    script = make_bundle(find_entry(entry, []), False, compiler, Settings(), judge).files["repro.py"].decode()
    assert script.count("\n") <= 45
    python = interpreter_for(compiler, None)

    def status(op, change=("", ""), python=python):
        """Run the script on a model of this one op, which no compiler gets wrong."""
        output = "float[1,4]" if op == "Det" else IMAGE
        text = f'<ir_version: 8, opset_import: ["": 17]> g ({IMAGE} x) => ({output} y) {{ y = {op}(x) }}'
        model = f"import onnx.reference\nmodel = onnx.parser.parse_model({text!r})\n"
        model += "inputs = {'x': np.linspace(1, 2, 256, dtype='f4').reshape(1, 4, 8, 8)}\n"
        model += "expected = onnx.reference.ReferenceEvaluator(model).run(None, inputs)\n"
        assert change[0] in script
        (tmp_path / "repro.py").write_text(script.replace("\ntry:", f"\n{model}try:").replace(*change))
        variables = os.environ | variables_for(compiler, interpreter_for(compiler, None))
        return subprocess.run([python, "repro.py"], cwd=tmp_path, env=variables, capture_output=True).returncode

    assert (status(right), status(on_cpu), status(right, broken)) == (0, 2, 2)
    assert status(right, python=sys.executable) == 2  # which lacks the SDK
    assert {path.name for path in tmp_path.iterdir()} <= {"repro.py", "repro_files"}


ERF_GELU = f"""({IMAGE} x) => ({IMAGE} y) <float root = {{ROOT}}, float one = {{1}}, float half = {{0.5}}> {{
    c = {CONV}(x, w) d = Div(c, root) e = Erf(d) a = Add(e, one) m = Mul(c, a) y = Mul(m, half) }}"""


@pytest.mark.parametrize(
    ("graph", "outcome", "name"),
    [
        (ERF_GELU.replace("ROOT", "1.4142135"), "pass", "GELU"),
        (ERF_GELU.replace("ROOT", "1.2"), "mismatch", "GELU"),
        (f"({IMAGE} x) => ({IMAGE} y) {{ c = {CONV}(x, w) s = Sigmoid(c) y = Mul(c, s) }}", "pass", "SiLU"),
    ],
)
def test_qnn_may_approximate_a_function_but_not_swap_it_for_another(check, graph, outcome, name):
    verdict = check(QNN, graph)
    assert verdict.outcome == outcome and any(name in note for note in verdict.notes)


def test_a_bias_below_the_normal_range_of_float16_is_no_defect(check):
    constants = "<float[1,1,1,1] k = {0}, float[1] b = {-1.4e-8}>"
    verdict = check(QNN, f"(float[1,1,8,8] x) => (float[1,1,8,8] y) {constants} {{ y = Conv(x, k, b) }}")
    assert not verdict.outcome.is_failure


def test_one_quantised_output_does_not_make_qnns_int8_a_mismatch(check):
    graph = f"""({IMAGE} x) => ({IMAGE} y, uint8[1,4,8,8] q) <float s = {{0.00392157}}, uint8 z = {{0}}> {{
        y = {CONV}(x, w) r = Relu(x) q = QuantizeLinear(r, s, z) }}"""
    assert check(QNN + INT8, graph).outcome == "pass"


@pytest.mark.parametrize("compiler", [QNN + INT8, RKNN + INT8])
def test_scores_beside_boxes_are_lost_at_the_concat(check, compiler):
    graph = f"""({IMAGE} x) => (float[1,8,8,8] y) <float k = {{400}}> {{
        c = {CONV}(x, w) b = Mul(c, k) s = Sigmoid(c) y = Concat<axis = 1>(b, s) }}"""
    verdict = check(compiler, graph)
    assert str(verdict.signature) == "lossy at compare: shared scale: Concat"


def test_qnn_quantises_a_model_that_has_metadata(judge, tmp_path):
    path = write(tmp_path, f"({IMAGE} x) => ({IMAGE} y) {{ y = {CONV}(x, w) }}")
    model = onnx.load(path)
    model.metadata_props.add(key="names", value="cat, dog")
    onnx.save(model, path)
    verdict = judge.check(Case(load_file(path), cached(QNN + INT8)))
    assert verdict.outcome == "pass" and "metadata was removed" in verdict.notes[0]


def test_sums_on_shapes_are_constants_in_the_pieces_of_a_model(judge, tmp_path):
    graph = f"""({IMAGE} x) => (float[1,4,64] y)
        <int32[1] rest = {{-1}}, int64[1] zero = {{0}}, int64[1] two = {{2}}> {{
        a = {CONV}(x, w) b = Relu(a) c = {CONV}(b, w) sizes = Shape(c) narrow = Cast<to = 6>(sizes)
        first = Slice(narrow, zero, two) joined = Concat<axis = 0>(first, rest) target = Cast<to = 7>(joined)
        d = Relu(c) e = {CONV}(d, w) y = Reshape(e, target) }}"""
    verdict = check_closely(judge, Case(load_file(write(tmp_path, graph)), cached(RKNN + INT8)))
    assert verdict.outcome == "pass" and "pieces" in verdict.message and "could not be judged" not in verdict.message


def test_tiny_values_on_nncase_are_lossy_and_no_defect(judge, tmp_path):
    path = write(tmp_path, f"({IMAGE} x) => ({IMAGE} y) {{ y = {CONV}(x, w) }}")
    np.savez(path.with_suffix(".npz"), x=np.random.default_rng(0).uniform(-1e-5, 1e-5, (1, 4, 8, 8)).astype("f4"))
    verdict = judge.check(Case(load_file(path), cached(NNCASE)))
    assert (verdict.outcome, verdict.loss.place.cause) == ("lossy", "coarse step")


@pytest.mark.parametrize(("options", "nodes"), [(":precision=w8a16", ONE_BY_ONE), ("", "y = Tanh(x)")])
def test_what_the_kpu_lacks_in_precision_is_no_defect(judge, tmp_path, options, nodes):
    path = write(tmp_path, f"({IMAGE} x) => ({IMAGE} y) {{ {nodes} }}")
    assert judge.check(Case(load_file(path), cached(NNCASE + options))).outcome == "pass"


def test_no_loss_is_laid_on_a_tensor_that_rknn_has_fused_away(judge, tmp_path):
    graph = """(float[1,16,64] x) => (float[1,16,64] y) <float two = {2}, float tiny = {1e-5}> {
        mean = ReduceMean<axes = [-1]>(x) centred = Sub(x, mean) square = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(square) shifted = Add(variance, tiny) root = Sqrt(shifted)
        y = Div(centred, root) }"""
    path, x = write(tmp_path, graph), np.random.default_rng(0).standard_normal((1, 16, 64), np.float32)
    x[0, 0, 0] = 300
    np.savez(path.with_suffix(".npz"), x=x)
    verdict = judge.check(Case(load_file(path), cached(RKNN + INT8)))
    assert (verdict.outcome, verdict.loss.place.tensor) == ("lossy", "x")


def test_nncase_gives_the_same_verdicts_in_a_process_that_has_compiled_before(judge):
    entry, compiler = find_entry("nncase_maxpool_pads_zeros", []), cached(NNCASE)
    failing, twin = (Case(entry.fragment(twin), compiler) for twin in (False, True))
    first, between, again = map(judge.check, (failing, twin, failing))
    assert (first.outcome, between.outcome, again.message) == ("mismatch", "pass", first.message)


@pytest.mark.parametrize("compiler", [QNN + INT8, RKNN + INT8])
def test_scores_that_share_a_scale_with_boxes_come_back_with_one_op_in_a_higher_precision(judge, tmp_path, compiler):
    head = f"""({IMAGE} x) => (float[1,8,8,8] y) <float stride = {{200}}>
        {{ c = {CONV}(x, w) boxes = Mul(c, stride) scores = Sigmoid(x) y = Concat<axis=1>(boxes, scores) }}"""
    result = fix_model(Case(load_file(write(tmp_path, head)), cached(compiler)), judge, FixPlan(tmp_path / "out"))
    assert (result.outcome_before, result.outcome) == ("lossy", "pass")
    assert result.compiler == f'{compiler},flag.finer_tensors=["y"]' and result.changes[0].where == ["Concat: y"]


def test_rknns_scale_is_allowed_for_an_input_that_is_quantised_already(judge, tmp_path):
    graph = """(int8[1,4,8,8] x) => (float[1,4,8,8] y) <float s = {0.01}, int8 z = {0}, float k = {-1}> {
        d = DequantizeLinear(x, s, z) y = Mul(d, k) }"""
    path = write(tmp_path, graph)
    np.savez(path.with_suffix(".npz"), x=np.arange(-128, 128).astype("i1").reshape(1, 4, 8, 8))
    assert judge.check(Case(load_file(path), cached(RKNN))).outcome != "mismatch"


@pytest.mark.parametrize(("compiler", "entry"), [(QNN, "qnn_resize_nearest_tie"), (RKNN, "rknn_cast_int8_segfault")])
def test_an_op_can_be_left_to_the_cpu(judge, compiler, entry):
    fragment = find_entry(entry, ()).fragment()
    op = fragment.model.graph.node[0].op_type
    verdict = judge.check(Case(fragment, cached(f'{compiler}:flag.ops_on_cpu=["{op}","Det"]')))
    assert str(verdict.signature) == f"fallback at compile: left to the CPU: {op}"


def test_a_concat_that_is_not_rounded_anew_is_no_defect(judge, tmp_path):
    graph = """(float[1,1,2,2] x) => (float[1,2,2,2] y) <float s = {0.016}, uint8 z = {128}> {
        t = Concat<axis = 1>(x, x) q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z) }"""
    np.savez(tmp_path / "model.npz", x=np.float32([[[[0.25, 0.5], [0.125, -0.25]]]]))
    assert judge.check(Case(load_file(write(tmp_path, graph)), cached(QNN))).outcome == "pass"


def test_weights_that_lose_a_bit_on_qnn_are_no_defect(judge, tmp_path):
    weights = np.random.default_rng(0).integers(60, 120, (2, 64, 3, 3))
    weights[0, 0, 0, 0] = 255
    graph = f"""(uint8[1,64,8,8] x) => (uint8[1,2,6,6] y) <float s = {{0.01}}, uint8 zero = {{0}}, uint8 half = {{128}},
        uint8 z = {{90}}, float t = {{0.1}}, uint8[2,64,3,3] q = {{{",".join(map(str, weights.ravel()))}}}> {{
        d = DequantizeLinear(x, s, zero) k = DequantizeLinear(q, s, z) c = Conv(d, k)
        y = QuantizeLinear(c, t, half) }}"""
    np.savez(tmp_path / "model.npz", x=np.random.default_rng(1).integers(0, 256, (1, 64, 8, 8), np.uint8))
    verdict = judge.check(Case(load_file(write(tmp_path, graph), inputs=tmp_path / "model.npz"), cached(QNN)))
    assert verdict.outcome == "pass" and "do not fit int8" in verdict.notes[0]


@pytest.mark.parametrize(("compiler", "outcome"), [(QNN, "mismatch"), (RKNN, "pass")])
def test_a_quantiser_that_rounds_down_shows_behind_later_ops(judge, tmp_path, compiler, outcome):
    graph = """(float[1,1,64] x) => (float[1,1,72] y)
        <int64[6] pads = {0,0,4,0,0,4}, float s = {0.03}, uint8 z = {128}> {
        p = Pad(x, pads) q = QuantizeLinear(p, s, z) d = DequantizeLinear(q, s, z)
        a = Tanh(d) r = QuantizeLinear(a, s, z) y = DequantizeLinear(r, s, z) }"""
    assert check_closely(judge, Case(load_file(write(tmp_path, graph)), cached(compiler))).outcome == outcome


def test_no_loss_is_laid_inside_a_layer_norm_that_nncase_leaves_to_the_cpu(judge, tmp_path):
    graph = """(float[1,16,8] x) => (float[1,16,8] y)
        <float two = {2}, float tiny = {1e-5}, float[8] gain = {1,2,1,2,1,2,1,2}, float[8] bias = {0,1,0,1,0,1,0,1}> {
        t = Relu(x) mean = ReduceMean<axes = [-1]>(t) centred = Sub(t, mean) square = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(square) shifted = Add(variance, tiny) root = Sqrt(shifted)
        unit = Div(centred, root) scaled = Mul(unit, gain) y = Add(scaled, bias) }"""
    path, x = write(tmp_path, graph), np.random.default_rng(0).standard_normal((1, 16, 8), np.float32)
    x[0, 0, 0] = 300
    np.savez(path.with_suffix(".npz"), x=x)
    verdict = judge.check(Case(load_file(path), cached(NNCASE)))
    assert "LayerNorm" in verdict.message and verdict.loss.place.tensor in ("x", "t")
