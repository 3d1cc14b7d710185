"""Starts workers, and calls jobs in them."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnrepro.errors import InputError
from nnrepro.masking import key_line
from nnrepro.runners import wire
from nnrepro.text import one_line, printable

TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
STARTUP_SECONDS = 600
FULL_BYTES, NEARLY_FULL_BYTES = 64 << 10, 8 << 30


class Closed(Exception):
    """The pool was closed while a job ran."""


@dataclass
class Reply:
    """How a job ended: with a `value`, an `error`, past a `limit`, or with only an exit `code`."""

    log: str = ""
    code: int = 0
    limit: str | None = None
    seconds: float = 0.0
    value: Any = None
    error: dict[str, Any] | None = None
    returned: bool = False
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds by stage, in order: the last is where the job ended."""


class _Worker:
    def __init__(self, python: str, prepare: str, arguments: dict[str, Any]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="nnrepro-"))
        self._ready: dict[str, Any] | None = None
        self._child: int | None = None
        script = Path(__file__).with_name("worker.py")
        environment = {"TMPDIR": str(self._scratch), "PYTHONDONTWRITEBYTECODE": "1", **TELEMETRY_OFF}
        try:
            with (self._scratch / "startup.log").open("wb") as log:
                self._process = subprocess.Popen(
                    [python, str(script), json.dumps([str(self._scratch), prepare, arguments])],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={**os.environ, **environment},
                    start_new_session=True,
                )
        except OSError as error:
            shutil.rmtree(self._scratch)
            raise InputError(f"cannot run {python}: {error.strerror}; give --python an interpreter") from error

    def _read(self) -> dict[str, Any] | None:
        assert self._process.stdout
        # Start-up scripts of the interpreter may print before the worker takes over the stream.
        return next((json.loads(line) for line in self._process.stdout if line.startswith(b'{"')), None)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ready(self) -> dict[str, Any]:
        """Wait for the imports. The result has `ready`, or `failed` with the reason."""
        if self._ready is None:
            watchdog = threading.Timer(STARTUP_SECONDS, self._process.kill)
            watchdog.daemon = True
            watchdog.start()
            self._ready = self._read()
            watchdog.cancel()
        if self._ready is None:
            log = self._scratch / "startup.log"
            said = key_line(log.read_text(errors="replace")) if log.exists() else ""
            self._ready = {"failed": said or f"it exited with status {self._process.wait()}"}
        return self._ready

    def call(self, job: str, arguments: dict[str, Any], timeout: float, memory: int) -> Reply:
        assert self._process.stdin
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            wire.dump(arguments, str(folder / "arguments"))
            request = {"job": job, "folder": str(folder), "timeout": timeout, "memory": memory}
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
            self._child = (self._read() or {}).get("child")
            ended = self._read()
            if ended is None:
                self._kill_child()
                ended = {"code": self._process.wait() or -signal.SIGKILL, "log": "the worker was killed"}
            self._child = None
            reply = Reply(**{**ended, "log": printable(ended["log"])}, stages=_stage_times(folder))
            if reply.code == 0 and reply.limit is None and (folder / "result").exists():
                result = wire.load(str(folder / "result"))
                reply.value, reply.error, reply.returned = (result.get("value"), result.get("error"), "value" in result)
            if not reply.returned and (reply.code or reply.error or not (folder / "result").exists()):
                _require_room(self._scratch, reply)
            return reply
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _kill_child(self) -> None:
        if self._child:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child, signal.SIGKILL)

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()  # the worker then kills its job's processes
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5 if self._ready else 0)
        self._kill_child()
        if self.alive:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _require_room(scratch: Path, reply: Reply) -> None:
    """What fails on a full disk says nothing about a compiler."""
    said = os.strerror(errno.ENOSPC)
    least = NEARLY_FULL_BYTES if said in reply.log else FULL_BYTES  # a compiler may have removed what it began
    if not reply.limit and scratch.exists() and shutil.disk_usage(scratch).free < least:
        raise OSError(errno.ENOSPC, said, tempfile.gettempdir())


def _stage_times(folder: Path) -> dict[str, float]:
    path = folder / "stages"
    marks = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    times = [float(mark[1]) for mark in marks] + [time.time()]
    seconds: dict[str, float] = {}
    for (name, _), start, end in zip(marks, times, times[1:], strict=False):
        seconds[name] = seconds.pop(name, 0) + end - start
    return seconds


class Pool:
    """Workers that are all prepared the same way. One starts at once, and more as threads need them."""

    def __init__(self, what: str, hint: str, python: str | None, prepare: str, **arguments: Any) -> None:
        self._what, self._hint, self._python = what, hint, python
        self._recipe = (python or sys.executable, prepare, arguments)
        self._lock = threading.Lock()
        self._closed = False
        self._all = [_Worker(*self._recipe)]
        self._idle = list(self._all)

    def _take(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise Closed
            while self._idle:
                worker = self._idle.pop()
                if worker.alive or "failed" in worker.ready():
                    break
                worker.close()
            else:
                worker = _Worker(*self._recipe)
                self._all.append(worker)
        if reason := worker.ready().get("failed"):
            self._idle.append(worker)
            where = f"in {self._python}" if self._python else "here"
            raise InputError(f"{self._what} does not load {where} ({one_line(reason, 160)}); {self._hint}")
        return worker

    def info(self) -> Any:
        """What the preparation returned."""
        worker = self._take()
        self._idle.append(worker)
        return worker.ready()["ready"]

    def call(self, job: str, timeout: float, memory: int, /, **arguments: Any) -> Reply:
        worker = self._take()
        reply = worker.call(job, arguments, timeout, memory)
        if self._closed:
            raise Closed
        self._idle.append(worker)
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._all:
            worker.close()
