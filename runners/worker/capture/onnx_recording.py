"""Records an ONNX model, and passes its calls on to the PyTorch model that it was exported from."""

from __future__ import annotations

import contextlib
import hashlib
import io
import mmap
import os
import re
import shutil
from typing import Any, Callable, ContextManager, Iterator, Mapping

from nnrepro.runners.worker.capture.recording import Call, Recording
from nnrepro.runners.worker.capture.session import harmless
from nnrepro.runners.worker.npz import write_npz

MODEL = "model.onnx"
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
"""This is how protobuf spells the name of a tensor's external file. The script's interpreter may lack `onnx`."""

OnCall = Callable[[Mapping[str, Any]], ContextManager[None]]
"""It surrounds one call, and gets the arrays by name, in the model's order."""
EXPORTS: dict[str, OnCall] = {}
"""This maps the digest of each model that the script has exported to what records its calls."""


@contextlib.contextmanager
def _content(source: Any) -> Iterator[Any]:
    """Yield the bytes of a model that is given as bytes, a buffer or a path."""
    if isinstance(source, (bytes, io.BytesIO)):
        yield source if isinstance(source, bytes) else source.getvalue()
    else:
        with open(source, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            yield mapped


def is_onnx(source: Any) -> bool:
    """Say whether this is a model in ONNX's format, which starts with the field `ir_version`."""
    is_file = isinstance(source, (str, os.PathLike)) and os.path.isfile(source) and os.path.getsize(source) > 0
    if not (is_file or isinstance(source, (bytes, io.BytesIO))):
        return False
    with _content(source) as content:
        return bool(content[:1] == b"\x08")


def _external_files(source: Any, content: Any) -> list[str]:
    if not isinstance(source, (str, os.PathLike)):
        return []
    names = {os.fsdecode(content[found.end() : found.end() + found[1][0]]) for found in _LOCATION.finditer(content)}
    inside = (name for name in sorted(names) if not os.path.isabs(name) and ".." not in name.split("/"))
    return [name for name in inside if os.path.isfile(os.path.join(os.path.dirname(source), name))]


def digest_of(source: Any) -> str:
    with _content(source) as content:
        digest = hashlib.sha256(content)
        for name in _external_files(source, content):
            status = os.stat(os.path.join(os.path.dirname(source), name))
            digest.update(repr((status.st_ino, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _save(source: Any, folder: str) -> dict[str, Any]:
    with _content(source) as content, open(os.path.join(folder, MODEL), "wb") as file:
        file.write(content)
        for name in _external_files(source, content):
            os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
            shutil.copyfile(os.path.join(os.path.dirname(source), name), os.path.join(folder, name))
    return {"model": MODEL}


_RECORDINGS: dict[tuple[int, str], Recording] = {}


def recording_of(source: Any, tool: str) -> tuple[Recording, OnCall | None]:
    """Return the one recording of a model, however often it is loaded, and what records calls for its exporter."""
    digest = digest_of(source)
    key = os.getpid(), digest
    if key not in _RECORDINGS:
        is_path = isinstance(source, (str, os.PathLike))
        name = os.path.splitext(os.path.basename(source))[0] if is_path else "model"
        _RECORDINGS[key] = Recording(name, tool, ".npz", lambda folder: _save(source, folder))
    return _RECORDINGS[key], EXPORTS.get(digest)


def on_call(recording: Recording) -> OnCall:
    def calling(arrays: Mapping[str, Any]) -> ContextManager[None]:
        shapes = {name: array.shape for name, array in arrays.items()}
        return recording.calling(Call(lambda path: write_npz(path, arrays), lambda: shapes))

    return calling


def surround(listeners: Any, arrays: Callable[[], Mapping[str, Any]], what: str) -> contextlib.ExitStack:
    """Return the context for one call, in which each of `listeners` records it."""
    stack = contextlib.ExitStack()
    with harmless(f"record a call of {what}"):
        given = arrays()
        for listener in filter(None, listeners):
            stack.enter_context(listener(given))
    return stack
