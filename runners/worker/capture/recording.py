"""Keeps one model's folder up to date. All is written before the compiler is called, since that may never return."""

from __future__ import annotations

import atexit
import contextlib
import copy
import itertools
import json
import os
import re
import shutil
import sys
import threading
import time
from typing import Any, Callable, Iterator, NamedTuple

from nnrepro.runners.worker.capture import session
from nnrepro.runners.worker.capture.session import PLAN, harmless, inside_compiler
from nnrepro.runners.worker.torch_settings import is_data

FILE, FORMAT = "capture.json", 1
MOST_MODELS = 50
SPARE_SECONDS, SPARE_SHARE = 2.0, 0.1
"""A call past the limit is saved too, in case it is the last, while that takes no more than this of the time."""
NO_RETURN = "it never returned"

_LOCK = threading.RLock()
_NUMBERS = itertools.count(1)
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


class Call(NamedTuple):
    save: Callable[[str], None]
    """It writes the arguments to the path that it is given."""
    signature: Callable[[], object]
    """Calls for which this gives the same are alike to a compiler."""


class _Kept(NamedTuple):
    file: str
    signature: object


def _new_folder(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:60] or "model"
    for number in itertools.count(1):
        folder = os.path.join(PLAN["output"], name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):  # another process may be first
            os.mkdir(folder)
            break
    return folder


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if is_data(value)}


