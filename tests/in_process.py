"""Runs the command line without the cost of a new interpreter."""

import contextlib
import io
import signal
import sys
from subprocess import CompletedProcess
from unittest import mock

import pytest

from nnrepro.cli import main


def cli(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["nnrepro", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return CompletedProcess(arguments, exited.value.code or 0, out.buffer.getvalue().decode(), err.getvalue())


def refusal(*arguments):
    """The one line of a command that has to exit 2."""
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("note: "))
    return line
