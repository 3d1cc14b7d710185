"""ONNX Runtime, by default with all graph optimisations on."""

from __future__ import annotations

import os
from typing import Any, Callable, Mapping

from nnrepro.runners.interface import (
    CPU,
    DEVICE,
    Approximation,
    Capture,
    Fallback,
    IssueForm,
    Runner,
    Unavailable,
    partly_on_host,
    plainly,
    release_numbers,
    stage,
)
from nnrepro.runners.onnxruntime.flags import require_known
from nnrepro.runners.onnxruntime.passes import PASSES
from nnrepro.runners.worker.flags import as_text


def prepare(kind: str) -> None:
    """A process builds its table of operators for its first session. Do that once, here, on one thread."""
    import onnxruntime as ort

    if set(ort.get_available_providers()) - {"CPUExecutionProvider", "AzureExecutionProvider"}:
        return  # a build for a device may open it for any session, and that would not survive a fork
    from onnxruntime.datasets import get_example

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    ort.InferenceSession(get_example("sigmoid.onnx"), options, providers=["CPUExecutionProvider"])


def _parse_options(text: str) -> dict[str, str]:
    """Parse `key=value;key=value`, which are the provider's own options."""
    if text == "none":
        return {}
    options = {}
    for setting in text.split(";"):
        key, equals, value = setting.partition("=")
        if not equals:
            raise Unavailable(f"{setting!r} has no value; write it like 'provider_options=device_id=1;use_tf32=1'")
        options[key.strip()] = value.strip()
    return options


def _session_options(level: str, flags: dict[str, Any]) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    if level == "none":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif level == "basic":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    elif level == "extended":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    if flags:
        require_known(flags)
        for key, value in flags.items():
            if "." in key:
                options.add_session_config_entry(key, as_text(value))
            elif key != "disabled_optimizers":
                choices = getattr(getattr(options, key), "__members__", {})
                setattr(options, key, choices.get(value, value))
    return options


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    if "disabled_optimizers" in flags:
        return {"enable_fallback": 0, "disabled_optimizers": flags["disabled_optimizers"]}
    return {"enable_fallback": 0}


def _session_on(provider: str, provider_options: dict[str, str], path: str, options: Any, flags: dict[str, Any]) -> Any:
    import onnxruntime as ort

    available = {name.lower().replace("executionprovider", ""): name for name in ort.get_available_providers()}
    chosen = available.get(provider.lower().replace("executionprovider", ""))
    if chosen is None:
        raise Unavailable(f"this onnxruntime has no provider {provider!r}; choose from {', '.join(available)}")
    if chosen != "CPUExecutionProvider":
        if release_numbers(ort.__version__) < [1, 16]:
            raise Unavailable(f"onnxruntime {ort.__version__} may hide nodes left to the CPU; {chosen} needs 1.16")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    # By default NVIDIA's GPUs multiply float32 as TF32, which keeps only 10 bits of the fraction.
    if provider_options.get("use_tf32", "0") == "0":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # this reaches cuBLAS, cuDNN and TensorRT in any release
        if chosen == "CUDAExecutionProvider" and release_numbers(ort.__version__) >= [1, 18]:
            provider_options["use_tf32"] = "0"
    try:
        session = ort.InferenceSession(path, options, [chosen], [provider_options], **_keywords(flags))
    except Exception as error:
        if "fallback to CPU EP has been explicitly disabled" not in str(error):
            raise
        partly_on_host(f"{chosen} left nodes to the CPU")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "0")
        session = ort.InferenceSession(path, options, [chosen], [provider_options], **_keywords(flags))
    if chosen not in session.get_providers():
        raise Fallback(f"{chosen} did not load, and the session runs on the CPU")
    session.disable_fallback()  # old releases ignore the keyword, and would repeat a failed run on the CPU
    return session


def compile_onnx(
    path: str, inputs: dict[str, Any], provider: str, provider_options: str, level: str, flags: dict[str, Any]
) -> Callable[..., Any]:
    import onnxruntime as ort

    stage("compile")
    if provider != "cpu" or provider_options != "none":
        options = _session_options(level, flags)
        session = _session_on(provider, _parse_options(provider_options), path, options, flags)
    elif level != "all" or flags:
        options = _session_options(level, flags)
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"], **_keywords(flags))
    else:
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"], enable_fallback=0)
    return lambda inputs: run_session(session, inputs)


@plainly(lambda session, inputs: session.run(None, inputs))
def run_session(session: Any, inputs: dict[str, Any]) -> Any:
    """Run the session, even on the dtypes that NumPy has only through ml_dtypes, which `session.run` refuses."""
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


SECTIONS = {
    "Describe the issue": "{about} {log}",
    "To reproduce": "{steps} {environment}",
    "Urgency": "",
    "Platform": "{system}",
    "OS Version": "{os}",
    "ONNX Runtime Installation": "{installation}",
    "ONNX Runtime Version or Commit ID": "{packages[onnxruntime]}",
    "ONNX Runtime API": "Python",
    "Architecture": "{architecture}",
}


def _approximations(options: Mapping[str, Any]) -> list[Approximation]:
    """Both come from the extended level's fusions."""
    if options["level"] in ("none", "basic"):
        return []
    # QLinearSoftmax multiplies by the whole part of 1 / y_scale.
    found = [Approximation("a quantised Softmax", ["DequantizeLinear", "Softmax"], absolute=0.004)]
    # MatMulNBits rounds its input to int8 at its default accuracy level.
    if str(options.get("flag.session.qdq_matmulnbits_accuracy_level", 4)) not in ("0", "1"):
        name = "a product with dequantised weights in int8"
        found += [Approximation(name, ["DequantizeLinear", op], relative=0.013) for op in ("MatMul", "Gemm")]
    return found


RUNNER = Runner(
    name="onnxruntime",
    host="onnxruntime",
    distribution="onnxruntime",
    install="pip install onnxruntime",
    requirements=lambda release: ["numpy<2"] if release_numbers(release) < [1, 19] else [],
    prepare=prepare,
    compile_onnx=compile_onnx,
    options={"provider": ["cpu"], "provider_options": ["none"], "level": ["all", "extended", "basic", "none"]},
    runs_on=lambda options: CPU if options["provider"].lower().startswith("cpu") else DEVICE,
    passes=PASSES,
    approximations=_approximations,
    licence="MIT",
    refusals=[
        r"Could not find an implementation for (\w+)",
        r"(\w+)\(-?\d+\) is not a registered function/op",
        r"Failed to find kernel for (\w+)",
        r"No Op registered for (\w+)",
        r"Unsupported model (IR version)",
        r"ONNX Runtime only \*guarantees\* support for models stamped with .*?(opset)",
    ],
    variables=["ORT_"],
    capture=Capture({"onnxruntime": f"{__name__}.capture:wrap"}, ["onnxruntime"]),
    issue_form=IssueForm(
        "microsoft/onnxruntime",
        {**SECTIONS, "Execution Provider": lambda facts: facts["options"]["provider"].replace("cpu", "Default CPU")},
    ),
)
