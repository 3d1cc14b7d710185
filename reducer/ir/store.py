"""The scratch folder of candidates. Each large tensor is written there once, under its hash."""

import weakref
from collections.abc import Callable
from pathlib import Path

from nnrepro.core.arrays import Array, array_digest

INLINE_BYTES = 16 << 10
"""Smaller tensors stay in the model file, where shape inference can read them."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests: dict[int, tuple[weakref.ref[Array], str]] = {}
        self._files: dict[str, list[weakref.ref[Array]]] = {}

    def digest(self, array: Array) -> str:
        known = self._digests.get(id(array))
        if known is None or known[0]() is not array:
            self._digests[id(array)] = weakref.ref(array), array_digest(array)
        return self._digests[id(array)][1]

    def file(self, array: Array, suffix: str, write: Callable[[Path], object]) -> str:
        """Return the name of the file that holds `array`; `write` is called if there is none yet."""
        name = f"tensor-{self.digest(array)}{suffix}"
        if name not in self._files:
            write(self.folder / name)
        holders = self._files.setdefault(name, [])
        if not any(holder() is array for holder in holders):
            holders.append(weakref.ref(array))
        return name

    def tidy(self) -> None:
        """Delete the files of tensors that no graph holds any more."""
        self._digests = {key: known for key, known in self._digests.items() if known[0]() is not None}
        for name, holders in list(self._files.items()):
            if all(holder() is None for holder in holders):
                (self.folder / name).unlink()
                del self._files[name]
