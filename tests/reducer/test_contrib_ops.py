import onnx
from support import needs, ops_of, reduce_planted, write_onnx

from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file

OPSETS = '"": 17, "com.microsoft": 1'
BODY = """g (float[2,n] x, float[n] b, float[n,4] w) => (float[2,4] y) {
    r = Relu(x)
    t = com.microsoft.BiasGelu(r, b)
    u = MatMul(t, w)
    y = Neg(u)
}"""


def test_the_unknown_op_is_blamed_and_not_the_one_that_reads_its_untyped_result(judge, tmp_path, monkeypatch):
    needs("iree")
    monkeypatch.chdir(tmp_path)
    path = write_onnx(tmp_path, BODY, opsets=OPSETS).relative_to(tmp_path)
    verdict = judge.check(Case(load_file(path), parse_compiler("iree")))
    assert verdict.signature.operators == ("onnx.BiasGelu",)


def test_a_contrib_op_reduces_to_a_valid_typed_model(judge, tmp_path):
    def fault(model):
        return any(node.op_type == "BiasGelu" for node in model.graph.node) and "no such op"

    reduce_planted(judge, write_onnx(tmp_path, BODY, opsets=OPSETS), fault, tmp_path / "out")
    assert ops_of(tmp_path / "out/model.onnx") == ["BiasGelu"]
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    assert onnx.load(tmp_path / "out/model.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_value == 1
