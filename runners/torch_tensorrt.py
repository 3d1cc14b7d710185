"""Torch-TensorRT, from an exported program or from TorchScript. It needs a GPU even to compile."""

from __future__ import annotations

import contextlib
import inspect
import logging
import logging.handlers
import re
import sys
from typing import Any, Callable

from nnrepro.runners.interface import (
    DEVICE,
    NEEDS_DEVICE,
    Capture,
    Fallback,
    IssueForm,
    NotApplicable,
    Runner,
    Setup,
    Unavailable,
    Unsupported,
    has_nvidia_gpu,
    partly_on_host,
    stage,
)
from nnrepro.runners.tensorrt import REASON, SOURCE_ONLY
from nnrepro.runners.worker.flags import require_keywords
from nnrepro.runners.worker.torch_trace import RUN_REASON, trace

NARROWED = {"float32": ["float16"], "float64": ["float32", "float16"], "int64": ["int32"]}
"""Our settings allow an engine to return an output of each of these dtypes in a narrower one."""
COMPILE_REASONS = [
    r"(?:\[TRT\] \[E\]|^ERROR: ?\[Torch-TensorRT[^\]]*\] -) (?!Method requested cannot be compiled by)" + REASON,
    r"^(?P<fallback>There is no work to be done)",
]
"""The exceptions say little, so these find the reason in the log."""


def prepare(kind: str) -> None:
    # Not torch_tensorrt: importing it creates a CUDA context, which a fork does not survive.
    with contextlib.suppress(ImportError):  # old releases have only TorchScript
        from nnrepro.runners.worker.torch_export import import_exporter

        import_exporter()


def _from_torchscript(module: Any, inputs: tuple[Any, ...], dtype: Any, flags: dict[str, Any]) -> Any:
    import torch_tensorrt

    if not hasattr(torch_tensorrt, "ts"):
        raise Unavailable("this build of torch-tensorrt has no TorchScript frontend; use ir=dynamo")
    traced = trace(module, inputs)
    stage("compile")
    keywords = {"min_block_size": 1, "require_full_compilation": True, "truncate_long_and_double": True}
    keywords.update(disable_tf32=True)
    if flags:
        require_keywords(flags, torch_tensorrt.ts.compile, ["inputs", "enabled_precisions"])
        keywords.update(flags)
    compiled = torch_tensorrt.compile(traced, ir="ts", inputs=list(inputs), enabled_precisions={dtype}, **keywords)
    if "tensorrt::execute_engine" not in str(compiled.graph):
        raise Fallback("Torch-TensorRT built no engine")
    return compiled


def _from_export(module: Any, inputs: tuple[Any, ...], dtype: Any, flags: dict[str, Any]) -> Any:
    import torch
    import torch_tensorrt

    from nnrepro.runners.worker.torch_export import export

    if not hasattr(getattr(torch_tensorrt, "dynamo", None), "trace"):
        raise Unavailable("this torch-tensorrt takes no exported programs; use ir=ts")
    if isinstance(module, torch.jit.ScriptModule):
        raise NotApplicable("ir=dynamo takes no TorchScript; use ir=ts")
    program = export(module, inputs)
    keywords: dict[str, Any] = {
        "min_block_size": 1,
        "pass_through_build_failures": True,
    }
    # Unknown keywords are ignored, so the signature has to say which this release takes.
    taken = inspect.signature(torch_tensorrt.dynamo.compile).parameters
    if "debug" in taken:  # before 2.8, the operators that have no converter are logged only with it
        keywords.update(debug=True)
    if "enable_autocast" not in taken:  # from 2.10, networks are strongly typed
        keywords.update(enabled_precisions={dtype})
    elif dtype != torch.float32:
        keywords.update(enable_autocast=True, autocast_low_precision_type=dtype)
    keywords.update(disable_tf32=True, truncate_double=True)
    if flags:
        require_keywords(flags, torch_tensorrt.dynamo.compile, ["inputs", "enabled_precisions"])
        keywords.update(flags)
    # Only the partitioner's debug log names the operators that have no converter.
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("torch_tensorrt.dynamo.partitioning").addHandler(log)
    logging.getLogger("torch_tensorrt.dynamo.partitioning").setLevel(logging.DEBUG)
    # TensorRT's own errors go to this logger, and only a bare assert fails. Print them as TensorRT would.
    printer = logging.StreamHandler()
    printer.setLevel(logging.WARNING)
    printer.setFormatter(logging.Formatter("[TRT] [%(levelname).1s] %(message)s"))
    logging.getLogger("torch_tensorrt [TensorRT Conversion Context]").addHandler(printer)
    stage("compile")
    try:
        compiled = torch_tensorrt.dynamo.compile(program, inputs, **keywords)
        parts = [name for name, _ in compiled.named_children()]
    except AssertionError as error:
        if "require_full_compilation" not in str(error):
            raise
        parts = ["_run_on_gpu"]
    is_split = any("_run_on_gpu" in name for name in parts)
    lists = [record.getMessage() for record in log.buffer if "Unsupported or Excluded Nodes" in record.getMessage()]
    refused = re.findall(r"- (?:torch\.ops\.)?(\S+) \+ Operator Count", "\n".join(lists))
    if not any(name.startswith(("_run_on_acc", "fused_")) for name in parts):
        raise Unsupported(*sorted(set(refused))) if refused else Fallback("Torch-TensorRT built no engine")
    if refused:
        partly_on_host(f"left to PyTorch: {', '.join(sorted(set(refused)))}")
    elif is_split:
        partly_on_host("Torch-TensorRT left part of the graph to PyTorch")
    return compiled


