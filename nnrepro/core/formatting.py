"""Lays out generated Python as a person would."""

import subprocess
import sys


def formatted(code: str, width: int = 100, sort_imports: bool = False) -> str:
    steps = [["format"]]
    if sort_imports:
        steps.insert(0, ["check", "--select=I001", "--fix-only"])
    for step in steps:
        command = [sys.executable, "-m", "ruff", *step, "--isolated", f"--line-length={width}", "-"]
        done = subprocess.run(command, input=code, capture_output=True, encoding="utf-8", check=False)
        if done.returncode == 0:
            code = done.stdout
    return code
