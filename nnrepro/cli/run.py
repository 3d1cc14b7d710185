"""`nnrepro run`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from nnrepro.cli import options
from nnrepro.errors import InputError, unknown
from nnrepro.runners.registry import parse_compiler, require_installed


def run(
    context: Context,
    compilers: Annotated[
        list[str] | None,
        Option("-c", "--compiler", metavar="COMPILER", help="Repeat it for more. Default: every installed one."),
    ] = None,
    corpora: Annotated[
        list[Path] | None, Option("--corpus", metavar="DIR", help="Run this corpus, in place of the built-in one.")
    ] = None,
    tags: Annotated[
        list[str] | None, Option("--tag", help="Only entries with this tag; repeat it for any of several.")
    ] = None,
    python: options.Python = None,
) -> int:
    """Run the corpus under pytest, and exit as pytest does.

    Other arguments go to pytest, such as -k NAME, -n 2, --results FILE.json, --timeout SECONDS and --junitxml FILE.
    """
    import pytest

    from nnrepro.corpus.autoload import PLUGIN
    from nnrepro.corpus.entry import BUILT_IN, entry_folders, load_entry, require_corpus

    folders = [require_corpus(corpus).resolve() for corpus in corpora or [BUILT_IN]]
    # pytest would report these too, but at length, and under xdist once for each worker.
    is_here = not any(argument.startswith("--tx") for argument in context.args)
    for compiler in (compilers or []) * is_here:
        require_installed(parse_compiler(compiler), python)
    entries = [load_entry(entry) for folder in folders for entry in entry_folders(folder)]
    if not entries:
        raise InputError(f"{folders[0]} holds no entries; give the folder that has a folder for each")
    known = {tag for entry in entries for tag in entry.record.tags}
    for tag in set(tags or []) - known:
        raise unknown("tag", tag, known)
    arguments = [f"--compiler={compiler}" for compiler in compilers or []] + [f"--tag={tag}" for tag in tags or []]
    arguments += [f"--corpus={folder}" for folder in folders] + ([f"--python={python}"] if python else [])
    # The folder that the user stands in, with its conftest.py and settings, has no say in this run.
    isolated = ["-c", os.devnull, "--noconftest", f"--rootdir={os.path.commonpath([f.parent for f in folders])}"]
    isolated += ["-p", "no:timeout", "-p", "no:cacheprovider", "-p", PLUGIN]
    isolated += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # nnrepro is imported before pytest starts
    return int(pytest.main([*isolated, *arguments, *context.args]))
