"""Torch-TensorRT, from an exported program or from TorchScript. It needs a GPU even to compile."""

from __future__ import annotations

import contextlib
import inspect
import logging
import logging.handlers
import re
import sys
from typing import Any, Callable

from nnrepro.runners.interface import Fallback, NotApplicable, Runner, Unavailable, Unsupported, stage

NARROWED = {"float32": ["float16"], "float64": ["float32", "float16"], "int64": ["int32"]}
"""The dtypes in which an engine may return each of these, as it was told it could."""


def prepare(kind: str) -> None:
    # Not torch_tensorrt: importing it creates a CUDA context, which a fork does not survive.
    with contextlib.suppress(ImportError):  # old releases have only TorchScript
        from nnrepro.runners.torch_export import import_exporter

        import_exporter()


def _from_torchscript(module: Any, inputs: tuple[Any, ...], dtype: Any) -> Any:
    import torch_tensorrt

    from nnrepro.runners.torch_trace import trace

    if not hasattr(torch_tensorrt, "ts"):
        raise Unavailable("this build of torch-tensorrt has no TorchScript frontend; use ir=dynamo")
    traced = trace(module, inputs)
    stage("compile")
    flags = {"min_block_size": 1, "require_full_compilation": True, "truncate_long_and_double": True}
    compiled = torch_tensorrt.compile(
        traced, ir="ts", inputs=list(inputs), enabled_precisions={dtype}, disable_tf32=True, **flags
    )
    if "tensorrt::execute_engine" not in str(compiled.graph):
        raise Fallback("Torch-TensorRT built no engine")
    return compiled


def _from_export(module: Any, inputs: tuple[Any, ...], dtype: Any) -> Any:
    import torch
    import torch_tensorrt

    from nnrepro.runners.torch_export import export

    if not hasattr(getattr(torch_tensorrt, "dynamo", None), "trace"):
        raise Unavailable("this torch-tensorrt takes no exported programs; use ir=ts")
    if isinstance(module, torch.jit.ScriptModule):
        raise NotApplicable("ir=dynamo takes no TorchScript; use ir=ts")
    program = export(module, inputs)
    flags: dict[str, Any] = {"min_block_size": 1, "require_full_compilation": True, "pass_through_build_failures": True}
    # From 2.10, networks are strongly typed. Unknown keywords are ignored, so the signature has to say which to use.
    if "enable_autocast" not in inspect.signature(torch_tensorrt.dynamo.compile).parameters:
        flags.update(enabled_precisions={dtype})
    elif dtype != torch.float32:
        flags.update(enable_autocast=True, autocast_low_precision_type=dtype)
    # Only the partitioner's debug log names the operators that have no converter.
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("torch_tensorrt.dynamo.partitioning").addHandler(log)
    logging.getLogger("torch_tensorrt.dynamo.partitioning").setLevel(logging.DEBUG)
    stage("compile")
    try:
        compiled = torch_tensorrt.dynamo.compile(program, inputs, disable_tf32=True, truncate_double=True, **flags)
        parts = [name for name, _ in compiled.named_children()]
    except AssertionError as error:
        if "require_full_compilation" not in str(error):
            raise
        parts = ["_run_on_gpu"]
    is_split = any("_run_on_gpu" in name for name in parts)
    if not is_split and any(name.startswith(("_run_on_acc", "fused_")) for name in parts):
        return compiled
    lists = [record.getMessage() for record in log.buffer if "Unsupported or Excluded Nodes" in record.getMessage()]
    if refused := re.findall(r"- (?:torch\.ops\.)?(\S+) \+ Operator Count", "\n".join(lists)):
        raise Unsupported(*sorted(set(refused)))
    raise Fallback("Torch-TensorRT left part of the graph to PyTorch" if is_split else "Torch-TensorRT built no engine")


def compile_torch(module: Any, inputs: tuple[Any, ...], ir: str, precision: str) -> Callable[..., Any]:
    import torch

    from nnrepro.runners.torch_models import dtype_name, tensors_in, to_numpy

    try:
        import torch_tensorrt  # noqa: F401
    except Exception as error:
        raise Unavailable(f"torch-tensorrt needs a GPU even to compile, and does not load here: {error}") from None
    if not torch.cuda.is_available():
        raise Unavailable("torch-tensorrt needs a GPU even to compile, and there is none here")
    declared = [dtype_name(tensor) for tensor in tensors_in(module(*[tensor.clone() for tensor in inputs]))]
    module, inputs = module.cuda(), tuple(tensor.cuda().contiguous() for tensor in inputs)
    dtype = torch.float16 if precision == "fp16" else torch.float32
    compiled = _from_torchscript(module, inputs, dtype) if ir == "ts" else _from_export(module, inputs, dtype)

    def run(*inputs: Any) -> list[Any]:
        outputs = [to_numpy(t) for t in tensors_in(compiled(*[tensor.cuda().contiguous() for tensor in inputs]))]
        for position, (output, name) in enumerate(zip(outputs, declared)):
            if output.dtype.name in NARROWED.get(name, ()):
                outputs[position] = output.astype(name)
        return outputs

    return run


RUNNER = Runner(
    name="torch-tensorrt",
    distribution="torch-tensorrt",
    install="pip install torch-tensorrt, and a GPU",
    prepare=prepare,
    compile_torch=compile_torch,
    options={"ir": ["dynamo", "ts"], "precision": ["fp32", "fp16"]},
    refusals=[r"^Unsupported operator: ([\w:.]+)"],
    reason_in_log={"compile": r"^ERROR: ?\[Torch-TensorRT[^\]]*\] - (.+)"},
    takes_torchscript=True,
    precision=lambda options: "float16" if options["precision"] == "fp16" else "float32",
    tried=False,
)
