"""ONNX Runtime, with all graph optimisations on."""

from __future__ import annotations

from typing import Any, Callable

from nnrepro.runners.interface import Fallback, Runner, Unavailable, plainly, stage


def prepare(kind: str) -> None:
    import onnxruntime  # noqa: F401


def _session_on(provider: str, path: str) -> Any:
    import onnxruntime as ort

    available = {name.lower().replace("executionprovider", ""): name for name in ort.get_available_providers()}
    chosen = available.get(provider.lower().replace("executionprovider", ""))
    if chosen is None:
        raise Unavailable(f"this onnxruntime has no provider {provider!r}; choose from {', '.join(available)}")
    options = ort.SessionOptions()
    if chosen != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        session = ort.InferenceSession(path, options, providers=[chosen], enable_fallback=0)
    except Exception as error:
        if "fallback to CPU EP has been explicitly disabled" in str(error):
            raise Fallback(f"{chosen} left nodes to the CPU") from None
        raise
    if chosen not in session.get_providers():
        raise Fallback(f"{chosen} did not load, and the session runs on the CPU")
    return session


def compile_onnx(path: str, inputs: dict[str, Any], provider: str) -> Callable[..., Any]:
    import onnxruntime as ort

    stage("compile")
    if provider == "cpu":
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"], enable_fallback=0)
    else:
        session = _session_on(provider, path)
    return lambda inputs: run_session(session, inputs)


@plainly(lambda session, inputs: session.run(None, inputs))
def run_session(session: Any, inputs: dict[str, Any]) -> Any:
    """`session.run`, also for the dtypes that NumPy has only through ml_dtypes."""
    import ctypes

    import numpy as np
    import onnxruntime as ort

    codes = {"bfloat16": 16, "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20}
    names = {f"tensor({name.replace('_', '')})": name for name in codes}
    if not any(port.type in names for port in session.get_inputs() + session.get_outputs()):
        return session.run(None, inputs)
    import ml_dtypes

    def wrap(array: Any) -> Any:
        if array.dtype.name not in codes:
            return ort.OrtValue.ortvalue_from_numpy(array)
        bits = array.view(f"u{array.itemsize}")
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, codes[array.dtype.name])

    def unwrap(value: Any) -> Any:
        if value.data_type() not in names:
            return value.numpy()
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, getattr(ml_dtypes, names[value.data_type()])).reshape(value.shape())

    results = session.run_with_ort_values(None, {name: wrap(array) for name, array in inputs.items()})
    return [unwrap(value) for value in results]


RUNNER = Runner(
    name="onnxruntime",
    distribution="onnxruntime",
    install="pip install onnxruntime",
    requirements=lambda release: ["numpy<2"] if [int(n) for n in release.split(".")[:2]] < [1, 19] else [],
    prepare=prepare,
    compile_onnx=compile_onnx,
    options={"provider": ["cpu"]},
    refusals=[
        r"Could not find an implementation for (\w+)",
        r"(\w+)\(-?\d+\) is not a registered function/op",
        r"Failed to find kernel for (\w+)",
        r"No Op registered for (\w+)",
        r"Unsupported model (IR version)",
        r"ONNX Runtime only \*guarantees\* support for models stamped with .*?(opset)",
    ],
)