class Recording:
    """Records one model as one compiler got it. If the model cannot be saved, the rest does nothing."""

    def __init__(self, name: str, tool: str, suffix: str, save_model: Callable[[str], Any]) -> None:
        """`save_model` fills a folder, and returns facts for `capture.json`. `suffix` ends the calls' file names."""
        self.facts: dict[str, Any] = {"format": FORMAT, "tool": tool, "seen": 0, "notes": [], "options": {}}
        self._name, self._suffix = name, suffix
        self._kept: list[_Kept] = []
        self._spare: list[_Kept] = []
        self._made_up: list[_Kept] = []
        self._variants: dict[str, Recording] = {}
        self._start(save_model)

    def _start(self, save_model: Callable[[str], Any]) -> None:
        self.folder, self._process = "", os.getpid()
        self._began, self._spare_seconds = time.monotonic(), 0.0
        self.facts.update(place=session.place(), time=time.time(), python=sys.executable, ended="")
        if next(_NUMBERS) > MOST_MODELS:
            session.tell(f"only the first {MOST_MODELS} models of a process are saved")
            return
        with harmless(f"save {self._name}, of {self.facts['tool']} at {self.facts['place']}"), inside_compiler():
            folder = _new_folder(self._name)
            try:
                self.facts.update(save_model(folder))
            except BaseException:
                shutil.rmtree(folder)
                raise
            self.folder = folder
            atexit.register(self._update_at_exit)
            # The variables may hold secrets. The command picks the compiler's from them, and deletes the rest.
            session.leave(session.VARIABLES + os.path.basename(folder), json.dumps(dict(os.environ)))
            self.update()

    def _update_at_exit(self) -> None:
        if self._process == os.getpid():
            self.update()

    def _copy_from(self, source: str, calls: list[_Kept]) -> None:
        """Go on in a new folder, with the model in `source` and those of these calls that it still has."""

        def copy_files(folder: str) -> dict[str, Any]:
            present = set(os.listdir(source))
            self._kept, self._spare = [kept for kept in calls if kept.file in present], []
            self._made_up = [kept for kept in self._made_up if kept.file in present]
            wanted = {kept.file for kept in self._kept}
            others = [name for name in present - wanted if re.fullmatch(rf"call\d+{self._suffix}", name)]
            shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(f"{FILE}*", *others))
            return {"seen": len(self._kept)}

        self._start(copy_files)

    def update(self, **facts: Any) -> None:
        with _LOCK, harmless(f"write {FILE}"):
            if self.folder and self._process != os.getpid():  # a forked child must not write in its parent's folder
                self._copy_from(self.folder, self._kept)
            self.facts.update(facts)
            if self.folder:
                self.facts["calls"] = [kept.file for kept in (*self._kept, *self._spare, *self._made_up)]
                path = os.path.join(self.folder, FILE)
                with open(f"{path}.new", "w", encoding="utf-8") as file:
                    json.dump(self.facts, file, indent=2)
                os.replace(f"{path}.new", path)

    def note(self, text: str) -> None:
        if text not in self.facts["notes"]:
            self.update(notes=[*self.facts["notes"], text])

    def set_options(self, options: dict[str, Any]) -> None:
        """The keys are those that `-c` takes."""
        self.update(options={**self.facts["options"], **_plain(options)})
        for name in sorted(options.keys() - _plain(options).keys()):
            self.note(f"{name} is not carried over, because no option can hold it")

    def given_to(self, compiler: str, options: dict[str, Any], tool: str = "") -> Recording:
        """Say which compiler gets the model, and return the recording for that. A second one gets a second folder."""
        key = repr((compiler, _plain(options)))
        with _LOCK:
            if key not in self._variants:
                recording = self
                if not self._variants:
                    self._before_any = list(self._kept), copy.deepcopy(self.facts)
                elif self.folder:
                    recording = copy.copy(self)
                    recording.facts = copy.deepcopy(self._before_any[1])
                    recording._copy_from(self.folder, self._before_any[0])
                self._variants[key] = recording
                recording.update(compiler=compiler, **({"tool": tool, "place": session.place()} if tool else {}))
                recording.set_options(options)
            return self._variants[key]

    def _saved(self, call: Call, file: str = "") -> _Kept:
        file = file or f"call{self.facts['seen']}{self._suffix}"
        path = os.path.join(self.folder, file)
        try:
            with inside_compiler():
                call.save(path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(path)
            raise
        return _Kept(file, call.signature())

    def _forget(self, kept: _Kept, among: list[_Kept]) -> None:
        among.remove(kept)
        self.update()
        os.unlink(os.path.join(self.folder, kept.file))

    def add_made_up_call(self, call: Call) -> None:
        """Add a call at other sizes, which stays only until the script makes one itself."""
        with _LOCK, harmless(f"save a call of {self._name}"):
            if self.folder:
                self._made_up = [self._saved(call, f"made_up{self._suffix}")]
                self.update()

    def _add(self, call: Call) -> _Kept | None:
        """Save the call if there is room or time. One of a new kind takes the place of a repeat."""
        if self._process != os.getpid():
            self.update()
        self.facts["seen"] += 1
        began, is_full = time.monotonic(), len(self._kept) >= PLAN["calls"]
        if not self.folder or (is_full and self._spare_seconds > SPARE_SECONDS + SPARE_SHARE * (began - self._began)):
            return None
        kept = self._saved(call)
        signatures = [earlier.signature for earlier in self._kept]
        if signatures and kept.signature not in signatures:
            repeats = [earlier for index, earlier in enumerate(self._kept) if earlier.signature in signatures[:index]]
            if is_full and repeats:
                self._forget(repeats[-1], self._kept)
            if self._made_up:
                self._forget(self._made_up[0], self._made_up)
        (self._kept if len(self._kept) < PLAN["calls"] else self._spare).append(kept)
        if is_full:
            self._spare_seconds += 2 * (time.monotonic() - began)  # removing it takes about as long again
        return kept

    @property
    def has_room(self) -> bool:
        return bool(self.folder) and len(self._kept) < PLAN["calls"]

    def _raised(self, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0]
        self.update(ended="", raised=self.facts.get("raised") or f"{type(error).__name__}: {first_line[:300]}")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround the compiler's work, so that the folder says whether the script ended there."""
        self.update(ended=NO_RETURN)
        try:
            with inside_compiler():
                yield
        except Exception as error:
            self._raised(error)
            raise
        self.update(ended="")

    @contextlib.contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        """Surround one call. The first that fails is kept, even past the limit."""
        kept, has_failed = None, "raised" in self.facts
        with _LOCK, harmless(f"save a call of {self._name}"):
            kept = self._add(call)
        try:
            with self.watching() if kept else inside_compiler():
                yield
        except BaseException as error:
            if isinstance(error, Exception) and not has_failed and not kept and self.folder:
                with _LOCK, harmless(f"save a call of {self._name}"):
                    self._spare.append(self._saved(call))
                self._raised(error)
            if not has_failed:
                kept = None
            raise
        finally:
            with _LOCK, harmless(f"remove a call of {self._name}"):
                if kept in self._spare:
                    self._forget(kept, self._spare)

    def add_call(self, call: Call) -> None:
        """Record a call whose end we do not see."""
        with self.calling(call):
            pass
