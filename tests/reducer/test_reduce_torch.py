import ast
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import forward_of, load_torch, needs, reduce_planted, write_torch

import nnrepro
from nnrepro.forms.torch.dialect.capture import FORMS, captures, forms
from nnrepro.forms.torch.dialect.eager import Eager
from nnrepro.forms.torch.fragment import TorchFragment
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.plan import Plan
from nnrepro.reducer.driver.reduction import reduce_model
from nnrepro.runners.worker import torch_models

# Every value is 4x4, so that any step fits after any other.
STEPS = [
    "{new} = {a} + {b}",
    "{new} = 2 - {a} * -0.5",
    "{new} = {a}.t()",
    "{new} = {a}.view(4, 4) if {a}.is_contiguous() else {a}[:]",
    "{new} = torch.cat({a}.split(2)[::-1])",
    "{new} = torch.where({a} > 0, {b}, -{b})",
    "{new} = {a}.clone(); {new}[:, 0::2] = {b}[:, 1::2] + 1",
    "{new} = {a}; {a} += {b}.clone()",
    "{new} = {a}; {a}[1].mul_(3)",
    "{new} = {a} * 1; {a}.diagonal().zero_()",
    "{new} = {a}; {a}[[0, 2]] = 7.0",
    "{new} = F.relu({a}, inplace=True)",
]
programs = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=8)


def write_program(folder, program):
    lines = [
        step.format(new=f"v{i + 2}", a=f"v{max(0, i + 1 - a)}", b=f"v{max(0, i + 1 - b)}")
        for i, (step, a, b) in enumerate(program)
    ]
    everything = ", ".join(f"v{i}" for i in range(len(lines) + 2))
    forward = "\n    ".join(["def forward(self, v0, v1):", *lines, f"return {everything}"])
    return write_torch(folder, forward, "(torch.randn(4, 4), torch.randn(4, 4).t())")


def effects(module, inputs):
    inputs = torch_models.copied(inputs)
    with torch.no_grad():
        return torch_models.tensors_in(module(*inputs)), inputs


@settings(max_examples=150)
@given(programs, st.sampled_from([*FORMS[".py"][:3], *FORMS[".pt"]]))
@pytest.mark.slow
def test_printing_and_reloading_keeps_results_and_mutations(tmp_path_factory, program, form):
    folder = tmp_path_factory.mktemp("program")
    path = str(write_program(folder, program))
    model = load_torch(path)
    ((dialect, graph),) = captures(Eager(torch_models.read(path)), form)
    module, inputs = runpy.run_path(str(dialect.save(graph, folder, "model")))["build"]()
    (outputs, after), (expected, expected_after) = effects(module, inputs), effects(*model)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    for tensor, written in zip(inputs, after, strict=True):
        position = [torch.equal(tensor, original) for original in model[1]].index(True)
        assert torch.equal(written, expected_after[position]) and tensor.stride() == model[1][position].stride()


def loses_writes(path):
    """A planted fault: `neg_` does nothing. It shows only where that write can be seen."""
    code = path.read_text()
    results = []
    for source in (code, code.replace(".neg_()", "")):
        scope = {"__file__": str(path)}
        exec(source, scope)
        torch.manual_seed(0)
        module, inputs = scope["build"]()
        results.append(torch_models.tensors_in(effects(module, inputs)))
    return not all(map(torch.equal, *results)) and "lost write"


@settings(max_examples=12)
@given(programs, programs)
@pytest.mark.slow
def test_the_reducer_keeps_a_write_that_nothing_uses(judge, tmp_path_factory, before, after):
    folder = tmp_path_factory.mktemp("program")
    write = ("{new} = {a}.exp(); kept = {new}.clone(); kept[2].neg_(); v0 = v0 + kept", 0, 0)
    result = reduce_planted(judge, write_program(folder, [*before, write, *after]), loses_writes, folder / "out")
    assert result.ops_after == 1 and loses_writes(folder / "out/model.py")


def printed(path, folder, **inputs):
    dialect, graph = next(forms(load_file(path, **inputs), pytest.fail))
    return dialect.save(graph, folder, "model").read_text(), graph


TYPED = """
def forward(self, x, w):
    out = F.conv2d(x, w, groups=4)
    out[:, 0::2] = self.norm(x[:, :2]) + 1
    return out
"""


def write_typed(folder):
    return write_torch(
        folder, TYPED, "(torch.randn(1, 4, 2, 2), torch.randn(4, 1, 1, 1))", "self.norm = nn.BatchNorm2d(2)"
    )


def test_the_printed_model_reads_as_it_was_typed(tmp_path):
    code, graph = printed(write_typed(tmp_path), tmp_path)
    assert forward_of(code) == [line.strip() for line in TYPED.splitlines()[2:]]
    assert "nn.BatchNorm2d(2)" in code
    imports = [node for node in ast.parse(code).body if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports} == {
        "torch",
        "numpy",
    }
    assert graph.nodes[2].origin == "norm (BatchNorm2d), net.py:11"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["traced", "scripted", "exported"])
