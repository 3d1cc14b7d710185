"""`nnrepro compilers`."""

import json
from typing import Any

from nnrepro.cli import options


def compilers(python: options.Python = None, as_json: options.Json = False) -> None:
    """List the compilers: what is installed, its release, and how to get the rest."""
    from tabulate import tabulate

    from nnrepro.runners.registry import installed_releases, parse_compiler

    rows: list[dict[str, Any]] = []
    for name, release in installed_releases(python).items():
        runner = parse_compiler(name).runner
        choices = [f"{key}={'|'.join(map(str, values)).lower()}" for key, values in runner.options.items()]
        takes = ["onnx"] * bool(runner.compile_onnx) + ["pytorch"]
        rows.append({"name": name, "release": release, "models": takes, "options": choices, "install": runner.install})
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = [
        [
            row["name"],
            row["release"] or "not installed",
            ", ".join(row["models"]),
            "\n".join(row["options"]),
            "" if row["release"] else row["install"],
        ]
        for row in rows
    ]
    print(
        tabulate(
            table, ["compiler", "release", "models", "options (default first)", "to get it"], disable_numparse=True
        )
    )
