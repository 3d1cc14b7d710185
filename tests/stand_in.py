"""A stand-in compiler that misbehaves on demand, on any model with a Sin in it. It is not a real compiler."""

import os
import signal
import subprocess
import sys
import time

from nnrepro.runners.interface import Fallback, Runner, Unsupported, stage


def prepare(kind):
    import onnxruntime  # noqa: F401


def misbehave(fault, marker):
    if fault == "error":
        raise KeyError(os.getpid())
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "exit":
        os._exit(0)
    if fault == "kill-worker":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)  # until the death of the worker ends this job too
    if fault == "fallback":
        raise Fallback("1 of 1 ops left on the host")
    if fault == "unsupported":
        raise Unsupported("Sin")
    if fault == "noise":
        sys.stdin.read()
        for _ in range(200):
            os.write(1, b"\xff\x1b[31m" * 50_000)
    if fault == "memory":
        hoard = []
        while len(hoard) < 200:
            hoard.append(b"x" * (10 << 20))
    if fault == "disk":
        with open("dump", "wb") as file:
            for _ in range(600):
                file.write(bytes(1 << 20))
        time.sleep(600)
    if fault in ("hang", "daemon"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", marker], start_new_session=True)
        time.sleep(600 * (fault == "hang"))


def compile_onnx(path, inputs, fault, marker):
    import onnxruntime

    stage("compile")
    with open(path, "rb") as file:
        is_triggered = b"\x03Sin" in file.read()
    if is_triggered:
        misbehave(fault, marker)
    if fault == "no-device":
        return None
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: [output + (is_triggered and fault == "wrong") for output in session.run(None, inputs)]


RUNNER = Runner(
    name="stand-in",
    distribution="onnxruntime",
    install="pip install onnxruntime",
    prepare=prepare,
    compile_onnx=compile_onnx,
    options={"fault": ["none"], "marker": ["none"]},
)
