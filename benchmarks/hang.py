"""Reduces a real hang of IREE that is buried in ResNeXt-50: `python benchmarks/hang.py`."""

import argparse
import tempfile
from pathlib import Path

from measure import BIN, compiler_share, nnrepro_reduce
from models import build
from tabulate import tabulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("out/models"), help="where built models are kept")
    parser.add_argument("--timeout", default="60", help="it has to be more than the healthy model takes to compile")
    parser.add_argument("--nnrepro", default=BIN / "nnrepro", help="the command of another release, to time that")
    arguments = parser.parse_args()
    model = build("iree_pad_wrap_hang@resnext", arguments.models)
    Path("out").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="hang-", dir="out"), "reduced")
    run, result = nnrepro_reduce(model, folder, "-c", "iree", "--timeout", arguments.timeout, program=arguments.nnrepro)
    if result is None:
        raise SystemExit(f"the reduction failed; see {folder}.log")
    checks = result["checks"] + result["explain_checks"]
    row = [result["ops_before"], result["ops_after"], checks, round(run.seconds), compiler_share(folder, run.seconds)]
    print(tabulate([row], ["Ops", "Reduced", "Checks", "Seconds", "Compiler"], "github"))


if __name__ == "__main__":
    main()
