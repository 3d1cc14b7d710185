"""Reading what users hand over, and writing without leaving half a file."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnrepro.compare import Array
from nnrepro.errors import InputError
from nnrepro.npy_files import unpack_npz


def require_content(path: Path) -> bytes:
    """Refuse the usual results of a failed download, and return the file's first bytes."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder, a pipe or a device; give a plain file")
    if not path.is_file():
        raise InputError(f"{path}: no such file; check the path")
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise InputError(f"{path} is empty; download or export it again")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is an HTML page, not the file itself; download it from its raw link")
    return head


def read_npz(path: Path) -> dict[str, Array]:
    require_content(path)
    with path.open("rb") as file:
        return unpack_npz(file, str(path))


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez: its keyword arguments clash with inputs named "file", and it stamps the time.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.kind in "OT":
                array = np.array(array.tolist(), dtype=str)
            elif array.dtype.isbuiltin == 2:  # bfloat16 and the like: .npz holds only their bytes
                array = array.view(f"V{array.itemsize}")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=array.nbytes > 1 << 30) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def write_atomically(path: Path, text: str) -> None:
    staged = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staged.write_text(text, encoding="utf-8")
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
