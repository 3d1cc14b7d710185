"""A stand-in for torch-neuronx's tracer. It replays issues 902 and 906 of aws-neuron/aws-neuron-sdk."""

import subprocess
import warnings

import torch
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
    if cue("ignores_cpu_backend") or not (cpu_backend or cue("device")):
        raise RuntimeError("Init: error condition !(num_devices > 0)")
    assert not cpu_backend or "--target" in compiler_args
    if cue("compiler"):
        raise RuntimeError(f"neuronx-cc failed with {subprocess.call(['neuronx-cc', cue('compiler')])}")
    # Like the real tracer, torch.jit.trace makes a constant of whatever is computed outside of tensors.
    traced = torch.jit.trace(func, example_inputs, check_trace=False)
    for index, value in enumerate(list(traced.graph.inputs())[1:]):
        if not value.uses():
            said = f"Received an input tensor that was unused. Tensor will be ignored. (index={index}, shape=...)"
            warnings.warn(said, stacklevel=1)
    return lambda *inputs: run(func, inputs)
