"""Publishing an output folder is safe from interrupts, and works from any thread."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import RELU, STAND_IN, ops_of, write_onnx

import nnrepro
from nnrepro.reducer.driver.folder import publish


def writing(text):
    def write(staged):
        for name in ("model.py", "entry.toml"):
            (staged / name).write_text(text)

    return write


@pytest.mark.parametrize("interrupts", [1, 3])
def test_an_interrupt_waits_until_the_folder_is_whole(tmp_path, monkeypatch, interrupts):
    out = tmp_path / "out"
    publish(out, writing("old"))
    (out / "notes.txt").write_text("mine")
    handled = threading.Semaphore(0)

    def interrupt(number, frame):
        handled.release()
        raise KeyboardInterrupt

    def interrupted_exchange(staged, folder):
        for _ in range(interrupts):
            time.sleep(0.05)  # lets the caller get back to waiting
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            handled.acquire(timeout=1)
        return False  # so that the files move one by one

    monkeypatch.setattr("nnrepro.reducer.driver.folder._exchange", interrupted_exchange)
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            publish(out, writing("new"))
    finally:
        signal.signal(signal.SIGINT, before)
    found = {path.name: path.read_text() for path in out.iterdir()}
    assert found == {"model.py": "new", "entry.toml": "new", "notes.txt": "mine"}
    assert list(tmp_path.iterdir()) == [out]


def test_an_error_while_moving_the_files_reaches_the_caller(tmp_path):
    (tmp_path / "out").write_text("a file")
    with pytest.raises(NotADirectoryError):
        publish(tmp_path / "out", writing("new"))
    assert (tmp_path / "out").read_text() == "a file"


def test_reduce_works_outside_the_main_thread(tmp_path):
    model = write_onnx(tmp_path, RELU.replace("Relu", "Sin"))
    with ThreadPoolExecutor(1) as pool:
        reducing = pool.submit(nnrepro.reduce, model, compiler=f"{STAND_IN}:fault=error", output=tmp_path / "out")
    assert reducing.result().verified and ops_of(tmp_path / "out/model.onnx") == ["Sin"]
