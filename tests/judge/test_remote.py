"""Real Dask and pytest-xdist workers, on loopback."""

import contextlib
import hashlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import RELU, STAND_IN, nnrepro, write_onnx, write_torch

from nnrepro.commands.judges import judge_for
from nnrepro.hosts.registry import parse_compiler
from nnrepro.hosts.workers import Workers
from nnrepro.judge.case import Case, Command
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.plan import Plan
from nnrepro.reducer.driver.reduction import reduce_model

DASK = Path(sys.executable).with_name("dask")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def started(*commands, **popen):
    processes = [subprocess.Popen(command, **{**QUIET, **popen}) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    port, elsewhere = free_port(), tmp_path_factory.mktemp("elsewhere")
    address, local = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    worker = [DASK, "worker", address, "--nthreads", "2", "--no-nanny", *local]
    env = {**os.environ, "TMPDIR": str(elsewhere)}
    with started([DASK, "scheduler", "--port", str(port), *local], worker, worker, cwd=elsewhere, env=env):
        with distributed.Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address


def weighted_model(folder):
    nodes = "a = MatMul(x, u) b = Sin(a) c = Relu(b) d = MatMul(c, v) e = Cos(d) y = Neg(e)"
    path = write_onnx(folder, f"g (float[150,150] x) => (float[150,150] y) {{ {nodes} }}")
    model, rng = onnx.load(path), np.random.RandomState(0)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(rng.rand(150, 150).astype("f4"), name) for name in "uv")
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def test_a_cluster_gets_each_weight_once_and_a_python_model_with_its_neighbours(cluster, tmp_path):
    from nnrepro.judge.cluster import host as cluster_host

    fragment, sent = load_file(weighted_model(tmp_path)), []
    with judge_for(Workers(), cluster) as remote:
        run = remote._client.run

        def recording(task, *arguments, **where):
            sent.extend([(*where["workers"], arguments[1])] if task is cluster_host.receive else [])
            return run(task, *arguments, **where)

        remote._client.run = recording
        compiler = parse_compiler(f"{STAND_IN}:fault=error")
        (result,) = reduce_model(Case(fragment, compiler), remote, Plan(tmp_path / "out", jobs=remote.capacity))
        assert (remote.capacity, result.ops_after, result.verified) == (4, 1, True)
        weights = hashlib.sha256((tmp_path / "weights.bin").read_bytes()).hexdigest()
        assert len(sent) == len(set(sent)) and weights in {digest for _, digest in sent}

        (tmp_path / "helper.py").write_text("SCALE = 2")
        path = write_torch(tmp_path, "def forward(self, x):\n    import helper\n    return x * helper.SCALE")
        check = Command('test -f "$(dirname {})/helper.py" && test "$(dirname {})" != ' + shlex.quote(str(tmp_path)))
        assert remote.check(Case(load_file(path), check)).outcome == "pass"


@pytest.mark.slow
def test_a_worker_killed_midway_changes_nothing(cluster, judge, tmp_path):
    import distributed

    with distributed.Client(cluster, set_as_default=False) as client:
        victim = next(iter(client.run(os.getpid).values()))
        fault = "grep -q Sin {} && grep -q Cos {} && echo planted && exit 1; exit 0"
        path, calls = weighted_model(tmp_path), shlex.quote(str(tmp_path / "calls"))
        killing = f"echo >> {calls}; [ $(wc -l < {calls}) -ge 6 ] && kill -9 {victim} 2>/dev/null; {fault}"
        done = nnrepro("reduce", path, "--check", killing, "--scheduler", cluster, "-o", tmp_path / "remote", "--json")
        assert done.returncode == 0, done.stderr
        assert len(client.nthreads()) == 1
    (local,) = reduce_model(Case(load_file(path), Command(fault)), judge, Plan(tmp_path / "local"))
    assert (tmp_path / "remote/model.onnx").read_bytes() == (tmp_path / "local/model.onnx").read_bytes()
    assert json.loads(done.stdout)["conditions"] == local.conditions


def test_a_scheduler_that_is_not_there_gets_exit_2(tmp_path):
    pytest.importorskip("distributed")
    done = nnrepro(
        "reduce", write_onnx(tmp_path, RELU), "-c", "onnxruntime", "-o", tmp_path / "out", "--scheduler", "no://where"
    )
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and not (tmp_path / "out").exists()


SOCKET_SERVER = """
import sys, execnet.gateway_base, execnet.script.socketserver as server
server.execmodel = execnet.gateway_base.get_execmodel("main_thread_only")
server.startserver(server.bind_and_listen(sys.argv[1], server.execmodel), loop=True)
"""


@pytest.mark.slow
def test_socket_workers_that_alone_have_the_compiler_give_the_results_of_a_local_run(tmp_path):
    sdk, elsewhere, here = (tmp_path / name for name in ("sdk", "elsewhere", "here"))
    for folder in (sdk / "acme-1.0.dist-info", elsewhere, here / "corpus/good", here / "corpus/bad"):
        folder.mkdir(parents=True)
    (sdk / "acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (sdk / "acme.py").touch()
    source = STAND_IN.read_text().replace('distribution="onnxruntime"', 'distribution="acme"')
    (runner := tmp_path / "runner.py").write_text(source.replace("(kind):\n", "(kind):\n    import acme\n", 1))
    for name, body in (("good", RELU), ("bad", RELU.replace("Relu", "Sin"))):
        write_onnx(here / "corpus" / name, body)
        (here / "corpus" / name / "entry.toml").write_text('format = 1\ntitle = "t"\n')
    command = ["run", "--corpus", "corpus", "-c", f"{runner}:fault=wrong", "--results"]
    assert nnrepro(*command, "none.json", cwd=here).returncode == 2
    assert nnrepro(*command, "local.json", cwd=here, env={"PYTHONPATH": str(sdk)}).returncode == 1

    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    servers = [[sys.executable, "-u", "-c", SOCKET_SERVER, address] for address in addresses]
    with started(
        *servers, cwd=elsewhere, env={**os.environ, "PYTHONPATH": str(sdk)}, stdout=subprocess.PIPE
    ) as running:
        for server in running:
            server.stdout.readline()
        time.sleep(0.1)
        hosts = ["-d", *(f"--tx=socket={address}" for address in addresses)]
        done = nnrepro(*command, "remote.json", *hosts, "--update", cwd=here)
        assert "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr
        (recorded,) = (here / "corpus/_expectations").iterdir()
        # The hosts get both the corpus's expectations and the user's own.
        failures = 'failures = [{outcome = "mismatch", evidence = "reported"}]'
        recorded.write_text(text := recorded.read_text().replace('passes = ["1.0"]', failures))
        (here / "mine.toml").write_text(text.replace("good", "bad"))
        done = nnrepro(*command[:-1], *hosts, "--expectations", "mine.toml", cwd=here)
        assert "1 xfailed, 1 xpassed" in done.stdout, done.stdout + done.stderr
        missing = nnrepro("run", "--corpus", "corpus", "-c", "tensorrt", *hosts, cwd=here)
        assert missing.returncode == 4 and "tensorrt is not installed" in missing.stderr
    local, remote = (json.loads((here / name).read_text()) for name in ("local.json", "remote.json"))
    for results in (local, remote):
        del results["created"]
        for result in results["results"]:
            del result["timings"]
    assert remote == local and len(local["results"]) == 2
