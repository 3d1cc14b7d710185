"""Turns a user's options into the keywords of RKNN-Toolkit2's `config`."""

from __future__ import annotations

from typing import Any, Mapping

from nnrepro.runners.interface import QUANTISED, Unavailable
from nnrepro.runners.worker.flags import require_names

_WITH_FLOAT16 = ["rk3588", "rk3576", "rk3568", "rk3566", "rk3562", "rk2118", "rv1126b"]
_WITHOUT_FLOAT16 = ["rv1106", "rv1106b", "rv1103", "rv1103b"]
_DTYPES = {"w8a16": "w8a16", "w16a16": "w16a16i_dfp"}
OPTIONS = {
    "precision": ["fp16", "int8", *_DTYPES],
    "chip": [*_WITH_FLOAT16, *_WITHOUT_FLOAT16],
    "calibration": ["normal", "mmse", "kl_divergence"],
    "device": ["none"],
}


def chip(options: Mapping[str, Any]) -> str:
    return str(options.get("flag.target_platform", options["chip"])).upper()


def board(options: Mapping[str, Any]) -> str | None:
    """Return the board's serial, as `adb devices` lists it, or `None` for the simulator."""
    return None if options["device"] == "none" else str(options["device"])


def precision(options: Mapping[str, Any]) -> str:
    return "float16" if options["precision"] == "fp16" and chip(options).lower() not in _WITHOUT_FLOAT16 else QUANTISED


def arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    flags = dict(options["flags"])
    require_names(flags, "finer_tensors")
    require_names(flags, "ops_on_cpu")
    finer, on_cpu = flags.pop("finer_tensors", []), dict.fromkeys(flags.pop("ops_on_cpu", ()), "cpu")
    if on_cpu and "op_target" in flags:
        raise Unavailable("flag.ops_on_cpu stands for op_target; drop one of the two")
    if "target_platform" in flags and options["chip"] != OPTIONS["chip"][0]:
        raise Unavailable(f"chip={options['chip']} and flag.target_platform both choose the chip; drop one")
    settings = {"target_platform": str(flags.get("target_platform", options["chip"])).lower()}
    quantises = precision({**options, "chip": settings["target_platform"]}) == QUANTISED
    if options["precision"] in _DTYPES:
        settings["quantized_dtype"] = _DTYPES[options["precision"]]
    if options["calibration"] != "normal":
        if not quantises:
            raise Unavailable("calibration is for the quantiser, which fp16 does not use; add precision=int8")
        settings["quantized_algorithm"] = options["calibration"]
    if finer and not (quantises and settings["target_platform"] not in _WITHOUT_FLOAT16):
        raise Unavailable("flag.finer_tensors is for a quantised model on a chip that has float16 too")
    notes = []
    if quantises and options["precision"] == "fp16":
        notes.append(f"the {settings['target_platform'].upper()} has no float16, so the precision is int8")
    if on_cpu:
        flags["op_target"] = on_cpu
        notes.append(f"flag.ops_on_cpu stands for op_target={on_cpu} in `config`")
    changing = sorted(flags.keys() & {"mean_values", "std_values"})
    if changing:
        notes.append(f"flag.{changing[0]} changes what the model computes, so it was not run; use --mean and --std")
    board_chip = settings["target_platform"] if board(options) else ""
    found = {"settings": {**settings, **flags}, "quantises": quantises, "board_chip": board_chip, "finer": finer}
    return {**found, "runs": not changing, "notes": "; ".join(notes)}
