"""TensorRT 10 or later, through its ONNX parser. It needs a GPU even to compile."""

from __future__ import annotations

import ctypes
from typing import Any, Callable

from nnrepro.runners.interface import NotApplicable, Runner, Unavailable, Unsupported, stage


def prepare(kind: str) -> None:
    import tensorrt  # noqa: F401


def _call(driver: Any, name: str, *arguments: Any) -> None:
    if status := getattr(driver, name)(*arguments):
        raise (MemoryError if status == 2 else RuntimeError)(f"{name} failed with CUDA error {status}")


def _driver() -> Any:
    """CUDA's driver library, with the first GPU's context current. It spares the SDK's environment a CUDA binding."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        _call(driver, "cuInit", 0)
        _call(driver, "cuDeviceGet", ctypes.pointer(device), 0)
        _call(driver, "cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
        _call(driver, "cuCtxSetCurrent", context)
    except (OSError, RuntimeError, MemoryError) as error:
        raise Unavailable(f"tensorrt needs a GPU even to compile, and there is none here ({error})") from None
    return driver


def _allocate(driver: Any, size: int) -> int:
    address = ctypes.c_uint64()
    _call(driver, "cuMemAlloc_v2", ctypes.pointer(address), ctypes.c_size_t(max(size, 1)))
    return address.value


def _copy(driver: Any, direction: str, target: int, source: int, size: int) -> None:
    _call(driver, f"cuMemcpy{direction}_v2", ctypes.c_uint64(target), ctypes.c_uint64(source), ctypes.c_size_t(size))


def _run(driver: Any, engine: Any, inputs: dict[str, Any], output_names: list[str]) -> list[Any]:
    import numpy as np
    import tensorrt as trt

    addresses, shapes = {}, {}

    # An output's size may depend on the values, and only an allocator is told of it.
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            addresses[tensor_name] = address = _allocate(driver, size)
            return address

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            shapes[tensor_name] = tuple(shape)

    context, allocator = engine.create_execution_context(), Allocator()
    if context is None:
        raise RuntimeError("TensorRT could not create an execution context")
    arrays = {name: np.array(array, order="C") for name, array in inputs.items()}
    accepted = [context.set_output_allocator(name, allocator) for name in output_names]
    for name, array in arrays.items():
        if array.dtype != trt.nptype(engine.get_tensor_dtype(name)):
            raise NotApplicable(f"the model compiles, but TensorRT takes no {array.dtype} inputs")
        address = array.ctypes.data
        if engine.get_tensor_location(name) == trt.TensorLocation.DEVICE:  # shape tensors stay on the host
            address = _allocate(driver, array.nbytes)
            _copy(driver, "HtoD", address, array.ctypes.data, array.nbytes)
        accepted += [context.set_input_shape(name, array.shape), context.set_tensor_address(name, address)]
    if not (all(accepted) and context.execute_async_v3(0)):
        raise RuntimeError("TensorRT could not run the engine:")
    _call(driver, "cuCtxSynchronize")
    outputs = [np.empty(shapes[name], trt.nptype(engine.get_tensor_dtype(name))) for name in output_names]
    for name, output in zip(output_names, outputs):
        if output.size:
            _copy(driver, "DtoH", output.ctypes.data, addresses[name], output.nbytes)
    return outputs


def compile_onnx(path: str, inputs: dict[str, Any], precision: str) -> Callable[..., Any]:
    import tensorrt as trt

    if int(trt.__version__.split(".")[0]) < 10:
        raise Unavailable(f"the runner needs TensorRT 10 or later, and this is {trt.__version__}")
    driver = _driver()
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if precision == "fp16":
        if not hasattr(trt.BuilderFlag, "FP16"):
            raise Unavailable("from TensorRT 11 the model's own types decide; drop precision=fp16 and convert it")
        config.set_flag(trt.BuilderFlag.FP16)
    # Neither the parser nor the builder raises: each logs, and returns a false value.
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        if refused := {error.node_operator() for error in errors if "Plugin not found" in error.desc()}:
            raise Unsupported(*sorted(refused))
        raise RuntimeError(
            f"{errors[0].func()}: {errors[0].desc()}" if errors else "TensorRT could not parse the model"
        )
    stage("compile")
    ports = [network.get_input(index) for index in range(network.num_inputs)]
    profile = builder.create_optimization_profile()
    for port in ports:
        if port.is_shape_tensor:
            profile.set_shape_input(port.name, *[inputs[port.name].ravel().tolist()] * 3)
        else:
            profile.set_shape(port.name, *[inputs[port.name].shape] * 3)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT built no engine:")
    stage("run")
    engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
    if engine is None:
        raise RuntimeError("TensorRT could not load the engine")
    taken = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
    outputs = [network.get_output(index).name for index in range(network.num_outputs)]
    return lambda inputs: _run(driver, engine, {name: inputs[name] for name in inputs if name in taken}, outputs)


ERROR_LINE = r"\[TRT\] \[E\] (?:.*?Error Code \d+: [\w ]+ \()?(.+?)\)?$"
"""The reason comes out of its brackets, which a signature would mask whole."""

RUNNER = Runner(
    name="tensorrt",
    distribution="tensorrt",
    install="pip install tensorrt, and a GPU",
    prepare=prepare,
    compile_onnx=compile_onnx,
    options={"precision": ["fp32", "fp16"]},
    reason_in_log={"compile": ERROR_LINE, "run": ERROR_LINE},
    precision=lambda options: "float16" if options["precision"] == "fp16" else "float32",
    tried=False,
)
