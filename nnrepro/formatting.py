"""Lays out generated Python as a person would."""

import subprocess
import sys


def formatted(code: str, width: int = 100, sort_imports: bool = False) -> str:
    steps = [["check", "--select=I001", "--fix-only"]] * sort_imports + [["format"]]
    for step in steps:
        command = [sys.executable, "-m", "ruff", *step, "--isolated", f"--line-length={width}", "-"]
        done = subprocess.run(command, input=code, capture_output=True, encoding="utf-8", check=False)
        code = done.stdout if done.returncode == 0 else code
    return code
