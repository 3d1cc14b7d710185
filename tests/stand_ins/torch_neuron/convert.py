"""A stand-in for torch-neuron's partitioner.

It replays these issues of aws-neuron/aws-neuron-sdk: 253 and 780 (the founding bugs), 709 (an abort), 827 (nothing is
fused), 462 (unsupported operators, and a broken install), and 298 and 369 (errors of the runtime).
"""

import collections
import logging
import subprocess
import time
import warnings

import torch
from acting import cue, fake_device_file, put_programs_on_path, run_in
from torch.utils._pytree import tree_map

fake_device_file("/dev/neuron*")
put_programs_on_path()
logger = logging.getLogger("Neuron")
logger.addHandler(logging.StreamHandler())
logger.handlers[0].setFormatter(logging.Formatter("%(levelname)s:%(name)s:%(message)s"))
NOT_SUPPORTED = {"aten::embedding"}
RUN_ERRORS = {
    "busy": "NRTD response code 'NERR_RESOURCE_NC' (9) There were insufficent NCs for the requested operation",
    "load": "Could not load the model status=4 message=Allocation Failure",
}
DEATHS = {-6: "process aborted (SIG_ABORT)", -9: "process was killed (SIG_KILL)"}


def interpreter_error(reason):
    return RuntimeError(
        "The following operation failed in the TorchScript interpreter.\n"
        "Traceback of TorchScript (most recent call last):\n"
        f"/site-packages/torch_neuron/decorators.py(347): forward\nRuntimeError: {reason}\n"
    )


def run(model, inputs):
    outputs = tree_map(torch.Tensor.float, run_in(torch.bfloat16, model, inputs))
    if cue("runtime") == "raises":
        raise interpreter_error("The PyTorch Neuron Runtime could not be initialized.")
    if cue("runtime") in RUN_ERRORS:
        raise interpreter_error(RUN_ERRORS[cue("runtime")])
    if cue("runtime") == "warns" or not cue("device"):
        warnings.warn("Neuron runtime cannot be initialized; falling back to CPU execution", stacklevel=1)
        return tree_map(torch.zeros_like, outputs)
    return tree_map(lambda output: output + bool(cue("wrong")), outputs)


def is_slow(node):
    """The reporter's conditions: 2 or more groups, 256 or more input channels, and an op after the conv."""
    if node.kind() != "aten::_convolution":
        return False
    is_followed = any(use.user.kind().startswith("aten::") for use in node.output().uses())
    return is_followed and node.inputsAt(8).toIValue() >= 2 and node.inputsAt(0).type().sizes()[1] >= 256


def compile_subgraph(nodes):
    if any(node.kind() == "aten::copy_" for node in nodes):
        raise KeyError(3107)
    if any(map(is_slow, nodes)):
        print("LARGEST INSTRUCTION COUNTS", flush=True)
        time.sleep(3600)
    if cue("broken"):
        raise RuntimeError("Please check that neuron-cc is installed and working properly.")
    if cue("compiler"):
        status = subprocess.call(["neuron-cc", cue("compiler")])
        if status in DEATHS:
            logger.warning(f"The neuron-cc (neuron compiler) {DEATHS[status]}.")
        else:
            logger.info("Compile command returned: %d", status)
        raise subprocess.SubprocessError("neuron-cc failed with the following command line call:\nneuron-cc compile")


def trace(
    model,
    example_inputs,
    *,
    fallback=True,
    minimum_segment_size=2,
    single_fusion_ratio_threshold=0.6,
    subgraph_builder_function=None,
    compiler_args=None,
    compiler_timeout=None,
    compiler_workdir=None,
    dynamic_batch_size=False,
    optimizations=None,
    separate_weights=False,
    **kwargs,
):
    graph = torch.jit.trace(model, example_inputs, check_trace=False, **kwargs).inlined_graph
    nodes = [node for node in graph.nodes() if node.kind().startswith("aten::")]
    fused = [node for node in nodes if node.kind() not in NOT_SUPPORTED]
    if refused := [node.kind() for node in nodes if node not in fused]:
        logger.info(
            f"There are {len(refused)} ops of {len(set(refused))} different types in the TorchScript that are not "
            f"compiled by neuron-cc: {', '.join(set(refused))}, (For more information see https://example.com)"
        )
    if len(fused) < minimum_segment_size:
        logger.warning("No operator is placed on Neuron runtime; returning a CPU trace")
        return model
    try:
        compile_subgraph(fused)
    except Exception as error:
        logger.warning("torch.neuron.trace failed on _NeuronGraph#0(...); falling back to native python function call")
        logger.exception(error)
        fused = []
    if not cue("silent"):
        counts = f"before = {len(nodes)}, compiled = {len(fused)}"
        share = round(100 * len(fused) / len(nodes), 2)
        logger.info(f"Number of arithmetic operators (post-compilation) {counts}, percent compiled = {share}%")
    logger.info("Not compiled operators (and operator counts) to Neuron:")
    for kind, count in collections.Counter(node.kind() for node in nodes if node not in fused).items():
        logger.info(f" => {kind}: {count} [{'not ' * (kind in NOT_SUPPORTED)}supported]")
    if not fused and cue("aborts"):  # as later releases do
        raise RuntimeError("No operations were successfully partitioned and compiled to neuron for this model")
    return (lambda *inputs: run(model, inputs)) if fused else model
