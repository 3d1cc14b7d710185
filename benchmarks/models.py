"""Builds the whole ONNX models that benchmarks reduce: `python benchmarks/models.py NAME FOLDER`.

NAME is a host (resnext, deeplab, yolo, minilm, kokoro), or ENTRY@HOST for a corpus entry buried in one.
"""

import logging
import os
import shutil
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from graft import graft

from nnrepro.entries.entry import find_entry

DOWNLOADS = {"minilm": "Xenova/all-MiniLM-L6-v2", "kokoro": "onnx-community/Kokoro-82M-v1.0-ONNX"}


def _export(name, path):
    import hosts
    import torch

    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(*getattr(hosts, name)(), path, opset_version=18, external_data=False, verbose=False)


def build(name, folder):
    """The model's path. Inputs that matter are beside it, as `.npz`."""
    path = Path(folder, f"{name}.onnx")
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_suffix(".part.onnx")
    entry, _, host = name.rpartition("@")
    if entry:
        case = find_entry(entry, []).fragment()
        model, inputs = graft(case.model, case.inputs, onnx.load(build(host, folder)))
        np.savez(path.with_suffix(".npz"), **inputs)
        onnx.save(model, staged)
    elif host in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(DOWNLOADS[host], "onnx/model.onnx"), staged)
    else:
        _export(host, staged)
    if name == "kokoro":
        rng = np.random.RandomState(0)
        style = (0.1 * rng.standard_normal((1, 256))).astype(np.float32)
        tokens = rng.randint(1, 150, (1, 16))
        np.savez(path.with_suffix(".npz"), input_ids=tokens, style=style, speed=np.ones(1, np.float32))
    return staged.replace(path)


if __name__ == "__main__":
    print(build(*sys.argv[1:]))
