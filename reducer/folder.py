"""The output folder of a reduction: one owner at a time, and whole at every moment."""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from nnrepro.errors import InputError

JOURNAL = ".journal"
FORMAT = 1
_RECORDS = ("entry.toml", "result.json")
_OURS = ("model.", "twin.", "inputs.npz", "report.html", *_RECORDS)
_AT_CWD, _EXCHANGE = -100, 2


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    with contextlib.suppress(AttributeError):
        failed = (
            libc.renamex_np(a, b, _EXCHANGE)
            if sys.platform == "darwin"
            else libc.renameat2(_AT_CWD, a, _AT_CWD, b, _EXCHANGE)
        )
        return not failed
    return False


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _link(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True, copy_function=os.link)
    else:
        os.link(source, target, follow_symlinks=False)


def publish(folder: Path, write: Callable[[Path], object]) -> None:
    """Replace our files in `folder` with what `write` puts into an empty one. Other files stay."""
    others = [path for path in folder.iterdir() if not path.name.startswith(_OURS)] if folder.exists() else []
    can_swap = os.access(folder.parent, os.W_OK) and not os.path.ismount(folder) and folder != Path.cwd()
    staged = folder.with_name(f".{folder.name}.new") if can_swap else folder / ".new"
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        write(staged)
        written = sorted(staged.iterdir(), key=lambda path: path.name in _RECORDS)
        with _uninterrupted():
            if not folder.exists():
                staged.rename(folder)
                return
            with contextlib.suppress(OSError):  # a file system without links
                for path in others if can_swap else ():
                    _link(path, staged / path.name)
                if can_swap and _exchange(staged, folder):
                    return
            # The record goes first and comes back last, so a folder that has one is whole.
            for path in sorted(folder.iterdir(), key=lambda path: path.name not in _RECORDS):
                if path.name.startswith(_OURS):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            for path in written:
                path.replace(folder / path.name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


class OutputFolder:
    """Holds the journal, locked. It is kept only if there is something to resume."""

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
        if not has_results and kind is not None and issubclass(kind, Exception) and not issubclass(kind, OSError):
            (self.path / JOURNAL).unlink(missing_ok=True)
            if self._is_new:
                self.path.rmdir()
        with contextlib.suppress(OSError):
            self.journal.close()
