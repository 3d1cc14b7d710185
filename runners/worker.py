"""The worker process: imports a compiler once, then forks for each job.

It is run as a script, by an interpreter that need not have nnrepro. Requests and replies are lines
of JSON; a job's arguments and result are `wire` files in the job's own folder.
"""

from __future__ import annotations

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
if __name__ == "__main__":
    # Left on the path, this folder's onnxruntime.py and tvm.py would shadow the real packages.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]

import contextlib
import faulthandler
import functools
import importlib
import json
import shutil
import tempfile
import time
import traceback
import types
from typing import Any


def _mount_runners() -> None:
    for name, path in (("nnrepro", []), ("nnrepro.runners", [_HERE])):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = path


def _resolve(target: str) -> Any:
    module, _, function = target.partition(":")
    return getattr(importlib.import_module("nnrepro.runners." + module), function)


def _describe(error: BaseException) -> dict[str, Any]:
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < 20:
        chain.append(chain[-1].__cause__)
    return {
        "chain": [
            {
                "type": type(link).__name__,
                "ours": type(link).__module__.startswith("nnrepro."),
                "message": str(link)[:20_000],
                "frames": [[f.filename, f.name, f.lineno] for f in traceback.extract_tb(link.__traceback__)],
            }
            for link in chain
        ],
        "operators": list(getattr(error, "operators", ())),
    }


def _work(request: dict[str, Any], private: list[int]) -> None:
    from nnrepro.runners import interface, wire

    def note_stage(name: str) -> None:
        with open(os.path.join(folder, "stages"), "a") as file:
            file.write(f"{name} {time.time()}\n")

    for descriptor in private:
        os.close(descriptor)
    folder = request["folder"]
    os.chdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    faulthandler.enable()
    interface.on_stage = note_stage
    try:
        result = {"value": _resolve(request["job"])(**wire.load(os.path.join(folder, "arguments")))}
        wire.dump(result, os.path.join(folder, "result"))
    except BaseException as error:  # a compiler may call sys.exit
        traceback.print_exc()
        wire.dump({"error": _describe(error)}, os.path.join(folder, "result"))
    sys.stdout.flush()
    sys.stderr.flush()


def main() -> None:
    scratch, prepare, arguments = json.loads(sys.argv[1])
    # Compilers print and read as they please, so the protocol moves off the standard streams.
    requests, replies = os.fdopen(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(**message: Any) -> None:
        data = json.dumps(message).encode() + b"\n"
        while data:
            data = data[os.write(replies, data) :]

    _mount_runners()
    try:
        try:
            from nnrepro.runners import supervise, wire  # noqa: F401

            ready = _resolve(prepare)(**arguments)
        except Exception as error:
            reply(failed=f"{type(error).__name__}: {error}")
            return
        reply(ready=ready)
        supervise.stop_thread_pools()
        supervise.adopt_orphans()
        for line in requests:
            request = json.loads(line)
            sys.stdout.flush()
            job = functools.partial(_work, request, [requests.fileno(), replies])
            limits = request["folder"], request["timeout"], request["memory"]
            reply(**supervise.run(job, *limits, requests.fileno(), lambda pid: reply(child=pid)))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main()
    os._exit(0)
