"""Each rewrite of a PyTorch call computes the same, or leaves the call alone."""

import numpy as np
import pytest
from small_graphs import STORE
from support import write_torch

from nnrepro.forms.torch.rewrites import mender
from nnrepro.load.loading import load_file
from nnrepro.reducer.fix.draft import Draft
from nnrepro.reducer.ir.dialect import GraphRequest


def rewritten(folder, rule, body, **more):
    """Return the graph after the rule, having seen that it gives the model's results. It is `None` if nothing fits."""
    path = write_torch(folder, f"def forward(self, x): {body}", **more)
    draft = Draft.of(mender(load_file(path), GraphRequest(None, STORE)))
    graph = draft.mender.rewritten(draft.graph, rule, draft.graph.keys, draft.values)
    if graph is draft.graph:
        return None
    results = (draft.mender.results(one, None) for one in (draft.graph, graph))
    for wanted, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    return graph


@pytest.mark.parametrize("seed", range(8))
def test_writes_into_drawn_slices_become_a_cat(tmp_path, seed):
    rng = np.random.RandomState(seed)
    slices = [rng.choice([":2", "1:3", "-2:", "1::2", "0::3", "2:-1"]) for _ in range(2)]
    indices = [rng.choice(["..., {}", "{}", ":, {}"]).format(part) for part in slices]
    writes = "; ".join(f"y[{index}] = y[{index}] * {number}" for number, index in enumerate(indices, 2))
    graph = rewritten(tmp_path, "as a cat", f"y = x.sin(); {writes}; return y, y.sum()", inputs="torch.randn(6, 6, 6)")
    assert not any(node.writes for node in graph.nodes)


@pytest.mark.parametrize(
    "body", ["x[:1] = x[1:2] * 2; return x + 1", "y = x.sin(); row = y[0]; y[:1] = x[:1]; return row + 1"]
)
def test_a_write_that_the_caller_or_a_view_sees_stays(tmp_path, body):
    assert rewritten(tmp_path, "as a cat", body) is None


def test_a_batch_norm_becomes_a_formula(tmp_path):
    init = "self.norm = nn.BatchNorm1d(4, eps=0.1)\nfor t in self.norm.state_dict().values(): t += 2"
    assert rewritten(tmp_path, "as a formula", "return self.norm(x)", init=init).ops == 2


def test_each_group_becomes_a_convolution(tmp_path):
    init = "self.w, self.b = nn.Parameter(torch.randn(6, 2, 3)), nn.Parameter(torch.randn(6))"
    body = "return F.conv1d(x, self.w, self.b, padding=1, groups=2)"
    graph = rewritten(tmp_path, "each group alone", body, init=init, inputs="torch.randn(1, 4, 5)")
    assert sum(node.call.name == "conv1d" for node in graph.nodes) == 2


def test_a_copy_into_a_slice_becomes_a_cat(tmp_path):
    body = "y = torch.zeros_like(x); y[:, 0::2].copy_(x[:, 1::2] + 1); return y"
    graph = rewritten(tmp_path, "as a cat", body, inputs="torch.randn(3, 4)")
    assert not any(node.writes for node in graph.nodes)


@pytest.mark.parametrize("seed", range(4))
def test_a_drawn_convolution_becomes_a_matrix_product(tmp_path, seed):
    stride, padding, dilation, groups = (int(n) for n in np.random.RandomState(seed).randint(1, 3, 4))
    init = f"self.w, self.b = nn.Parameter(torch.randn(6, {4 // groups}, 3, 2)), nn.Parameter(torch.randn(6))"
    body = f"return F.conv2d(x, self.w, self.b, {stride}, ({padding}, 0), dilation={dilation}, groups={groups})"
    graph = rewritten(tmp_path, "as a matrix product", body, init=init, inputs="torch.randn(2, 4, 7, 6)")
    assert all(node.call.name != "conv2d" for node in graph.nodes)


def test_narrow_integers_wrap_round_as_before(tmp_path):
    inputs = "torch.tensor([-128, -3, 100, 127], dtype=torch.int8)"
    assert rewritten(tmp_path, "in wider integers", "return (x + 90) * x", inputs=inputs).ops == 7
