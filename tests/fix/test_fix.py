"""`nnrepro fix` hands back the user's own model, cured, and says what it did."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from in_process import cli, refusal
from support import RELU, nnrepro, write_onnx, write_record

from nnrepro.core.errors import InputError
from nnrepro.core.needs import Need
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict
from nnrepro.entries.entry import find_entry
from nnrepro.entries.record import Failure
from nnrepro.forms.onnx.rewrites import RULES
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file
from nnrepro.reducer.fix.cures import Cure
from nnrepro.reducer.fix.fixing import FixPlan, fix_model
from nnrepro.reducer.fix.known import cured_verdict, opened, recognised, suspects
from nnrepro.reducer.needs.facts import Facts

PLANTED = '''
"""A stand-in: ONNX Runtime with faults that are planted, so that the right cures are known."""
from nnrepro.runners.interface import Runner, left_to_host

def prepare(kind):
    import onnx, onnxruntime

def compile_onnx(path, inputs):
    import onnx, onnxruntime

    model = onnx.load(path)
    for node in model.graph.node:
        given = {one.name: one for one in node.attribute}
        if node.op_type == "Conv" and "strides" not in given:
            raise KeyError("strides")
        if node.op_type == "Elu" and "alpha" in given:
            given["alpha"].f = 1.0
        if node.op_type == "Sin":
            node.op_type = "Cos"
    left_to_host([node.op_type for node in model.graph.node if node.op_type == "Reciprocal"])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda inputs: session.run(None, inputs)

RUNNER = Runner("planted", "onnxruntime", "", compile_onnx, prepare=prepare)
'''
HALF = '''
"""A stand-in: a correct compiler whose squares end at float16's largest number, as on an NPU."""
import numpy as np
from nnrepro.runners.interface import Runner

def compile_onnx(path, inputs):
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class Pow(OpRun):
        def _run(self, x, exponent):
            return (np.minimum(x**exponent, 65504),)

    return lambda inputs: ReferenceEvaluator(path, new_ops=[Pow]).run(None, inputs)

