"""The output folder of a reduction: one owner at a time, and whole at every moment."""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from nnrepro.core.errors import InputError
from nnrepro.reducer.oracle.problem import OutOfBudget

JOURNAL = ".journal"
FORMAT = 1
_RECORDS = ("entry.toml", "result.json")
_OURS = ("model.", "twin.", "inputs.npz", "report.html", *_RECORDS)
_AT_CWD, _EXCHANGE = -100, 2
Written = TypeVar("Written")


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    libc = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):
        if sys.platform == "darwin":
            return not libc.renamex_np(bytes(first), bytes(second), _EXCHANGE)
        return not libc.renameat2(_AT_CWD, bytes(first), _AT_CWD, bytes(second), _EXCHANGE)
    return False


def _uninterrupted(action: Callable[[], None]) -> None:
    """Run `action` to its end or not at all, even if the caller is interrupted meanwhile.

    Python raises `KeyboardInterrupt` only in the main thread, so the action gets a thread of its own.
    """
    outcome: Future[None] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                action()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=False).start()
        outcome.result()
    finally:
        outcome.cancel()  # has an effect only if the action has not begun
        while outcome.running():
            with contextlib.suppress(KeyboardInterrupt):  # the first one is already on its way up
                outcome.exception()


def _link(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True, copy_function=os.link)
    else:
        os.link(source, target, follow_symlinks=False)


def _move_in(staged: Path, folder: Path, can_swap: bool) -> None:
    """Put the staged files in place: in one step if the system can, or else one by one."""
    if not folder.exists():
        staged.rename(folder)
        return
    written = sorted(staged.iterdir(), key=lambda path: path.name in _RECORDS)
    if can_swap:
        with contextlib.suppress(OSError):  # a file system without links
            for path in folder.iterdir():
                if not path.name.startswith(_OURS):
                    _link(path, staged / path.name)
            if _exchange(staged, folder):
                return
    # The record goes first and comes back last, so a folder that has one is whole.
    ours = [path for path in folder.iterdir() if path.name.startswith(_OURS)]
    for path in sorted(ours, key=lambda path: path.name not in _RECORDS):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in written:
        path.replace(folder / path.name)


def publish(folder: Path, write: Callable[[Path], Written]) -> Written:
    """Replace our files in `folder` with what `write` puts into an empty one. Other files stay."""
    can_swap = os.access(folder.parent, os.W_OK) and not os.path.ismount(folder) and folder != Path.cwd()
    staged = folder.with_name(f".{folder.name}.new") if can_swap else folder / ".new"
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        result = write(staged)
        _uninterrupted(lambda: _move_in(staged, folder, can_swap))
        return result
    finally:
        shutil.rmtree(staged, ignore_errors=True)


class OutputFolder:
    """Holds a folder's journal, locked. After a failure the journal is kept only if there is something to resume."""

    def __init__(self, path: Path, identity: dict[str, Any], resume: bool) -> None:
        """`identity` is all that has to be the same for a run to resume another."""
        self.path = path.resolve()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{path} is a file; give -o a new folder")
        self._is_new = not self.path.exists()
        journal = self.path / JOURNAL
        if not journal.exists() and not self._is_new and any(self.path.iterdir()):
            raise InputError(f"{path} is not empty, and nothing in it is overwritten; give -o a new folder")
        self.path.mkdir(parents=True, exist_ok=True)
        self.journal = journal.open("a+b")
        try:
            self._claim(path, {"format": FORMAT, **identity}, resume)
        except BaseException:
            self.journal.close()
            raise

    def _claim(self, path: Path, identity: dict[str, Any], resume: bool) -> None:
        try:
            fcntl.flock(self.journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another reduction is writing to {path}; wait for it, or give -o another folder"
            ) from None
        self.journal.seek(0)
        header = self.journal.readline()
        if not header.endswith((b"\n", b"}")):  # none yet, or one that a full disk cut short
            self.journal.truncate(0)
            self.journal.write(json.dumps(identity).encode())
            self.journal.flush()
            return
        if not resume:
            raise InputError(
                f"{path} holds an earlier reduction; pass --resume to go on with it, or give -o a new folder"
            )
        try:
            earlier = dict(json.loads(header))
        except (ValueError, TypeError):
            raise InputError(f"{path / JOURNAL} is damaged; give -o a new folder") from None
        for key, value in identity.items():
            if earlier.get(key) != value:
                raise InputError(
                    f"{path} was reduced with another {key}; resume it as it was started, or give -o a new folder"
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        has_results = any(path.name != JOURNAL for path in self.path.iterdir())
        is_final = kind is not None and issubclass(kind, Exception) and not issubclass(kind, OSError | OutOfBudget)
        if is_final and not has_results:
            (self.path / JOURNAL).unlink(missing_ok=True)
            if self._is_new:
                self.path.rmdir()
        with contextlib.suppress(OSError):
            self.journal.close()
