"""The models, faults and peers of `benchmarks/verdicts.py`."""

import os

from nnrepro.core.telemetry import TELEMETRY_OFF

os.environ.update(TELEMETRY_OFF)  # the peers import ONNX Runtime outside a worker
