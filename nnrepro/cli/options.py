"""Defines the flags and the ways of printing that several subcommands share."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnrepro.core.text import one_line

COMPILER = "name[==release][:option=value,...]; see `nnrepro compilers`."

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=".onnx, .onnxtxt, .pt2, TorchScript .pt, file.py[:function], or an entry's name or folder. "
        "A .py, .pt or .pt2 can run code.",
    ),
]
Compiler = Annotated[str, Option("-c", "--compiler", metavar="COMPILER", help=COMPILER)]
OptionalCompiler = Annotated[str | None, Option("-c", "--compiler", metavar="COMPILER", help=COMPILER)]
Check = Annotated[
    str | None,
    Option("--check", metavar="'COMMAND {}'", help="In place of -c. Exit 0 passes, 125 cannot tell, any other fails."),
]
Output = Annotated[Path, Option("-o", "--output", metavar="DIR", help="A new or empty folder.")]
Python = Annotated[str | None, Option(metavar="PATH", help="The interpreter that has the compiler.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]FILE",
        help=".npz, .npy, .safetensors, ONNX's .pb or test_data_set_0, or Polygraphy's .json. Repeat it for more. "
        "Default: MODEL's stem with .npz if that exists, or else generated.",
    ),
]
Calls = Annotated[
    list[str] | None,
    Option("--call", metavar="FILE", help="One more call on the same compiled model, with these inputs. Repeat it."),
]
Backward = Annotated[bool, Option("--backward", help="Compare the gradients of the inputs and parameters too.")]
Vary = Annotated[
    bool, Option("--vary", help="Look for inputs that fail: signed and wide values, NaN, ties, other sizes and more.")
]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NAME=1x16", help="The shape of a generated input.")]
Seed = Annotated[int | None, Option(metavar="N", help="Generate the inputs with this seed.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Limit for one check. Default: 300.")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="Limit for one check, such as 4G. Default: 75% of the machine's.")
]
Rtol = Annotated[float | None, Option(help="Relative tolerance, in place of the measured one.")]
Atol = Annotated[float | None, Option(help="Absolute tolerance, in place of the measured one.")]
Corpora = Annotated[list[Path] | None, Option("--corpus", metavar="DIR", help="A private corpus.")]
Jobs = Annotated[
    int | None,
    Option("-j", "--jobs", metavar="N", min=1, help="Checks at a time. Default: one a core, up to 4; 1 on a device."),
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the checks on this Dask cluster.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def tell(note: str) -> None:
    print(f"note: {one_line(note, 1000)}", file=sys.stderr)
