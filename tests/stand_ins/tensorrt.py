"""A stand-in for TensorRT, and for CUDA's driver. Its builder fails on Sin.

The parser follows onnx-tensorrt 10.1: it refuses Det, narrows float64, and renames an input that is also an output.
"""

import ctypes
import enum
from types import SimpleNamespace

import numpy as np
import onnx
from acting import cue, run_onnx

__version__ = "10.16.1"
BuilderFlag = enum.Enum("BuilderFlag", "TF32 FP16")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
nptype = onnx.helper.tensor_dtype_to_np_dtype
MEMORY = {}


def allocate(pointer, size):
    assert size.value > 0
    pointer.contents.value = (1 << 60) + len(MEMORY)  # no address on the host
    MEMORY[pointer.contents.value] = b""


def to_device(target, source, size):
    MEMORY[target.value] = ctypes.string_at(source.value, size.value)


def to_host(target, source, size):
    ctypes.memmove(target.value, MEMORY[source.value], size.value)


DRIVER = SimpleNamespace(
    cuInit=lambda flags: 0 if cue("device") else 100,
    cuDeviceGet=lambda device, ordinal: 0,
    cuDevicePrimaryCtxRetain=lambda context, device: 0,
    cuCtxSetCurrent=lambda context: 0,
    cuCtxSynchronize=lambda: 0,
    cuMemAlloc_v2=allocate,
    cuMemcpyHtoD_v2=to_device,
    cuMemcpyDtoH_v2=to_host,
)
load_library = ctypes.CDLL
ctypes.CDLL = lambda name, *more, **flags: DRIVER if name == "libcuda.so.1" else load_library(name, *more, **flags)


class Logger:
    WARNING = 2

    def __init__(self, min_severity):
        pass


class IOutputAllocator:
    pass


def init_libnvinfer_plugins(logger, namespace):
    return True


def log_error(text):
    print(f"[09/24/2025-09:19:49] [TRT] [E] {text}")


def has(network, op):
    return any(node.op_type == op for node in network.model.graph.node)


class OnnxParser:
    def __init__(self, network, logger):
        self.network, self.num_errors = network, 0

    def parse_from_file(self, model):
        network = self.network
        network.model = onnx.load(model)
        graph = network.model.graph
        network.num_inputs, network.num_outputs = len(graph.input), len(graph.output)
        for port in graph.input:
            if port.name in [output.name for output in graph.output]:
                graph.node.insert(0, onnx.helper.make_node("Identity", [f"__{port.name}"], [port.name]))
                port.name = f"__{port.name}"
        for port in graph.output:
            if port.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
                port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        network.get_input = lambda index: SimpleNamespace(name=graph.input[index].name, is_shape_tensor=False)
        network.get_output = lambda index: graph.output[index]
        self.num_errors = int(has(network, "Det") or bool(cue("parser")))
        return not self.num_errors

    def get_error(self, index):
        said = cue("parser") or "false"
        return SimpleNamespace(desc=lambda: said, func=lambda: "importNode", node_operator=lambda: "Det")


class Builder:
    def __init__(self, logger):
        if cue("old_driver"):  # https://github.com/NVIDIA/TensorRT/issues/2913
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self.flags, self.shapes = {BuilderFlag.TF32}, {}

    def create_network(self, flags=0):
        return SimpleNamespace()

    def create_builder_config(self):
        return SimpleNamespace(set_flag=self.flags.add, clear_flag=self.flags.discard, add_optimization_profile=id)

    def create_optimization_profile(self):
        return SimpleNamespace(set_shape=lambda input, min, opt, max: self.shapes.update({input: opt}))

    def build_serialized_network(self, network, config):
        assert BuilderFlag.TF32 not in self.flags and len(self.shapes) == network.num_inputs
        if cue("memory"):  # https://github.com/NVIDIA/TensorRT/issues/2643
            log_error(
                "2: [virtualMemoryBuffer.cpp::resizePhysical::160] Error Code 2: OutOfMemory (no further information)"
            )
            if cue("memory") == "fatal":
                return None
            print(
                "[09/24/2025-09:19:49] [TRT] [W] Skipping tactic 3 due to insufficient memory on requested size of 64"
            )
        if has(network, "Sin"):
            return log_error("Error Code 10: Internal Error (Could not find any implementation for node Sin_0.)")
        return Engine(network.model, BuilderFlag.FP16 in self.flags)


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, serialized_engine):
        return serialized_engine


class Engine:
    """Also its own execution context."""

    def __init__(self, model, is_half):
        self.model, self.is_half = model, is_half
        self.types = {port.name: port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.shapes, self.addresses, self.allocators = len(self.types), {}, {}, {}

    def get_tensor_name(self, index):
        return list(self.types)[index]

    def get_tensor_dtype(self, name):
        return self.types[name]

    def get_tensor_location(self, name):
        return TensorLocation.DEVICE

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        return self.shapes.setdefault(name, shape) == shape

    def set_tensor_address(self, name, memory):
        return self.addresses.setdefault(name, memory) in MEMORY

    def set_output_allocator(self, name, output_allocator):
        return isinstance(self.allocators.setdefault(name, output_allocator), IOutputAllocator)

    def rounded(self, array):
        return array.astype(np.float16).astype(np.float32) if self.is_half and array.dtype == np.float32 else array

    def execute_async_v3(self, stream_handle):
        if cue("run"):
            log_error("Error Code 1: Cuda Runtime (an illegal memory access was encountered)")
            return False
        inputs = {
            name: self.rounded(np.frombuffer(MEMORY[address], nptype(self.types[name])).reshape(self.shapes[name]))
            for name, address in self.addresses.items()
        }
        for port, output in zip(self.model.graph.output, run_onnx(self.model, inputs), strict=True):
            allocator = self.allocators[port.name]
            output = output.astype(nptype(self.types[port.name]))
            address = allocator.reallocate_output(port.name, 0, output.nbytes, 256)
            MEMORY[address] = self.rounded(output + 1 if cue("wrong") else output).tobytes()
            allocator.notify_shape(port.name, output.shape)
        return True
