"""nnrepro, Polygraphy and the FX minifier side by side: `python benchmarks/peers.py [CASE...]`."""

import argparse
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx
from measure import BIN, measure, nnrepro_reduce
from models import build
from tabulate import tabulate

from nnrepro.onnx_files import count_ops

HERE = Path(__file__).resolve().parent


class Case(NamedTuple):
    model: str
    regex: str
    """What Polygraphy needs to tell this failure from others."""
    compiler: str | None = None
    """`None` for a planted fault."""
    shapes: tuple[str, ...] = ()


TOKENS = tuple(f"{name}:[1,16]" for name in ("input_ids", "attention_mask", "token_type_ids"))
CASES = {
    "wide_grouped_conv": Case("resnext", "instruction limit"),
    "far_apart": Case("resnext", "never assigned"),
    "pyramid": Case("deeplab", "while annotating"),
    "write_into_sigmoid": Case("yolo", "KeyError"),
    "attention": Case("minilm", "cannot fuse", shapes=TOKENS),
    "ort_cast_divmul_dangling": Case("ort_cast_divmul_dangling@resnext", "not a graph input", "onnxruntime"),
    "ort_layernorm_keepdims0": Case("ort_layernorm_keepdims0@yolo", "mismatch", "onnxruntime"),
}
FX_CASE = "dead_copy"


def polygraphy(case, model, check, folder, limit):
    """Bisect, then linear on the result, as its help advises."""
    folder.mkdir(parents=True)
    calls, seconds, peak, best, notes = folder / "calls", 0.0, 0, None, []
    calls.touch()
    for mode in ("bisect", "linear"):
        result = folder / f"{mode}.onnx"
        shapes = ["--model-input-shapes", *case.shapes] if case.shapes and best is None else []
        command = [BIN / "polygraphy", "debug", "reduce", best or model, "-o", result, "--mode", mode, *shapes]
        command += ["--fail-regex", case.regex, "--check", *check, "polygraphy_debug.onnx"]
        run = measure(command, folder / "log", limit, cwd=folder, env={**os.environ, "CALLS": str(calls)})
        seconds, peak = seconds + run.seconds, max(peak, run.peak)
        if run.code != 0 or not result.exists():
            notes.append(f"{mode} " + (f"stopped at {limit:g} s" if run.code is None else "failed"))
            break
        best = result
    ops, size = (count_ops(onnx.load(best)), best.stat().st_size) if best else (None, None)
    return ops, size, len(calls.read_text().splitlines()), seconds, peak, "; ".join(notes)


def ours(model, folder, flags, peer_ops):
    run, result = nnrepro_reduce(model, folder, *flags)
    if result is None:
        return None, None, None, run.seconds, run.peak, "failed"
    # The history's clock starts after the program has; the difference is added.
    startup = run.seconds - result["seconds"]
    level = next((at + startup for at, ops, _ in result["history"] if peer_ops and ops <= peer_ops), None)
    notes = [f"at the peer's op count after {level:.1f} s"] if level else []
    notes += ["original weights remain"] * result["original_weights"]
    return result["ops_after"], result["bytes"], result["checks"], run.seconds, run.peak, "; ".join(notes)


def onnx_rows(name, models, scratch, limit):
    case = CASES[name]
    model = build(case.model, models).resolve()
    script = ("peer_check.py", case.compiler) if case.compiler else ("planted.py", name)
    check = [sys.executable, str(HERE / script[0]), script[1]]
    peer = polygraphy(case, model, check, scratch / "polygraphy", limit)
    yield "Polygraphy", *peer
    yield "nnrepro --check", *ours(model, scratch / "check", ["--check", shlex.join(check) + " {}"], peer[0])
    if case.compiler:
        yield "nnrepro -c", *ours(model, scratch / "compiler", ["-c", case.compiler], peer[0])


def fx_rows(scratch):
    scratch.mkdir(parents=True)
    run = measure([sys.executable, HERE / "fx_case.py"], scratch / "log")
    peer = json.loads((scratch / "log").read_text().splitlines()[-1])
    yield "FX minifier", peer["ops"], peer["bytes"], peer["checks"], run.seconds, run.peak, ""
    yield (
        "nnrepro -c",
        *ours(f"{HERE / 'hosts.py'}:yolo", scratch / "compiler", ["-c", HERE / "fx_case.py"], peer["ops"]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*CASES, FX_CASE]))
    parser.add_argument("--models", type=Path, default=Path("out/models"), help="where built models are kept")
    parser.add_argument("--limit", type=float, default=120, help="seconds for each of Polygraphy's two runs")
    arguments = parser.parse_args()
    Path("out").mkdir(exist_ok=True)
    scratch, rows = Path(tempfile.mkdtemp(prefix="peers-", dir="out")).resolve(), []
    for name in arguments.cases or [*CASES, FX_CASE]:
        found = (
            fx_rows(scratch / name)
            if name == FX_CASE
            else onnx_rows(name, arguments.models, scratch / name, arguments.limit)
        )
        for tool, ops, size, checks, seconds, peak, note in found:
            rows.append([name, tool, ops, size, checks, f"{seconds:.1f}", round(peak / 1e6), note])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Case", "Tool", "Ops", "Bytes", "Checks", "Seconds", "Peak MB", "Note"]
    print(tabulate(rows, header, "github", intfmt=",", floatfmt=".1f"))


if __name__ == "__main__":
    main()
