"""Hunts near the entries of the corpora."""

from collections.abc import Iterator
from pathlib import Path

from nnrepro.core.errors import InputError
from nnrepro.entries.entry import BUILT_IN, Entry, entry_folders, load_entry, require_corpus
from nnrepro.hunt.hunting import Hunt
from nnrepro.reducer.driver.result import Reduction


def starting_entries(corpora: list[Path]) -> list[Entry]:
    return [load_entry(folder) for corpus in (BUILT_IN, *corpora) for folder in entry_folders(require_corpus(corpus))]


def new_bugs(hunt: Hunt, entries: list[Entry], compiler: str, output: Path) -> Iterator[tuple[str, Reduction]]:
    """Reduce each new bug into `output`, and yield it after the name of the entry that it was found near."""
    seeds = hunt.learn(entries)
    if not seeds:
        raise InputError(f"no entry was loaded for {compiler} to start from; give --budget more seconds")
    output.mkdir(parents=True, exist_ok=True)
    for neighbour, verdict in hunt.failing(hunt.with_layers(seeds), seeds):
        if result := hunt.new_bug(neighbour, verdict, output):
            yield neighbour.seed.name, result
