"""A stand-in for AMD's build of ONNX Runtime. It has a folder of its own, since it hides the real one."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
from acting import cue, fake_device_file, run_onnx

fake_device_file("/dev/accel/accel*")
NPU_OPS = {"Conv", "Relu"}


def get_available_providers():
    return ["VitisAIExecutionProvider", "CPUExecutionProvider"]


def quantised(array):
    step = 2.0 ** np.ceil(np.log2(np.abs(array).max() / 127))
    return (np.round(array / step) * step).astype(array.dtype)


class InferenceSession:
    def __init__(self, path_or_bytes, sess_options=None, providers=None, provider_options=None, *, enable_fallback=1):
        (options,), self.model = provider_options, onnx.load(path_or_bytes)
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
        return get_available_providers()[bool(cue("on_host")) :]

    def get_inputs(self):
        return []

    get_outputs = get_inputs

    def run(self, output_names, input_feed, run_options=None):
        outputs = run_onnx(self.model, {name: quantised(array) for name, array in input_feed.items()})
        return [quantised(-output if cue("wrong") else output) for output in outputs]
