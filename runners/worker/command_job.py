"""The job that runs a `--check` command. It runs in the worker."""

import os


def prepare() -> None:
    pass


def run(line: str, cwd: str) -> None:
    os.chdir(cwd)
    os.execv("/bin/sh", ["sh", "-c", line])
