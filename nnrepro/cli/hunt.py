"""`nnrepro hunt`."""

import json
import time
from typing import Annotated

from typer import Option

from nnrepro.cli import options
from nnrepro.errors import InputError
from nnrepro.runners.registry import parse_compiler
from nnrepro.settings import Settings, parse_size
from nnrepro.text import counted, one_line


def hunt(
    compiler: options.Compiler,
    output: options.Output,
    budget: Annotated[float, Option(metavar="SECONDS", help="How long to hunt.")] = 600,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed draws the same models.")] = 0,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    python: options.Python = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Limit for one check. Default: 60.")] = None,
    memory: options.Memory = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    corpora: options.Corpora = None,
    as_json: options.Json = False,
) -> None:
    """Look for new bugs among neighbours of the corpus's entries, and write each as a reduced entry."""
    began, chosen = time.monotonic(), parse_compiler(compiler)
    settings = Settings(timeout, parse_size(memory), rtol, atol)
    if not budget > 0:
        raise InputError("--budget must be above 0")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder; give -o a new one, and an earlier hunt's as --corpus")
    from nnrepro.corpus.entry import BUILT_IN, entry_folders, load_entry, require_corpus
    from nnrepro.reducer.hunt.hunting import Hunt
    from nnrepro.runners.judges import judge_for
    from nnrepro.runners.workers import Workers

    entries = [
        load_entry(folder)
        for corpus in (BUILT_IN, *(corpora or ()))
        for folder in entry_folders(require_corpus(corpus))
    ]
    found = []
    with (
        judge_for(Workers(python), scheduler) as judge,
        Hunt(chosen, judge, settings, seed, jobs or judge.capacity, began + budget) as running,
    ):
        seeds = running.learn(entries)
        if not seeds:
            raise InputError(f"no entry was loaded for {chosen.name} to start from; give --budget more seconds")
        output.mkdir(parents=True, exist_ok=True)
        for neighbour, verdict in running.failing(seeds, seeds):
            if result := running.new_bug(neighbour, verdict, output):
                found.append(
                    {"folder": str(result.folder), "near": neighbour.seed.name, **result.model_dump(mode="json")}
                )
                if not as_json:
                    print(
                        one_line(f"{result.folder}: {counted(result.ops_after, 'op')}, {result.message}", 200),
                        flush=True,
                    )
    tally, seconds = running.tally, time.monotonic() - began
    if as_json:
        print(json.dumps({"seconds": round(seconds, 1), "neighbours": dict(tally), "bugs": found}, indent=2))
        return
    fates = ", ".join(f"{count:,} {fate}" for fate, count in tally.most_common())
    print(f"{counted(tally.total(), 'neighbour')} in {seconds:.0f} s" + (f": {fates}." if fates else "."))
    if found:
        print("Hold each against the operator's specification, then `nnrepro add` or `nnrepro bundle` it.")
