"""The usual ways to compare: `numpy.allclose`, and PyTorch's `same`. Their references owe nothing to nnrepro's."""

import copy

import ml_dtypes
import numpy as np
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from torch._dynamo.utils import same

from nnrepro.core.arrays import is_float
from verdict_cases import onnx_models, torch_models

ALLCLOSE = {"float32": (1e-4, 1e-5), "float16": (1e-2, 1e-3), "bfloat16": (5e-2, 1e-2)}
"""The relative and the absolute tolerance. 8-bit results get one step, and integers must be equal."""
SAME = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 1e-2}
"""The `tol` of `same`. That of float32 is its default."""


def _run_onnx(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def _run_torch(model, inputs):
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.no_grad():
        returned = model(*inputs)
    outputs = returned if isinstance(returned, tuple) else [returned]
    state = [buffer for name, buffer in model.named_buffers() if not torch.equal(buffer, before[name])]
    parts = {"outputs": outputs, "inputs": inputs, "state": state}
    return {part: [torch_models.to_array(tensor) for tensor in tensors] for part, tensors in parts.items()}


def _tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


class Peers:
    """Holds what a model computes in its own dtype and in float64, in the form of a compiler's run."""

    def __init__(self, reference, exact, step=0.0):
        self._reference = reference
        self._exact = exact
        self._step = step

    @classmethod
    def for_onnx(cls, graph, dtype):
        wide_model, wide_inputs = onnx_models.build(graph, dtype, widen=True)
        exact = ReferenceEvaluator(wide_model).run(None, wide_inputs)
        if dtype == "bfloat16":
            # ONNX Runtime lacks these kernels, and the sums of onnx.reference stall in bfloat16.
            reference = [array.astype(ml_dtypes.bfloat16) if is_float(array) else array for array in exact]
        else:
            reference = _run_onnx(*onnx_models.build(graph, dtype))
        step = 0.0
        last = wide_model.graph.node[-1]
        if last.op_type == "DequantizeLinear":
            step = 1.001 * graph.constants[last.input[1]]
        return cls({"outputs": reference}, {"outputs": exact}, step)

    @classmethod
    def for_torch(cls, name, dtype, seed):
        model, inputs = torch_models.make(name, dtype, seed)
        wide_inputs = [tensor.double() if tensor.is_floating_point() else tensor.clone() for tensor in inputs]
        exact = _run_torch(copy.deepcopy(model).double(), wide_inputs)
        return cls(_run_torch(model, inputs), exact)

    def _allclose(self, got, wanted, exact):
        if is_float(wanted):
            rtol, atol = ALLCLOSE[wanted.dtype.name]
            atol = max(atol, self._step)
        else:
            rtol, atol = 0, (1 if wanted.dtype == np.uint8 else 0)
        return np.allclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol, equal_nan=True)

    def _same(self, got, wanted, exact):
        if is_float(exact):
            exact = exact.astype(np.float64)
        tol = SAME.get(wanted.dtype.name, 1e-4)
        return same(_tensor(wanted), _tensor(got), _tensor(exact), tol=tol, log_error=lambda *message: None)

    def outcomes(self, runs):
        """Return each peer's outcome, over every array of every run."""
        arrays = []
        for run in runs:
            for part in run.keys() & self._reference.keys():
                arrays += zip(run[part], self._reference[part], self._exact[part], strict=True)
        outcomes = {}
        for name, agrees in {"allclose": self._allclose, "same": self._same}.items():
            passes = all(got.shape == wanted.shape and agrees(got, wanted, exact) for got, wanted, exact in arrays)
            outcomes[name] = "pass" if passes else "mismatch"
        return outcomes
