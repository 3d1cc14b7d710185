"""Scratch folders that do not pile up, even after `kill -9`."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "nnrepro-scratch-"
_LOCK = "lock"


def _sweep() -> None:
    """Remove this user's scratch folders whose lock is free, which means that their process is gone."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid():
                with lock.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(lock.parent)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    _sweep()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with (folder / "unlocked").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            (folder / "unlocked").rename(folder / _LOCK)  # a sweep never sees it free
            (folder / "files").mkdir()
            yield folder / "files"
