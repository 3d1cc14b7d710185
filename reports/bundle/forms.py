"""Lists the headings of each project's issue form, and which of a bundle's facts go under each.

The headings follow the files under `.github/ISSUE_TEMPLATE/` in each repository.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    repository: str
    prefix: str
    sections: dict[str, str]
    """This maps each heading to the names of its facts, with spaces between them."""


_ABOUT = "summary precision case conditions fault releases agreeing source"
_STEPS = "steps script"

PLAIN = Form("", "", {"Description": _ABOUT, "To reproduce": _STEPS, "Log": "log", "Environment": "environment"})
_PYTORCH = Form(
    "pytorch/pytorch",
    "",
    {"🐛 Describe the bug": f"{_ABOUT} backends {_STEPS}", "Error logs": "log", "Versions": "environment"},
)
_EXECUTORCH = Form(
    "pytorch/executorch", "", {"🐛 Describe the bug": f"{_ABOUT} {_STEPS} log", "Versions": "environment"}
)
_TORCH_TENSORRT = Form(
    "pytorch/TensorRT",
    "🐛 [Bug] ",
    {
        "Bug Description": "summary precision case log",
        "To Reproduce": _STEPS,
        "Expected behavior": "expected",
        "Environment": "environment",
        "Additional context": "conditions fault releases agreeing source",
    },
)
_TVM = Form(
    "apache/tvm",
    "[Bug] ",
    {
        "Expected behavior": "expected",
        "Actual behavior": f"{_ABOUT} log",
        "Environment": "environment",
        "Steps to reproduce": _STEPS,
        "Triage": "triage",
    },
)
_ONNXRUNTIME = Form(
    "microsoft/onnxruntime",
    "",
    {
        "Describe the issue": f"{_ABOUT} log",
        "To reproduce": f"{_STEPS} environment",
        "Urgency": "yours",
        "Platform": "system",
        "OS Version": "os",
        "ONNX Runtime Installation": "installation",
        "ONNX Runtime Version or Commit ID": "release",
        "ONNX Runtime API": "api",
        "Architecture": "architecture",
        "Execution Provider": "provider",
    },
)
_OPENVINO = Form(
    "openvinotoolkit/openvino",
    "[Bug]: ",
    {
        "OpenVINO Version": "release",
        "Operating System": "os",
        "Device used for inference": "device",
        "Framework": "framework",
        "Model used": "model",
        "Issue description": _ABOUT,
        "Step-by-step reproduction": f"{_STEPS} environment",
        "Relevant log output": "log",
        "Issue submission checklist": "checklist",
    },
)
_IREE = Form(
    "iree-org/iree",
    "",
    {
        "What happened?": f"{_ABOUT} log",
        "Steps to reproduce your issue": f"{_STEPS} mlir",
        "What component(s) does this issue relate to?": "component",
        "Version information": "environment",
    },
)
_NEURON = Form(
    "aws-neuron/aws-neuron-sdk",
    "",
    {
        "Describe the bug": _ABOUT,
        "Model Name": "model",
        "Describe the workload type": "workload",
        "Instance Type": "yours",
        "Release version": "environment",
        "Reproduction Steps": _STEPS,
        "Logs": "log",
    },
)
_QNN = Form(
    "onnxruntime/onnxruntime-qnn",
    "",
    {
        "Describe the issue": f"{_ABOUT} log",
        "To reproduce": f"{_STEPS} environment",
        "Urgency": "yours",
        "Platform": "system",
        "OS Version": "os",
        "ONNX Runtime Installation": "installation",
        "ONNX Runtime Version or Commit ID": "onnxruntime",
        "ONNX Runtime API": "api",
        "Architecture": "architecture",
        "Execution Provider Library Version": "release",
    },
)
_NNCASE = Form(
    "kendryte/nncase",
    "",
    {
        "Describe the bug": "summary precision case log",
        "To Reproduce": "steps",
        "Expected behavior": "expected",
        "Origin model and code": "script",
        "Environment": "environment",
        "Additional context": "conditions fault releases agreeing source",
    },
)
_TENSORRT = Form(
    "NVIDIA/TensorRT",
    "",
    {
        "Description": _ABOUT,
        "Environment": "environment gpu",
        "Relevant Files": "model",
        "Steps To Reproduce": f"{_STEPS} log",
    },
)
_TENSORRT_RTX = Form(
    "NVIDIA/TensorRT-RTX",
    "[BUG] ",
    {
        "Describe the bug": "summary precision case",
        "Steps to reproduce": f"{_STEPS} log",
        "Expected behavior": "expected",
        "Environment": "environment gpu",
        "Additional context": "conditions fault releases agreeing source",
    },
)

FORMS = {
    **dict.fromkeys(("inductor", "torchscript", "torch-onnx"), _PYTORCH),
    **dict.fromkeys(("executorch", "ethos-u"), _EXECUTORCH),
    **dict.fromkeys(("tvm", "tvm-relay"), _TVM),
    **dict.fromkeys(("neuron", "neuronx"), _NEURON),
    "torch-tensorrt": _TORCH_TENSORRT,
    "onnxruntime": _ONNXRUNTIME,
    "openvino": _OPENVINO,
    "iree": _IREE,
    "qnn": _QNN,
    "nncase": _NNCASE,
    "rknn": Form("airockchip/rknn-toolkit2", "", PLAIN.sections),
    "tensorrt": _TENSORRT,
    "tensorrt-rtx": _TENSORRT_RTX,
    "vitis-ai": Form("Xilinx/Vitis-AI", "", PLAIN.sections),
}
