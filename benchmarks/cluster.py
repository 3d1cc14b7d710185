"""Reduces one model on Dask clusters on loopback, with a check that sleeps: `python benchmarks/cluster.py FOLDER`.

The runs are 8 workers, 8 workers of which one is killed midway, and 1 worker. The fault is a stand-in:
a model fails while it has a MaxPool, a ReduceMean and a Gemm.
"""

import contextlib
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

from measure import BIN, nnrepro_reduce
from models import build

SLEEP_SECONDS, KILL_SECONDS = 5, 40
OPS = ("MaxPool", "ReduceMean", "Gemm")
CHECK = f"sleep {SLEEP_SECONDS}; " + " && ".join(f"grep -q {shlex.quote(op)} {{}}" for op in OPS)
CHECK += " && echo planted fault && exit 1; exit 0"


@contextlib.contextmanager
def cluster(size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, quiet = f"tcp://127.0.0.1:{port}", {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes = [subprocess.Popen([BIN / "dask", "scheduler", "--port", str(port), *local], **quiet)]
    try:
        worker = [BIN / "dask", "worker", address, "--nthreads", "1", "--no-nanny", *local]
        processes += [subprocess.Popen(worker, **quiet) for _ in range(size)]
        from distributed import Client

        with Client(address, timeout=120) as client:
            client.wait_for_workers(size)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()


def run(model, folder, size, kills=False):
    shutil.rmtree(folder, ignore_errors=True)
    with cluster(size) as (address, workers):
        if kills:
            threading.Timer(KILL_SECONDS, workers[0].kill).start()
        measured, result = nnrepro_reduce(model, folder, "--check", CHECK, "--scheduler", address)
    if measured.code:
        sys.exit(f"the reduction failed; see {folder}.log")
    checks = result["checks"] + result["explain_checks"]
    print(f"{folder.name}: {measured.seconds:.0f} s, {checks} checks, {result['ops_after']} ops", flush=True)
    return measured.seconds, ((folder / "model.onnx").read_bytes(), result["conditions"])


def main(folder):
    model = build("resnext", folder)
    eight, first = run(model, folder / "8 workers", 8)
    _, second = run(model, folder / "8 workers, one killed", 8, kills=True)
    one, third = run(model, folder / "1 worker", 1)
    print(f"8 workers finish {one / eight:.1f} times sooner; the results are the same: {first == second == third}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
