"""Builds and caches an environment for one release of a compiler, with uv."""

import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from nnrepro.errors import InputError
from nnrepro.runners.interface import Runner
from nnrepro.text import one_line


class NotInstallable(InputError):
    """No environment can be built for this release."""


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nnrepro", "environments")


def _run(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-I", "-m", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", stdin=subprocess.DEVNULL)


def _install(folder: Path, wanted: list[str]) -> subprocess.CompletedProcess[str]:
    """Torch is a download of gigabytes, so it is left out wherever ours will do."""
    command: list[str | Path] = ["uv", "pip", "install", "--only-binary=:all:", "--python", folder / "bin" / "python"]
    (folder / "no-torch.txt").write_text("torch; sys_platform == 'none'")
    done = _run(*command, "--overrides", folder / "no-torch.txt", *wanted)
    installed = metadata.distributions(path=[str(path) for path in folder.glob("lib/*/site-packages")])
    asked = [Requirement(text) for text in (*wanted, *(text for one in installed for text in one.requires or ()))]
    asked = [one for one in asked if one.name == "torch" and (not one.marker or one.marker.evaluate({"extra": ""}))]
    ours_will_do = all(one.specifier.contains(metadata.version("torch"), prereleases=True) for one in asked)
    return done if done.returncode or ours_will_do else _run(*command, *wanted)


def python_for(runner: Runner, release: str) -> str:
    """An interpreter with that release. What the release does not bring, such as torch, comes from ours."""
    folder = (
        _cache() / f"{'+'.join([runner.distribution, *runner.needs])}-{Version(release)}-{sys.implementation.cache_tag}"
    )
    python, ready = folder / "bin" / "python", folder / "ready"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ready.exists() and python.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            print(f"note: installing {runner.distribution} {release} into {folder}", file=sys.stderr)
            wanted = [f"{runner.distribution}=={release}", *runner.requirements(release)]
            done = _run("uv", "venv", "--no-project", "--python", sys.executable, folder)
            if done.returncode == 0:
                done = _install(folder, wanted)
            if done.returncode:
                shutil.rmtree(folder, ignore_errors=True)
                raise NotInstallable(
                    f"{runner.distribution} {release} does not install ({one_line(done.stderr[-300:])}); "
                    "choose another release, or pass an interpreter that has it as --python"
                )
            ready.touch()
        (packages,) = folder.glob("lib/*/site-packages")
        borrowed, ours = packages / "nnrepro.pth", "\n".join(site.getsitepackages())
        if not borrowed.exists() or borrowed.read_text() != ours:
            borrowed.write_text(ours)
    return str(python)


def available_releases(runner: Runner) -> list[Version]:
    """The final releases that the package index has for this interpreter, oldest first."""
    done = _run("pip", "index", "versions", "--only-binary=:all:", runner.distribution)
    if not (listed := re.search(r"^Available versions: (.*)", done.stdout, re.M)):
        raise InputError(f"pip cannot list the releases of {runner.distribution} ({one_line(done.stderr, 200)})")
    return sorted({Version(Version(text).public) for text in listed[1].split(", ")})