def compile_torch(
    module: Any, inputs: tuple[Any, ...], ir: str, precision: str, flags: dict[str, Any]
) -> Callable[..., Any]:
    import torch

    from nnrepro.runners.worker.torch_models import dtype_name, tensors_in, to_numpy

    try:
        import torch_tensorrt  # noqa: F401
    except Exception as error:
        raise Unavailable(f"torch-tensorrt needs a GPU even to compile, and does not load here: {error}") from None
    if not torch.cuda.is_available():
        raise Unavailable("torch-tensorrt needs a GPU even to compile, and there is none here")
    declared = [dtype_name(tensor) for tensor in tensors_in(module(*[tensor.clone() for tensor in inputs]))]
    module = module.cuda()
    inputs = tuple(tensor.cuda().contiguous() for tensor in inputs)
    dtype = torch.float16 if precision == "fp16" else torch.float32
    compiled = (
        _from_torchscript(module, inputs, dtype, flags) if ir == "ts" else _from_export(module, inputs, dtype, flags)
    )

    def run(*inputs: Any) -> list[Any]:
        outputs = [to_numpy(t) for t in tensors_in(compiled(*[tensor.cuda().contiguous() for tensor in inputs]))]
        for position, (output, name) in enumerate(zip(outputs, declared)):
            if output.dtype.name in NARROWED.get(name, ()):
                outputs[position] = output.astype(name)
        return outputs

    return run


SECTIONS = {
    "Bug Description": "{failure} {log}",
    "To Reproduce": "{steps}",
    "Expected behavior": "{expected}",
    "Environment": "{environment}",
    "Additional context": "{context}",
}

RUNNER = Runner(
    name="torch-tensorrt",
    distribution="torch-tensorrt",
    install="pip install torch-tensorrt, and a GPU",
    setup=lambda release, options: Setup(from_source=SOURCE_ONLY, cuda_torch=True),
    prepare=prepare,
    compile_torch=compile_torch,
    options={"ir": ["dynamo", "ts"], "precision": ["fp32", "fp16"]},
    refusals=[r"^Unsupported operator: ([\w:.]+)"],
    reason_in_log={"compile": "|".join(COMPILE_REASONS), "run": RUN_REASON},
    takes_torchscript=True,
    precision=lambda options: "float16" if options["precision"] == "fp16" else "float32",
    runs_on=lambda options: DEVICE if has_nvidia_gpu() else NEEDS_DEVICE,
    licence="BSD-3-Clause; TensorRT has NVIDIA's proprietary licence",
    tried=False,
    variables=["NVIDIA_TF32_", "TRT_"],
    capture=Capture(backends=["tensorrt", "torch_tensorrt"], takes_programs="torch_tensorrt"),
    issue_form=IssueForm("pytorch/TensorRT", SECTIONS, "🐛 [Bug] "),
)
