"""A stand-in for torch-neuronx's tracer."""

import subprocess

from acting import cue
from torch_neuron.convert import run


def trace(
    func,
    example_inputs,
    *_,
    input_output_aliases=None,
    compiler_workdir=None,
    compiler_args=None,
    partitioner_config=None,
    inline_weights_to_neff=True,
    cpu_backend=False,
):
    if not (cpu_backend or cue("device")):
        raise RuntimeError("Init: error condition !(num_devices > 0)")
    assert not cpu_backend or "--target" in compiler_args
    if cue("compiler"):
        raise RuntimeError(f"neuronx-cc failed with {subprocess.call(['neuronx-cc', cue('compiler')])}")

    def traced(*inputs):
        return run(func, inputs)

    traced.inlined_graph = "%y = aten::relu(%x)" if cue("on_host") else "%y = neuron::forward_v2(%x, %model)"
    return traced
