"""`nnrepro compilers`."""

import json
from typing import Any

from nnrepro.cli import options


def compilers(python: options.Python = None, as_json: options.Json = False) -> None:
    """List the compilers: what is installed, its release, and how to get the rest."""
    from tabulate import tabulate

    from nnrepro.runners.registry import installed_releases, parse_compiler, spell

    rows: list[dict[str, Any]] = []
    for name, release in installed_releases(python).items():
        runner = parse_compiler(name).runner
        choices = [f"{key}={'|'.join(map(spell, values))}" for key, values in runner.options.items()]
        takes = ["onnx"] * bool(runner.compile_onnx) + ["pytorch"]
        facts = {"models": takes, "options": choices, "install": runner.install, "tried": runner.tried}
        rows.append({"name": name, "release": release, **facts})
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = [
        [
            row["name"] + ("" if row["tried"] else " *"),
            row["release"] or "not installed",
            ", ".join(row["models"]),
            "\n".join(row["options"]),
            "" if row["release"] else row["install"],
        ]
        for row in rows
    ]
    header = ["compiler", "release", "models", "options (default first)", "to get it"]
    print(tabulate(table, header, disable_numparse=True, maxcolwidths=[None, None, None, None, 36]))
    print(
        "\n* This runner has not been run on the real SDK: it follows the vendor's docs, and is tested on a stand-in."
    )
