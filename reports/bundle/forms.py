"""Each project's issue form: its headings, and which of a bundle's facts go under each.

The headings follow the files under `.github/ISSUE_TEMPLATE/` in each repository.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    repository: str
    prefix: str
    sections: dict[str, str]
    """For each heading, the names of facts, with spaces between."""


_ABOUT = "summary precision conditions releases agreeing source"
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
        "Bug Description": "summary precision log",
        "To Reproduce": _STEPS,
        "Expected behavior": "expected",
        "Environment": "environment",
        "Additional context": "conditions releases agreeing source",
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

FORMS = {
    **dict.fromkeys(("inductor", "torchscript", "torch-onnx"), _PYTORCH),
    **dict.fromkeys(("executorch", "ethos-u"), _EXECUTORCH),
    **dict.fromkeys(("tvm", "tvm-relay"), _TVM),
    **dict.fromkeys(("neuron", "neuronx"), _NEURON),
    "torch-tensorrt": _TORCH_TENSORRT,
    "onnxruntime": _ONNXRUNTIME,
    "openvino": _OPENVINO,
    "iree": _IREE,
    "tensorrt": Form("NVIDIA/TensorRT", "", PLAIN.sections),
    "vitis-ai": Form("Xilinx/Vitis-AI", "", PLAIN.sections),
}
