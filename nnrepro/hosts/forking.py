"""Starts a script in a copy of this process, which spares it the imports that are done here already."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from typing import IO, NoReturn

from nnrepro.core.collector import collect_as_usual

_is_allowed = False


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let workers be forks of this process. The caller vouches that it has run no model and holds none."""
    global _is_allowed
    has_streams = bool(sys.stdin and sys.stdout and sys.stderr)  # a shell may have closed them
    _is_allowed = has_streams and threading.active_count() == 1
    try:
        yield
    finally:
        _is_allowed = False


def is_allowed() -> bool:
    return _is_allowed


def _run_as_a_new_interpreter(arguments: list[str], streams: list[int], variables: Mapping[str, str]) -> NoReturn:
    try:
        os.setsid()
        for standard, descriptor in enumerate(streams):
            os.dup2(descriptor, standard)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        for number in (signal.SIGTERM, signal.SIGHUP):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        collect_as_usual()
        os.environ.update(variables)
        tempfile.tempdir = None
        sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in os.environ
        if not sys.flags.safe_path:
            del sys.path[0]  # it may be the user's folder
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        os._exit(1)


class Fork:
    """Runs a script in a session of its own, and is used like a `subprocess.Popen` with two pipes."""

    def __init__(self, arguments: list[str], log: IO[bytes], variables: Mapping[str, str]) -> None:
        their_input, our_output = os.pipe()
        our_input, their_output = os.pipe()
        started, starting = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            _run_as_a_new_interpreter(arguments, [their_input, their_output, log.fileno()], variables)
        for descriptor in (their_input, their_output, starting):
            os.close(descriptor)
        os.read(started, 1)  # the pipe ends once the child has its session, and can be killed as a group
        os.close(started)
        self.stdin, self.stdout = os.fdopen(our_output, "wb"), os.fdopen(our_input, "rb")
        self._status: int | None = None
        self._reaping = threading.Lock()

    def poll(self) -> int | None:
        with self._reaping:
            if self._status is None:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
                if ended:
                    self._status = os.waitstatus_to_exitcode(status)
            return self._status

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.002)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
