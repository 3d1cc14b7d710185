"""Runs the command line without the cost of a new interpreter."""

import contextlib
import io
import signal
from subprocess import CompletedProcess
from unittest import mock

from nnrepro.cli import run_interruptibly


def cli(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True), io.StringIO()
    with (
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = run_interruptibly(list(map(str, arguments)))
    return CompletedProcess(arguments, status, out.buffer.getvalue().decode(), err.getvalue())


def refusal(*arguments):
    """The one line of a command that has to exit 2."""
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, ""), done
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("note: "))
    return line