RUNNER = Runner("half", "onnx", "", compile_onnx, precision="float16")
'''
THREE_FAULTS = """g (float[batch,2,8] image) => (float[batch,2,?] scores)
    <float[2,2,1] w = {1, -2, 3, 0.5}, float two = {2}>
    { a = Conv(image, w) b = Elu<alpha = 3.0>(a) c = Conv(b, w) d = Abs(c) e = Add(d, two) scores = Reciprocal(e) }"""
ELU = "g (float[6] x) => (float[6] y) { a = Neg(x) b = Elu<alpha = 3.0>(a) y = Tanh(b) }"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    path = tmp_path_factory.mktemp("runner") / "planted.py"
    path.write_text(PLANTED)
    return path


def fixed(judge, path, compiler, folder, **plan):
    return fix_model(Case(load_file(path), parse_compiler(str(compiler))), judge, FixPlan(folder, **plan))


def outputs(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def test_three_faults_are_cured_in_one_run_and_the_model_stays_the_users(planted, tmp_path):
    model = onnx.load(path := write_onnx(tmp_path, THREE_FAULTS))
    model.doc_string, model.graph.node[3].name = "mine", "my abs"
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), "w"))  # as exporters store it
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1, 1, 400), 0.5, np.float32), "large"))
    model.graph.node.append(onnx.helper.make_node("ReduceMax", ["large"], ["half"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("half", onnx.TensorProto.FLOAT, [1, 1, 1]))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    original = path.read_bytes()

    done = cli("fix", path, "-c", planted, "-o", tmp_path / "out", "--json")
    result, saved = json.loads(done.stdout), onnx.load(tmp_path / "out/model.onnx", load_external_data=False)
    assert (done.returncode, result["outcome_before"], result["outcome"]) == (0, "error", "pass")
    cures = [change["cure"] for change in result["changes"]]
    assert cures == [["Conv: write out defaults"], ["Elu: as a formula"], ["Reciprocal: as a formula"]]
    assert result["changes"][0]["where"] == ["Conv: a", "Conv: c"] and result["agreement"]["after"][0]["snr_db"] > 100
    assert (saved.graph.input, saved.graph.output, saved.doc_string) == (model.graph.input, model.graph.output, "mine")
    assert "my abs" in [node.name for node in saved.graph.node] and (tmp_path / "out/model.onnx.data").exists()
    image = np.random.RandomState(0).standard_normal((5, 2, 8)).astype(np.float32)
    np.testing.assert_allclose(outputs(tmp_path / "out/model.onnx", image=image), outputs(path, image=image), 1e-5)
    assert path.read_bytes() == original and (tmp_path / "out/report.html").read_text().count("<h3>Before") == 3
    assert cli("check", tmp_path / "out", "-c", planted).returncode == 0
    assert "not an empty folder" in refusal("fix", path, "-c", planted, "-o", tmp_path)


def test_what_has_no_cure_is_listed_with_its_piece_and_the_rest_is_cured(judge, planted, tmp_path):
    result = fixed(judge, write_onnx(tmp_path, ELU.replace("Neg", "Sin")), planted, tmp_path / "out")
    assert not result.passes and [change.cure for change in result.changes] == [["Elu: as a formula"]]
    (left,) = result.remaining
    piece = load_file(result.folder / left.piece)
    assert left.where == ["Sin: a"] and judge.check(Case(piece, parse_compiler(str(planted)))).outcome == "mismatch"


def test_a_rule_that_computes_something_else_is_never_applied(judge, planted, tmp_path, monkeypatch):
    def right_for_these_inputs(site):
        return site.add("Mul", site.add("Sub", site.add("Exp", site.x), 1), 3)

    monkeypatch.setitem(RULES, "as a formula", RULES["as a formula"]._replace(rewrite=right_for_these_inputs))
    np.savez(tmp_path / "model.npz", x=np.float32([0.1, 0.1, 0.1, 0.1, 0.1, 9]))
    result = fixed(judge, write_onnx(tmp_path, ELU), planted, tmp_path / "out")
    assert not result.passes and not result.changes


def test_a_size_that_can_change_is_never_built_in(judge, tmp_path):
    path = write_onnx(tmp_path, "g (float[1,1,n] x) => (float[1,1,?] y) { y = AveragePool<kernel_shape = [2]>(x) }")
    case = Case(load_file(path), parse_compiler("onnxruntime"))
    with pytest.raises(InputError, match="does not apply"):
        cured_verdict(judge, case, Cure.read(["AveragePool: as a matrix product"]))


def test_after_ctrl_c_the_folder_has_the_best_model_so_far(judge, planted, tmp_path):
    def progress(ops, checks, step):
        if step.startswith("try cures on Elu"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fixed(judge, write_onnx(tmp_path, THREE_FAULTS), planted, tmp_path / "out", progress=progress)
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["stop_reason"], result["outcome"], len(result["changes"])) == ("interrupted", "mismatch", 1)
    assert "strides" in onnx.printer.to_text(onnx.load(tmp_path / "out/model.onnx"))


def test_a_model_that_works_comes_back_as_it_is(judge, tmp_path):
    result = fixed(judge, path := write_onnx(tmp_path, RELU), "onnxruntime", tmp_path / "out")
    assert result.passes and not result.changes and onnx.load(result.folder / "model.onnx") == onnx.load(path)


def test_a_real_fusion_with_no_rewrite_is_switched_off(judge, tmp_path):
    result = fixed(
        judge, find_entry("ort_reshape_as_shape_input", []).model, "onnxruntime", tmp_path, uses_corpus=False
    )
    assert result.passes and result.compiler == 'onnxruntime:flag.disabled_optimizers=["ReshapeFusion"]'


def private_entry(corpus, name, cure, fails=3.0, passes=1.0):
    (corpus / name).mkdir(parents=True)
    write_onnx(corpus / name, "g (float[2] x) => (float[2] y) { y = Elu<alpha = 3.0>(x) }")
    np.savez(corpus / name / "inputs.npz", x=np.float32([-1, 1]))
    failure = Failure(compiler="planted", outcome="mismatch", signature="mismatch at compare", measured_on=["1.0"])
    need = Need(op="Elu", kind="attribute", name="alpha", fails=[fails], passes=[passes])
    write_record(corpus / name, failures=[failure], cure=[cure], needs=[need])


@pytest.mark.parametrize(
    ("cure", "fails", "passes", "named"),
    [
        ("Elu: as a formula", 3.0, 1.0, ["elu"]),
        ("Elu: as a formula", 1.0, 3.0, []),  # the cure works, but the model lacks what the entry needs
        ("Elu: Max barrier", 3.0, 1.0, []),  # it has that, but the cure does nothing for it
    ],
)
def test_an_entry_is_named_only_if_its_needs_are_met_and_its_cure_works(
    judge, planted, tmp_path, cure, fails, passes, named
):
    private_entry(tmp_path / "corpus", "elu", cure, fails, passes)
    case = Case(load_file(write_onnx(tmp_path, ELU)), parse_compiler(str(planted)))
    assert [one.name for one in recognised(judge, case, judge.check(case), [tmp_path / "corpus"])] == named


@pytest.mark.parametrize(("pads", "is_suspect"), [(3, True), (1, False)])
def test_an_entry_is_suspected_only_where_its_rare_relations_hold(judge, tmp_path, pads, is_suspect):
    size = 8 + 2 * pads - 2
    path = write_onnx(
        tmp_path,
        f"""g (float[1,1,8,8] x) => (float[1,1,{size},{size}] y) <float[1,1,3,3] w = {{1, 2, 3, 4, 5, 6, 7, 8, 9}}>
        {{ y = Conv<pads = {[pads] * 4}>(x, w) }}""",
    )
    entry, wrong = find_entry("qnn_conv_pads_past_kernel", []), Verdict(Signature(Outcome.MISMATCH, Stage.COMPARE))
    with opened(judge, Case(load_file(path), parse_compiler("onnxruntime"))) as (mender, request):
        assert bool(suspects([entry], wrong, Facts(mender.dialect, mender.graph), request)) == is_suspect


def test_add_finds_the_cure_of_a_new_entry(planted, tmp_path):
    cli("reduce", write_onnx(tmp_path, ELU), "-c", planted, "-o", tmp_path / "out")
    done = cli("add", tmp_path / "out", "--name", "elu", "--corpus", tmp_path / "corpus", "-c", planted)
    assert "Its cure: Elu" in done.stdout
    assert find_entry("elu", [tmp_path / "corpus"]).record.cure == ["Elu: as a formula"]


def test_squares_that_overflow_float16_are_scaled_down(judge, tmp_path):
    (runner := tmp_path / "half.py").write_text(HALF)
    norm = """g (float[2,4] x) => (float[2,4] y) <float two = {2}, float epsilon = {0.001}> {
        p = Pow(x, two) m = ReduceMean<axes = [-1]>(p) a = Add(m, epsilon) s = Sqrt(a) y = Div(x, s) }"""
    np.savez(tmp_path / "model.npz", x=np.float32([[900, -300, 20, 1], [-2, 30, 10, 5]]))
    result = fixed(judge, write_onnx(tmp_path, norm, opsets='"": 17'), runner, tmp_path / "out")
    assert (result.outcome_before, result.outcome) == ("lossy", "pass")
    assert [change.cure for change in result.changes] == [["Sqrt: scale down"]]


def test_check_and_reduce_name_a_private_entry_and_the_corpus_run_checks_its_cure(planted, tmp_path):
    private_entry(corpus := tmp_path / "corpus", "elu", "Elu: as a formula")
    flags = write_onnx(tmp_path, ELU), "-c", planted, "--corpus", corpus
    assert json.loads(cli("check", *flags, "--json").stdout)["known"] == ["elu"]
    said = cli("reduce", *flags, "-o", tmp_path / "out").stdout
    assert "It is a known bug: elu" in said and "Next: nnrepro fix" in said
    private_entry(corpus, "broken", "Elu: write out defaults")
    run = nnrepro("run", "-c", planted, "--corpus", corpus, "-k", "cure-", "-v")
    assert "1 failed, 1 passed" in run.stdout and "does not apply to its model" in run.stdout


def test_a_fault_among_ops_that_no_input_reaches_is_cured_by_storing_their_results(judge, planted, tmp_path):
    graph = """g (float[3] x) => (float[3] y) <float[3] k = {1, 2, 3}>
        { s = Shape(x) c = Cast<to = 1>(s) m = Mul(c, k) t = Sin(m) e = Exp(t) y = Add(x, e) }"""
    result = fixed(judge, write_onnx(tmp_path, graph), planted, tmp_path / "out")
    assert result.passes and [change.cure for change in result.changes] == [["Every op: store its result"]]
    assert [node.op_type for node in onnx.load(result.folder / "model.onnx").graph.node] == ["Identity", "Add"]
