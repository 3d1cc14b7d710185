"""What pytest and nnrepro add to a corpus run, on 1,000 one-op entries: `python benchmarks/harness.py`."""

import re
import subprocess
import tempfile
import time
from pathlib import Path

from measure import BIN

ENTRIES, FEW = 1000, 10
MODEL = '<ir_version: 10, opset_import: ["": 18]>\nmain (float[{0}] x) => (float[{0}] y) {{ y = Relu(x) }}\n'
RECORD = 'format = 1\ntitle = "Relu"\ntags = ["onnx"]\n\n[passes]\nonnxruntime = ["1.20.1"]\n'


def corpus(folder, count):
    for number in range(1, count + 1):
        (entry := folder / f"entry_{number}").mkdir(parents=True)
        (entry / "model.onnxtxt").write_text(MODEL.format(number))
        (entry / "entry.toml").write_text(RECORD)
    return folder


def run(folder, *flags):
    """The command's seconds, and pytest's own figure, which leaves out Python's start."""
    began = time.monotonic()
    command = [BIN / "pytest", "--corpus", folder, "--compiler", "onnxruntime", "-q", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return time.monotonic() - began, float(re.findall(r" in ([\d.]+)s", done.stdout)[-1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        many, few = corpus(Path(scratch, "many"), ENTRIES), corpus(Path(scratch, "few"), FEW)
        whole, collecting = run(many, "--collect-only")
        print(f"collecting {ENTRIES:,} entries: {collecting:.2f} s; the whole command {whole:.2f} s")
        print(f"a warm entry, its compile included: {1000 * (run(many)[0] - run(few)[0]) / (ENTRIES - FEW):.0f} ms")
