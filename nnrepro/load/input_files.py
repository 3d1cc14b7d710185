"""The `--inputs` flags: which files they mean, and which input each array is for."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nnrepro.core import limits
from nnrepro.core.arrays import Array
from nnrepro.core.errors import InputError
from nnrepro.load.input_formats import KINDS, Given, natural, read_file

_NUMBERED = re.compile(r"(?:input_?)?\d+", re.IGNORECASE)
_EXPECTED_OUTPUT = re.compile(r"output_\d+\.pb", re.IGNORECASE)


def _in_order(paths: list[Path]) -> list[Path]:
    kept = (path for path in paths if not (path.name.startswith(".") or _EXPECTED_OUTPUT.fullmatch(path.name)))
    return sorted(kept, key=lambda path: natural(str(path)))


def _files_in(folder: Path, tell: Callable[[str], None]) -> list[Path]:
    paths = _in_order(list(folder.iterdir()))
    if sets := [path for path in paths if path.name.startswith("test_data_set_") and path.is_dir()]:
        tell(f"using the inputs in {sets[0]}")
        return _files_in(sets[0], tell)
    for suffix in (".pb", ".npy"):
        if found := [path for path in paths if path.suffix.lower() == suffix]:
            return found
    if rounds := [path for path in paths if re.fullmatch(r"\d+\.json", path.name)]:  # Polygraphy's, one an iteration
        tell(f"using the inputs in {rounds[0]}")
        return rounds[:1]
    raise InputError(f"--inputs {folder} holds no input_0.pb and no .npy files; give a file: {KINDS}")


def _read_flag(flag: str, tell: Callable[[str], None]) -> list[Given]:
    path = Path(os.path.expanduser(flag))
    if path.is_dir():
        files = _files_in(path, tell)
    elif path.exists():
        files = [path]
    else:
        for split in re.finditer("=", flag):
            file = Path(os.path.expanduser(flag[split.end() :]))
            if file.is_file():
                found = read_file(file, tell)
                if len(found) != 1:
                    raise InputError(f"--inputs {flag}: a name goes with one array, but the file holds {len(found)}")
                return [Given(flag[: split.start()], found[0].array)]
        files = _in_order([Path(match) for match in glob.glob(str(path))]) or [path]
    limits.require_inputs_fit(flag, sum(file.stat().st_size for file in files if file.is_file()))
    arrays = []
    for file in files:
        # Among several files, the order of names is a place only where they are numbered.
        has_place = len(files) == 1 or _NUMBERED.fullmatch(file.stem) is not None
        arrays += [given._replace(by_place=given.by_place and has_place) for given in read_file(file, tell)]
    return arrays


def read_inputs(flags: Sequence[str], wanted: Sequence[str] | None, tell: Callable[[str], None]) -> dict[str, Array]:
    """Read each flag: a file, a folder, a pattern or NAME=FILE. `wanted` names the model's inputs, if known."""
    given = [each for flag in flags for each in _read_flag(flag, tell)]
    names = {each.name for each in given}
    free = [name for name in wanted or () if name not in names]
    arrays: dict[str, Array] = {}
    for place, (name, array, by_place) in enumerate(given):
        if by_place and free and name not in (wanted or ()):
            if len(given) > 1:
                tell(f"{name} is taken for the input {free[0]!r}")
            name = free.pop(0)
        elif by_place and wanted is None and name in arrays:
            name = f"{name}.{place}"
        if name in arrays:
            raise InputError(f"--inputs gives {name!r} twice; give each input once")
        # Workers get raw bytes, so those have to be in this machine's order.
        arrays[name] = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    limits.require_inputs_fit("--inputs", sum(array.nbytes for array in arrays.values()))
    if wanted is None and len(arrays) > 1:
        tell(f"the inputs go in the order {', '.join(arrays)}, unless those are the names of the model's arguments")
    return arrays