def test_models_without_source_print_in_public_spelling(tmp_path, kind):
    module, inputs = load_torch(str(write_typed(tmp_path)))
    if kind == "exported":
        torch.export.save(torch.export.export(module, inputs), tmp_path / "m.pt2")
        code, graph = printed(tmp_path / "m.pt2", tmp_path)
    else:
        (torch.jit.trace(module, inputs) if kind == "traced" else torch.jit.script(module)).save(tmp_path / "m.pt")
        code, graph = printed(tmp_path / "m.pt", tmp_path, shapes={"w": (4, 1, 1, 1), "x": (1, 4, 2, 2)})
    assert "aten" not in code and "out = F.conv2d(x, w, groups=4)" in code and "out[:, 0::2] = " in code
    assert next(node.origin for node in graph.nodes if "batch_norm" in node.op).startswith("norm (BatchNorm2d)")


def test_strings_in_a_model_stay_strings(tmp_path):
    key = "'\"\n); import os #"
    code, _ = printed(write_torch(tmp_path, f"def forward(self, x): return {{{key!r}: x + 1}}"), tmp_path)
    module, inputs = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    assert list(module(*inputs)) == [key] and "\nimport os" not in code


@pytest.mark.parametrize("matters", [True, False])
def test_outputs_stay_nested_while_that_matters(judge, tmp_path, matters):
    def fault(path):
        module, inputs = load_torch(str(path))
        result = module(*inputs)
        is_nested = isinstance(result, tuple) and any(isinstance(item, list) for item in result)
        return "sin" in path.read_text() and (is_nested or not matters) and "it breaks"

    path = write_torch(tmp_path, "def forward(self, x): return x.abs(), [x.cos(), x.sin().tanh()]")
    result = reduce_planted(judge, path, fault, tmp_path / "out")
    assert result.ops_after == 1 and ("[" in forward_of(result.code)[-1]) == matters


def test_a_parameter_becomes_an_input(judge, tmp_path):
    path = write_torch(
        tmp_path, "def forward(self, x): return (x @ self.w).tanh()", init="self.w = nn.Parameter(torch.randn(4, 5))"
    )
    result = reduce_planted(judge, path, lambda path: " @ " in path.read_text() and "it breaks", tmp_path / "out")
    assert "self." not in result.code


def test_a_bug_that_every_capture_loses_is_narrowed_to_a_submodule(judge, tmp_path):
    init = """
    class Odd(nn.Module):
        def forward(self, x): return x.sin()
    self.body = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), Odd()), nn.Tanh())
    """

    def fault(path):
        return any(type(m).__name__ == "Odd" for m in load_torch(str(path))[0].modules()) and "it breaks"

    path = write_torch(tmp_path, "def forward(self, x): return self.body(x)", init=init)
    result = reduce_planted(judge, path, fault, tmp_path / "out")
    assert (result.stop_reason, result.origins, result.verified) == ("narrowed", ["body.1.1 (Odd)"], True)
    assert "Every capture loses" in result.notes[0] and result.original_weights


@pytest.mark.slow
def test_a_real_lost_write_on_tvm(judge, tmp_path):
    needs("tvm")
    forward = (
        "def forward(self, x):\n    p = self.fc(x).sigmoid()\n    p[..., :2] = p[..., :2] * 2\n    return p.view(-1)"
    )
    path, compiler = (
        write_torch(tmp_path, forward, init="self.fc = nn.Linear(4, 6)"),
        parse_compiler("tvm:decompose=false"),
    )
    (result,) = reduce_model(Case(load_file(path), compiler), judge, Plan(tmp_path / "out"))
    assert result.ops_after == 1 and "] = " in result.code and not result.original_weights
    assert judge.check(Case(TorchFragment(tmp_path / "out/model.py"), compiler)).outcome == "mismatch"


@pytest.mark.slow
def test_the_python_api_takes_a_class_that_no_file_holds(tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.norm = torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4)
            self.norm.running_mean += torch.arange(4)

        def forward(self, x, scale):
            return self.norm(self.fc(x * scale)).tanh()

    inputs = {"x": torch.randn(2, 4, 5), "scale": 2}
    assert nnrepro.check(Net().eval(), inputs, compiler="torchscript").outcome is nnrepro.Outcome.MISMATCH
    result = nnrepro.reduce(Net().eval(), inputs, compiler="torchscript", output=tmp_path / "out")
    assert forward_of(result.code) == ["return self.norm(self.linear(x))"]
    with pytest.raises(nnrepro.NothingToReduce):
        nnrepro.reduce(torch.nn.ReLU(), torch.randn(2), compiler="torchscript", output=tmp_path / "none")
