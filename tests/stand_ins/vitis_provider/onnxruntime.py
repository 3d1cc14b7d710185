"""A stand-in for builds of ONNX Runtime with AMD's and NVIDIA's providers.

Like old releases, it ignores `enable_fallback`. It has a folder of its own, since it hides the real one.
"""

import json
import os
from pathlib import Path

import numpy as np
import onnx
from acting import cue, fake_device_file, run_onnx

__version__ = "1.23.2"
fake_device_file("/dev/accel/accel*")
NPU_OPS = {"Conv", "Relu"}


def get_available_providers():
    return ["VitisAIExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]


class SessionOptions:
    def add_session_config_entry(self, key, value):
        pass


def as_tf32(array):
    return (array.view(np.uint32) & 0xFFFFE000).view(np.float32)


def quantised(array):
    step = 2.0 ** np.ceil(np.log2(np.abs(array).max() / 127))
    return (np.round(array / step) * step).astype(array.dtype)


class InferenceSession:
    def __init__(self, path_or_bytes, sess_options=None, providers=None, provider_options=None, *, enable_fallback=1):
        (options,), self.model = provider_options, onnx.load(path_or_bytes)
        self.provider, self.options, self.falls_back = providers[0], options, True
        if self.provider == "CUDAExecutionProvider":
            if options.get("device_id", "0") != "0":
                raise RuntimeError(f"Invalid device ID: {options['device_id']}")
            return
        ops = {node.op_type for node in self.model.graph.node}
        on_cpu = ops - NPU_OPS | {"QuantizeLinear", "DequantizeLinear"}
        rows = [
            {"name": name, "nodeNum": len(held), "supportedOpType": [f"::{op}" for op in held]}
            for name, held in (("all", ops | on_cpu), ("CPU", on_cpu), ("NPU", ops & NPU_OPS))
        ]
        if options["enable_cache_file_io_in_mem"] == "0" and not cue("silent"):
            folder = Path(options["cache_dir"], options.get("cache_key", "d41d8cd9"))
            folder.mkdir()
            (folder / os.environ["XLNX_ONNX_EP_REPORT_FILE"]).write_text(json.dumps({"deviceStat": rows}))

    def get_providers(self):
        return ["CPUExecutionProvider"] if cue("on_host") else [self.provider, "CPUExecutionProvider"]

    def disable_fallback(self):
        self.falls_back = False

    def get_inputs(self):
        return []

    get_outputs = get_inputs

    def run(self, output_names, input_feed, run_options=None):
        if cue("run") and not self.falls_back:
            raise RuntimeError("EP_FAIL : the provider failed")
        if self.provider == "CUDAExecutionProvider":
            if self.options.get("use_tf32", "1") == "1":
                input_feed = {name: as_tf32(array) for name, array in input_feed.items()}
            return run_onnx(self.model, input_feed)
        outputs = run_onnx(self.model, {name: quantised(array) for name, array in input_feed.items()})
        return [quantised(-output if cue("wrong") else output) for output in outputs]
