"""A stand-in for Torch-TensorRT, and for the GPU that it needs. It has no converter for erfinv."""

import logging
import sys

import torch
from acting import cue, module, run_in

if not cue("device"):
    raise RuntimeError("Found no NVIDIA driver on your system.")
torch.cuda.is_available = lambda: True
torch.Tensor.cuda = lambda self, device=None: self
logger = logging.getLogger("torch_tensorrt.dynamo.partitioning._global_partitioner")


def ts_compile(
    module,
    inputs=None,
    *,
    disable_tf32=False,
    enabled_precisions=None,
    truncate_long_and_double=False,
    require_full_compilation=False,
    min_block_size=3,
):
    assert isinstance(module, torch.jit.ScriptModule) and disable_tf32
    kinds = [node.kind() for node in module.inlined_graph.nodes() if node.kind().startswith("aten::")]
    if cue("assert"):  # https://github.com/pytorch/TensorRT/issues/805
        raise RuntimeError('outputs_[i]->uses().empty()INTERNAL ASSERT FAILED at "../torch/csrc/jit/ir/ir.cpp":1176')
    if "aten::erfinv" in kinds and require_full_compilation:
        print("ERROR: [Torch-TensorRT] - Method requested cannot be compiled end to end", file=sys.stderr)
        print("ERROR: [Torch-TensorRT] - Unsupported operator: aten::erfinv(Tensor self) -> Tensor", file=sys.stderr)
        raise RuntimeError("Not all operations in graph are supported by the compiler")
    if not kinds and require_full_compilation:
        print("ERROR: [Torch-TensorRT] - Method requested cannot be compiled by Torch-TensorRT.TorchScript.")
        print("There is no work to be done since the resulting compiled program will contain an engine that is empty.")
        raise RuntimeError("Not all operations in graph are supported by the compiler")
    if len(kinds) < min_block_size or cue("on_host"):
        return module

    def compiled(*inputs):
        return run_in(*enabled_precisions, module, inputs)

    compiled.graph = "%y = tensorrt::execute_engine(%x, %engine)"
    return compiled


def compile(module, ir="default", inputs=None, enabled_precisions=None, **kwargs):
    assert ir == "ts"
    return ts_compile(module, inputs=inputs, enabled_precisions=enabled_precisions, **kwargs)


class Engine(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        return result.to(self.dtype).to(result.dtype) + bool(cue("wrong")) if is_float else result


def partition(
    program,
    dtype,
    lists_operators,
    *,
    disable_tf32=False,
    truncate_double=False,
    require_full_compilation=False,
    min_block_size=5,
    pass_through_build_failures=False,
):
    assert isinstance(program, torch.export.ExportedProgram) and disable_tf32
    graph = program.module(check_guards=False)
    targets = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    supported = [target for target in targets if target != "aten.erfinv.default"]
    if supported != targets and lists_operators:
        logger.debug("\nUnsupported or Excluded Nodes:\n- torch.ops.aten.erfinv.default + Operator Count: 1\n")
    if len(supported) < min_block_size:
        return graph
    if supported != targets and require_full_compilation:
        raise AssertionError("require_full_compilation=True was specified, but model is not fully supported")
    if cue("build"):
        logging.getLogger("torch_tensorrt [TensorRT Conversion Context]").error(cue("build"))
        raise AssertionError
    engine, compiled = Engine(graph), torch.nn.Module()
    engine.dtype = dtype
    for name in ["_run_on_acc_0"] + ["_run_on_gpu_1"] * bool(cue("on_host") or supported != targets):
        compiled.add_module(name, torch.nn.Module())
    compiled.forward = engine.run
    return compiled


def weakly_typed(exported_program, inputs=None, *, enabled_precisions=(torch.float32,), debug=False, **kwargs):
    """This is `compile` as in releases 2.2 to 2.7."""
    return partition(exported_program, *enabled_precisions, debug, **kwargs)


def strongly_typed(
    exported_program,
    inputs=None,
    *,
    enable_autocast=False,
    autocast_low_precision_type=None,
    require_full_compilation=False,
    **kwargs,
):
    dtype = autocast_low_precision_type if enable_autocast else torch.float32
    return partition(exported_program, dtype, True, require_full_compilation=require_full_compilation, **kwargs)


module("torch_tensorrt.ts", compile=ts_compile)
module("torch_tensorrt.dynamo", compile=weakly_typed if cue("old") else strongly_typed, trace=torch.export.export)
