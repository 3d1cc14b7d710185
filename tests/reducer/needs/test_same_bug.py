"""A reduction ends at the user's own bug, though simplifying the model creates another. The faults are planted."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from small_graphs import FAILS, PASSES, InProcessReferences, chain, mismatch, parse, verdict_of
from support import Planted, nnrepro, reduce_planted, write_onnx

from nnrepro.core.errors import OwnFault
from nnrepro.core.needs import Need
from nnrepro.core.verdict import Outcome
from nnrepro.entries.entry import load_entry
from nnrepro.reducer.needs.facts import Facts
from nnrepro.reducer.needs.same_bug import Failing


def steps(fragment):
    """Run a model, and describe each node as a fault sees it."""
    model = fragment.model
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(model).run(None, fragment.inputs, intermediate=True)
    constants = {tensor.name for tensor in model.graph.initializer}
    made_by = {node.output[0]: node.op_type for node in model.graph.node}
    return [
        SimpleNamespace(
            op=node.op_type,
            x=values[node.input[0]],
            after=made_by.get(node.input[0]),
            has_constant=not constants.isdisjoint(node.input),
            **{one.name: onnx.helper.get_attribute_value(one) for one in node.attribute},
        )
        for node in model.graph.node
    ]


class WrongValues(Planted):
    """Each fault takes a step. It returns `True` for wrong values, which all look alike, or else its own verdict."""

    def __init__(self, *faults):
        super().__init__(SimpleNamespace(references=InProcessReferences()), faults)

    def check(self, case):
        try:
            answers = [fault(step) for step in steps(case.fragment) for fault in self.fault]
        except (TypeError, ValueError, IndexError, RuntimeError, AssertionError):
            return verdict_of(Outcome.INVALID)
        answer = next(filter(None, answers), PASSES)
        return answer if hasattr(answer, "outcome") else mismatch()


def shows(fault, folder):
    return any(map(fault, steps(load_entry(folder).fragment())))


def pools(step):
    return step.op == "AveragePool"


FIRST = {
    "attribute": lambda step: pools(step) and getattr(step, "ceil_mode", 0),
    "size": lambda step: pools(step) and step.x.shape[1] >= 3,
    "value": lambda step: pools(step) and (step.x < 0).any(),
    "fusion": lambda step: pools(step) and step.after == "Sin",
}
SECOND = {
    "size": lambda step: pools(step) and step.x.shape[-1] == 1,
    "rank": lambda step: pools(step) and step.x.ndim == 3,
    "attribute": lambda step: pools(step) and not getattr(step, "count_include_pad", 0),
    "dtype": lambda step: pools(step) and step.x.dtype == np.float32,
    "neighbour": lambda step: pools(step) and step.after is None,
}


@settings(max_examples=12, phases=[Phase.generate])
@given(st.sampled_from(list(FIRST)), st.sampled_from(list(SECOND)), st.integers(3, 5), st.integers(4, 7))
@pytest.mark.slow
def test_it_ends_at_the_first_of_any_two_faults(tmp_path_factory, first, second, channels, size):
    text = f"""g (double[1,{channels},{size},{size}] x) => (double[1,{channels},?,?] y) {{ a = Neg(x) b = Sin(a)
        c = AveragePool<kernel_shape = [2, 2], ceil_mode = 1, count_include_pad = 1>(b) y = Tanh(c) }}"""
    folder = tmp_path_factory.mktemp("pair")
    values = np.linspace(-1, 1, channels * size * size).reshape(1, channels, size, size)
    np.savez(folder / "model.npz", x=values)
    result = reduce_planted(None, write_onnx(folder, text), WrongValues(FIRST[first], SECOND[second]), folder / "out")
    assert shows(FIRST[first], result.folder) and not shows(SECOND[second], result.folder)
    assert result.ops_after == (2 if first == "fusion" or second == "neighbour" else 1)


POOL = "g (float[1,4,6] x) => (float[1,4,5] y) { y = AveragePool<kernel_shape = [2], ceil_mode = 1>(x) }"


def test_the_bug_that_it_slid_to_is_kept_and_not_credited_to_the_user(tmp_path):
    faults = WrongValues(FIRST["attribute"], SECOND["size"])
    result = reduce_planted(None, write_onnx(tmp_path, POOL), faults, tmp_path / "out")
    assert result.conditions == ["AveragePool: fails with ceil_mode = 1, passes with 0"]
    assert shows(SECOND["size"], result.folder / "side-finds/1")
    assert any("not taken for your bug" in note for note in result.notes)


def test_all_tells_two_bugs_in_one_op_apart_and_reduces_no_fallback(tmp_path):
    text = """g (float[1,1,6] x) => (float[1,1,?] y) { a = AveragePool<kernel_shape = [2], ceil_mode = 1>(x) b = Erf(a)
        c = AveragePool<kernel_shape = [2], ceil_mode = 1>(b)
        y = AveragePool<kernel_shape = [2], count_include_pad = 1>(c) }"""
    falls_back = replace(verdict_of(Outcome.FALLBACK), message="left to the host: Erf")

    class Faults(WrongValues):
        def check(self, case):
            verdict = super().check(case)
            return falls_back if verdict is PASSES and "Erf" in str(case.fragment.model) else verdict

    faults = Faults(FIRST["attribute"], lambda step: getattr(step, "count_include_pad", 0))
    results = reduce_planted(None, write_onnx(tmp_path, text), faults, tmp_path / "out", every_bug=True)
    assert sorted([need.name for need in result.needs] for result in results) == [["ceil_mode"], ["count_include_pad"]]


def test_a_result_is_not_called_minimal_after_a_failure_of_our_own(tmp_path):
    class Breaking(WrongValues):
        def check(self, case):
            if len(case.fragment.model.graph.node) == 1:
                raise OwnFault("the worker was killed")
            return super().check(case)

    path = write_onnx(tmp_path, "g (float[2] x) => (float[2] y) { a = Relu(x) y = Sin(a) }")

    def fault(step):
        return step.op == "Sin" and FAILS

    result = reduce_planted(None, path, Breaking(fault), tmp_path / "out")
    assert (result.ops_after, result.stop_reason) == (2, "unsettled")
    resumed = reduce_planted(None, path, WrongValues(fault), tmp_path / "out", resume=True)
    assert (resumed.ops_after, resumed.stop_reason) == (1, "minimal")


def resize(attribute, **need):
    text = f"g (float[2] x) => (float[4] y) <float[1] s = {{2}}> {{ y = Resize<{attribute}>(x, , s) }}"
    return Failing(["mismatch at compare: values"], Facts(*parse(text)), [Need(op="Resize", kind="attribute", **need)])


@pytest.mark.parametrize(
    ("attribute", "is_same"), [('nearest_mode = "floor"', False), ('mode = "linear", nearest_mode = "floor"', True)]
)
def test_two_failures_of_one_op_are_the_same_bug_only_if_each_has_what_the_other_needs(attribute, is_same):
    linear = resize('mode = "linear"', name="mode", fails=["linear"], passes=["nearest"])
    own = "linear" if is_same else "nearest"
    other = resize(attribute, name="mode", fails=[own], passes=[{"linear": "nearest", "nearest": "linear"}[own]])
    assert linear.is_same_bug(other) == other.is_same_bug(linear) == is_same


def test_dropping_other_operands_of_a_concat_is_no_slide(tmp_path):
    text = "g (float[2] x, float[2] z) => (float[8] y) { a = Sin(x) y = Concat<axis = 0>(z, x, z, a) }"

    class FedBySin(WrongValues):
        def check(self, case):
            nodes = case.fragment.model.graph.node
            sines = {node.output[0] for node in nodes if node.op_type == "Sin"}
            return mismatch() if any(n.op_type == "Concat" and sines & set(n.input) for n in nodes) else PASSES

    result = reduce_planted(None, write_onnx(tmp_path, text), FedBySin(), tmp_path / "out")
    assert result.history[-1][1:] == (2, 2) and not result.notes


@pytest.mark.parametrize(("ops", "is_same"), [("Sin Neg", True), ("Cos", False)])
def test_one_vague_message_does_not_make_other_ops_the_same_bug(ops, is_same):
    one, other = (Failing(["crash at compile: SIGABRT: it broke"], Facts(*parse(chain(own)))) for own in ("Sin", ops))
    assert one.is_same_bug(other) == is_same


def test_a_wrong_result_of_which_only_the_op_is_known_is_not_every_bug_with_that_op():
    one, other = (Failing(["mismatch at compare"], Facts(*parse(chain(ops)))) for ops in ("Sin", "Sin Neg"))
    assert not one.is_same_bug(other) and not other.is_same_bug(one)


@pytest.mark.slow
def test_a_layer_norm_is_not_reduced_to_the_shorter_pattern_of_another_fusion(tmp_path):
    """Without its mean, the pattern is an RMS norm, which a second pass fuses just as wrongly."""
    done = nnrepro("reduce", "ort_layernorm_keepdims0", "-c", "onnxruntime", "-o", tmp_path / "out", "--json")
    result = json.loads(done.stdout)
    assert result["ops_after"] == 9 and "LayerNormFusionL1" in result["passes"] and result["workaround"]
