"""Counts the false alarms on everyday blocks: `python benchmarks/blocks.py -c qnn==2.7.0 rknn==2.5.0:precision=int8`.

Each block gets weights of a trained network's size, and is exported to ONNX. It prints every verdict that is not a
`pass`, and exits 1 if there is a `mismatch` or an `inconclusive`. A mismatch may be a real defect: reduce it to see.
"""

import argparse
import shutil
import sys
import tempfile
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from block_cases import HELD_OUT, TUNING, nn, torch

from nnrepro.core.errors import NoVerdict
from nnrepro.core.text import one_line
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.pieces import check_closely


def initialise(layer):
    """PyTorch's defaults shrink values from layer to layer, which would keep them out of an activation's curve."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
        nn.init.kaiming_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.normal_(layer.bias, 0, 0.3)
    elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm):
        nn.init.uniform_(layer.weight, 0.5, 1.5)
        nn.init.normal_(layer.bias, 0, 0.3)


def exported(name, build, folder, seed):
    """Write the block with its input beside it, unless that was done before."""
    path = folder / f"{name}_{seed}.onnx"
    if not path.exists():
        torch.manual_seed(zlib.crc32(name.encode()) + seed)
        module, shape = build()
        x = torch.randn(shape)
        torch.onnx.export(
            module.apply(initialise).eval(), (x,), path, input_names=["x"], opset_version=17, dynamo=False
        )
        np.savez(path.with_suffix(".npz"), x=x.numpy())
    return path


def in_qdq_form(path):
    """Quantise a block as the manual of QNN's provider says, calibrated on its own input."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    result, samples = path.with_stem(f"{path.stem}_qdq"), iter([dict(np.load(path.with_suffix(".npz")))])
    if not result.exists():
        source = result if qnn_preprocess_model(path, result) else path
        quantization.quantize(source, result, get_qnn_qdq_config(source, Reader()))
        shutil.copyfile(path.with_suffix(".npz"), result.with_suffix(".npz"))
    return result


def outcomes(compiler, paths):
    with Judge() as judge:
        for path in paths:
            try:
                verdict = check_closely(judge, Case(load_file(path), parse_compiler(compiler)))
                outcome, message = str(verdict.outcome), verdict.message
            except NoVerdict as error:
                outcome, message = "no verdict", str(error)
            if outcome != "pass":
                print(f"{outcome}: {path.stem} on {compiler}: {one_line(message, 300)}", flush=True)
            yield outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-c", "--compilers", nargs="+", required=True, metavar="COMPILER")
    parser.add_argument("--tuning", action="store_true", help="run the blocks that the bounds were corrected against")
    parser.add_argument("--only", nargs="+", metavar="BLOCK")
    parser.add_argument("--qdq", action="store_true", help="give the compilers models that are quantised already")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models in this folder")
    flags = parser.parse_args()

    warnings.simplefilter("ignore")
    blocks = TUNING if flags.tuning else HELD_OUT
    alarms = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.keep or Path(scratch)
        paths = [exported(name, blocks[name], folder, flags.seed) for name in flags.only or blocks]
        paths = list(map(in_qdq_form, paths)) if flags.qdq else paths
        for compiler in flags.compilers:
            counts = Counter(outcomes(compiler, paths))
            alarms += counts["mismatch"] + counts["inconclusive"]
            print(
                f"{compiler}: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}\n",
                flush=True,
            )
    sys.exit(1 if alarms else 0)


if __name__ == "__main__":
    main()
