"""Turns a user's options into the settings of QNN's provider and of ONNX Runtime's quantiser."""

from __future__ import annotations

import platform
from typing import Any, Mapping

from nnrepro.runners.interface import QUANTISED, Unavailable
from nnrepro.runners.worker.flags import as_text, require_names

SOC_MODELS = {
    "sm8650": 57,
    "sm8350": 30,
    "sm8450": 36,
    "sm8475": 42,
    "sm8550": 43,
    "sm8635": 68,
    "sm8735": 85,
    "sm8750": 69,
    "sm8850": 87,
    "sm7325": 35,
    "sm7675": 70,
    "sc8280x": 37,
    "sc8380xp": 60,
    "sc8480xp": 88,
    "qcm6490": 93,
    "qcs8300": 82,
    "qcs8550": 66,
    "qcs9100": 77,
    "sa8255": 52,
    "sa8295": 39,
    "sxr2230p": 53,
}
"""Each chip's number in the SDK's `Qnn_SocModel_t`. The default comes first."""
_WITHOUT_FLOAT16 = {"sm8635", "sm8735", "sm7325", "sm7675", "sc8280x", "qcm6490"}
"""For these, QNN 2.7.0 refuses even a convolution unless it is quantised."""
_CHIP_OF_ARCH = {"68": "sa8295", "69": "sm8450", "73": "sm8550", "75": "sm8650", "79": "sm8750", "81": "sm8850"}
_METHODS = {"minmax": "MinMax", "entropy": "Entropy", "percentile": "Percentile"}
_QUANTISER_FLAGS = {
    *("activation_type", "weight_type", "per_channel", "activation_symmetric", "weight_symmetric", "init_overrides"),
    *("keep_removable_activations", "op_types_to_quantize", "nodes_to_exclude", "calibrate_method"),
    "finer_tensors",
}
"""These are keywords of `get_qnn_qdq_config`. The last is ours, and becomes `init_overrides`."""
_TYPES = ["QUInt8", "QInt8", "QUInt16", "QInt16"]
_CHOICES = {
    "activation_type": _TYPES,
    "weight_type": [*_TYPES, "QUInt4", "QInt4"],
    "calibrate_method": [*_METHODS.values()],
}
OPTIONS = {"precision": ["fp16", "int8", "w8a16"], "chip": list(SOC_MODELS), "calibration": list(_METHODS)}
IS_EMULATED = platform.machine() == "x86_64"


def _chosen_chip(options: Mapping[str, Any]) -> str:
    """`soc_model` outranks `htp_arch`, so an architecture has an effect only as a chip that has it."""
    return _CHIP_OF_ARCH.get(str(options.get("flag.htp_arch")), options["chip"])


def chip(options: Mapping[str, Any]) -> str:
    """Name the chip. On a device, the provider takes the one that it finds."""
    if "flag.soc_model" in options:
        return f"the Hexagon NPU of soc_model {options['flag.soc_model']}"
    name = _chosen_chip(options).upper() if IS_EMULATED else ""
    return "Snapdragon 8 Gen 3 (SM8650)" if name == "SM8650" else name


def precision(options: Mapping[str, Any]) -> str:
    has_float16 = options["chip"] not in _WITHOUT_FLOAT16
    return "float16" if options["precision"] == "fp16" and has_float16 else QUANTISED


def _quantiser(options: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {"activation_type": "QUInt16"} if options["precision"] == "w8a16" else {}
    if options["calibration"] != "minmax":
        keywords["calibrate_method"] = _METHODS[options["calibration"]]
    keywords.update({key: value for key, value in options["flags"].items() if key in _QUANTISER_FLAGS})
    for key, choices in _CHOICES.items():
        if keywords.get(key, choices[0]) not in choices:
            raise Unavailable(f"flag.{key} cannot be {keywords[key]!r}; choose from {', '.join(choices)}")
    require_names(keywords, "finer_tensors")
    return keywords


def arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    require_names(options["flags"], "ops_on_cpu")
    flags = {key: as_text(value) for key, value in options["flags"].items() if key not in _QUANTISER_FLAGS}
    if flags.pop("ops_on_cpu", None) and "op_affinity" in flags:
        raise Unavailable("flag.ops_on_cpu stands for an op_affinity file; drop one of the two")
    if options["chip"] != OPTIONS["chip"][0] and (rivals := flags.keys() & {"soc_model", "htp_arch"}):
        raise Unavailable(f"chip={options['chip']} and flag.{min(rivals)} both choose the chip; drop one")
    if flags.get("htp_arch", "75") not in _CHIP_OF_ARCH:
        raise Unavailable(f"flag.htp_arch cannot be {flags['htp_arch']}; choose from {', '.join(_CHIP_OF_ARCH)}")
    chosen = _chosen_chip({**options, "flag.htp_arch": flags.get("htp_arch")})
    # Left to its default, the provider would quantise inputs and outputs on the CPU.
    settings = {"offload_graph_io_quantization": "0", **({"soc_model": str(SOC_MODELS[chosen])} if IS_EMULATED else {})}
    quantises, quantiser = precision(options) == QUANTISED, _quantiser(options)
    if quantiser and not quantises:
        raise Unavailable(f"{min(quantiser)} is for the quantiser, which fp16 does not use; add precision=int8")
    notes = []
    if quantises and options["precision"] == "fp16":
        notes.append(f"the {chosen.upper()} has no float16, so the precision is int8")
    if not IS_EMULATED and chosen != OPTIONS["chip"][0]:
        notes.append(f"this machine has an NPU, so that ran the model in place of a {chosen.upper()}")
    return {
        "settings": {**settings, **flags},
        "ops_on_cpu": options["flags"].get("ops_on_cpu", []),
        "quantises": quantises,
        "quantiser": quantiser,
        "notes": "; ".join(notes),
    }
