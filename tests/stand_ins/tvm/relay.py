"""A stand-in for Relay. It replays apache/tvm issue 7513, Xilinx/pyxir issue 33, and errors of TVM 0.9 and 0.16."""

import os
from pathlib import Path
from types import SimpleNamespace

from acting import cue, module, run_onnx
from tvm import PassContext, renderers

STACK = """Traceback (most recent call last):
  1: tvm::relay::TypeSolver::Solve()
  0: tvm::relay::ReshapeRel(tvm::runtime::Array<tvm::Type, void> const&, int, tvm::Attrs const&)
  File "/tvm/src/relay/op/tensor/transform.cc", line 795

"""
BANNER = "-----\nAn error occurred during the execution of TVM.\n-----\n"
CHECK = "Check failed: oshape_sum == data_shape_sum (7 vs. 6) : Input tensor shape(2,3) is not compatible!"
ERRORS = {
    "0.9": f"TVMError: \n{BANNER}  Check failed: (false) is false: [09:48:17] transform.cc:794: \n{BANNER}\n  {CHECK}",
    "0.16": f"InternalError: {CHECK}\n",
    "types": "DiagnosticError: one or more error diagnostics were emitted, please check diagnostic render for output.",
}


def imported(run, inputs, dilations):
    """`dilations` has one number for each conv."""
    return SimpleNamespace(run=run, inputs=inputs, dilations=dilations, functions={}), {}


def from_onnx(model, shape=None, dtype="float32", opset=None, freeze_params=True):
    nodes = model.graph.node
    if any(node.op_type == "Det" for node in nodes):
        raise NotImplementedError("The following operators are not supported for frontend ONNX: Det")
    used = [name for name in shape if any(name in node.input for node in nodes)]
    return imported(lambda inputs: run_onnx(model, inputs), used, [1 for node in nodes if node.op_type == "Conv"])


def from_pytorch(script_module, input_infos, custom_convert_map=None, default_dtype="float32"):
    import torch
    from torch.utils._pytree import tree_leaves

    frozen = torch.jit.freeze(script_module.eval(), optimize_numerics=False)
    if frozen.graph.findNode("aten::erfinv"):
        raise NotImplementedError("The following operators are not implemented: ['aten::erfinv']")
    for node in frozen.graph.findAllNodes("aten::copy_"):
        node.output().replaceAllUsesWith(node.inputsAt(0))
        node.destroy()
    names = [name for name, (shape, dtype) in input_infos]
    graph = script_module.inlined_graph
    rates = [node.inputsAt(5).node().inputsAt(0).toIValue() for node in graph.findAllNodes("aten::_convolution")]

    def run(inputs):
        return [t.detach().numpy() for t in tree_leaves(frozen(*[torch.from_numpy(inputs[name]) for name in names]))]

    return imported(run, names, rates)


def device_array(array):
    return SimpleNamespace(numpy=lambda: array)


class VirtualMachine:
    def __init__(self, exe, device, memory_cfg=None):
        self.run = lambda **inputs: [device_array(array) for array in exe.run(inputs)]


def vm_compile(mod, target=None, target_host=None, params=None):
    assert "-mtriple=" in target  # some builds default to another machine
    if cue("error") == "types":
        renderers[-1](SimpleNamespace(diagnostics=[SimpleNamespace(message="Incompatible broadcast type")]))
    if cue("error"):
        raise RuntimeError(STACK + ERRORS[cue("error")])
    return mod


def build(ir_mod, target=None, target_host=None, params=None, mod_name="default"):
    if ir_mod.functions:
        ir_mod.options = PassContext.config["relay.ext.vitis_ai.options"]
        ir_mod.calibrations = int(os.environ.get("PX_QUANT_SIZE", 128))
        assert set(ir_mod.options) <= {"dpu", "build_dir", "work_dir", "export_runtime_module", "load_runtime_module"}
    return {mod_name: lambda device: ir_mod}


class GraphModule:
    def __init__(self, module):
        self.module, self.inputs = module, {}

    def get_input_index(self, name):
        return self.module.inputs.index(name) if name in self.module.inputs else -1

    def set_input(self, key=None, value=None):
        if key not in self.module.inputs:
            raise RuntimeError(f"Could not find '{key}' in graph's inputs")
        self.inputs[key] = value

    def run(self):
        self.outputs = self.module.run(self.inputs)  # on the CPU, and right, whatever the DPU would give
        if self.module.functions:
            self.module.calibrations -= 1
            if self.module.calibrations == 0 and cue("compiler"):
                print("[UNILOG][FATAL][XCOM_DATA_OUTRANGE][Data value is out of range!]")
            elif self.module.calibrations == 0:
                Path(self.module.options["build_dir"], "xp0.xmodel").touch()

    def get_num_outputs(self):
        return len(self.outputs)

    def get_output(self, index, out=None):
        return device_array(self.outputs[index])


def partition_for_vitis_ai(mod, params=None, dpu=None):
    if max(mod.dilations, default=1) > 1:
        raise AssertionError
    if mod.dilations:
        mod.functions = {"main": SimpleNamespace(attrs=None), "dpu": SimpleNamespace(attrs={"Compiler": "vitis_ai"})}
    return mod


module("tvm.relay.frontend", from_onnx=from_onnx, from_pytorch=from_pytorch)
module("tvm.relay.vm", compile=vm_compile)
module("tvm.relay.op.contrib.vitis_ai", partition_for_vitis_ai=partition_for_vitis_ai)
module("tvm.runtime.vm", VirtualMachine=VirtualMachine)
module("tvm.contrib.graph_executor", GraphModule=GraphModule)
module("tvm.contrib.target.vitis_ai")
