"""Runs entries on other hosts, through pytest-xdist's `--tx`. Those need nnrepro and the compiler, but no corpus."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from nnrepro.corpus.autoload import PLUGIN
from nnrepro.corpus.entry import FILE, entry_folders
from nnrepro.scratch import scratch_folder

KEY = "nnrepro_entries"
_FORWARDED = ("compiler", "tag", "python", "check_timeout", "memory", "rtol", "atol", "seed", "neighbours", "deselect")
_PROBE = """
try:
    from nnrepro.corpus.results import own_versions
    from nnrepro.errors import InputError
    from nnrepro.runners.registry import parse_compiler, require_installed
except ImportError as error:
    channel.send("nnrepro is not installed there (%s)" % error)
else:
    compilers, python = channel.receive()
    try:
        for compiler in compilers:
            require_installed(parse_compiler(compiler), python)
        channel.send(own_versions())
    except InputError as error:
        channel.send(str(error))
"""


def is_remote(specs: list[str]) -> bool:
    return any(not spec.rpartition("*")[2].startswith("popen") or "chdir=" in spec for spec in specs)


def _entries(config: pytest.Config) -> list[Path]:
    folders = []
    for argument in config.args:
        path = config.invocation_params.dir / argument
        found = [path] if (path / FILE).is_file() else list(entry_folders(path)) if path.is_dir() else []
        if not found:
            raise pytest.UsageError(f"{argument}: with --tx, name only a corpus or its entries' folders, and use -k")
        folders += found
    return folders


class Sender:
    """Registered as a plugin in the controller."""

    def __init__(self, config: pytest.Config, model_argument: Callable[[Path], str]) -> None:
        self._config, self._model_argument = config, model_argument
        self.versions: dict[str, str] | None = None
        """Of nnrepro and its references, where the checks ran."""

    def pytest_xdist_setupnodes(self) -> None:
        """xdist hands on our own arguments, which name paths that the other hosts lack: give it new ones."""
        config, option = self._config, self._config.option
        self._entries = [
            {
                "home": str(folder),
                "model": self._model_argument(folder),
                "files": {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()},
            }
            for folder in _entries(config)
        ]
        arguments = [f"-p{PLUGIN}", "--noconftest", f"--config-file={os.devnull}", "--rootdir=.", "-pno:cacheprovider"]
        arguments += [f"-k={option.keyword}"] * bool(option.keyword)
        for name in _FORWARDED:
            values = value if isinstance(value := getattr(option, name), list) else [value]
            arguments += [f"--{name.replace('_', '-')}={one}" for one in values if one is not None]
        config.invocation_params = dataclasses.replace(config.invocation_params, args=tuple(arguments))

    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        channel = gateway.remote_exec(_PROBE)
        with contextlib.suppress(OSError):  # it has answered already
            channel.send((self._config.option.compiler, self._config.option.python))
        answer = channel.receive()
        channel.waitclose()
        if isinstance(answer, str):
            raise pytest.UsageError(f"--tx {gateway.spec.socket or gateway.spec.ssh or gateway.id}: {answer}")
        self.versions = answer

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[KEY] = self._entries


def receive(config: pytest.Config) -> dict[Path, tuple[str, str]]:
    """In a worker: unpack the entries and collect them. For each, its folder on the controller and its MODEL there."""
    entries = getattr(config, "workerinput", {}).get(KEY)
    if not entries:
        return {}
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    scratch, homes = stack.enter_context(scratch_folder()).resolve(), {}
    corpora = list(dict.fromkeys(Path(entry["home"]).parent for entry in entries))
    for entry in entries:
        home = Path(entry["home"])
        (folder := scratch / str(corpora.index(home.parent)) / home.parent.name / home.name).mkdir(parents=True)
        for name, content in entry["files"].items():
            (folder / name).write_bytes(content)
        homes[folder] = entry["home"], entry["model"]
    config.args = [str(corpus) for corpus in dict.fromkeys(folder.parent for folder in homes)]
    return homes
