"""Reads NumPy's files, without unpickling, and without trusting the sizes that they declare."""

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from nnrepro.core import limits
from nnrepro.core.arrays import Array
from nnrepro.core.errors import InputError
from nnrepro.core.files import require_content
from nnrepro.core.text import one_line

MAGIC = b"\x93NUMPY"
_DAMAGE = (ValueError, TypeError, SyntaxError, EOFError, RuntimeError, tokenize.TokenError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def read_npy(file: IO[bytes], size: int, what: str) -> Array:
    """Read one array from a file of `size` bytes. Errors call the file `what`."""
    try:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            raise InputError(f"{what} holds pickled objects, which are never loaded; save plain arrays")
        declared = limits.elements(what, shape) * max(dtype.itemsize, 1)
        if declared > size:
            raise InputError(f"{what} is truncated: it declares {limits.size_text(declared)}; save it again")
        limits.require_inputs_fit(what, declared)
        file.seek(0)
        return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except _DAMAGE as error:
        raise InputError(f"{what} is not a whole array ({one_line(error, 100)}); save it with numpy.save") from error


def unpack_npz(file: IO[bytes], what: str) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            # Finder adds a folder of its own to what it compresses.
            members = [m for m in archive.infolist() if not m.filename.startswith("__MACOSX/")]
            members = [m for m in members if not m.filename.endswith("/")]
            limits.require_few_members(what, len(members))
            limits.require_inputs_fit(f"{what}, unpacked,", sum(member.file_size for member in members))
            for member in members:
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as inner:
                    arrays[name] = read_npy(inner, member.file_size, f"{what}: {name!r}")
    except _ZIP_DAMAGE as error:
        raise InputError(f"{what} is not a whole .npz file; save it with numpy.savez(path, NAME=array)") from error
    return arrays


def read_npz(path: Path) -> dict[str, Array]:
    require_content(path)
    with path.open("rb") as file:
        return unpack_npz(file, str(path))
