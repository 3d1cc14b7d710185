"""`nnrepro bundle`."""

import json
from typing import Annotated

from typer import Argument, Option

from nnrepro.cli import options
from nnrepro.errors import InputError
from nnrepro.models import locate
from nnrepro.runners.registry import parse_compiler
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings, parse_size
from nnrepro.text import counted, one_line


def bundle(
    entry: Annotated[str, Argument(metavar="ENTRY", help="An entry's name, or a folder that `nnrepro reduce` wrote.")],
    compiler: options.Compiler,
    output: options.Output,
    include_weights: Annotated[
        bool, Option("--include-weights", help="Go on although the model holds some of your values.")
    ] = False,
    twin: Annotated[bool, Option("--twin", help="Bundle the entry's twin.")] = False,
    python: options.Python = None,
    timeout: options.Timeout = None,
    memory: options.Memory = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    corpora: options.Corpora = None,
    as_json: options.Json = False,
) -> int:
    """Write a verified repro.py, an issue text and an archive to hand upstream. Exits 1 if the model does not fail."""
    chosen, found = parse_compiler(compiler), locate(entry, corpora or (), twin).entry
    if found is None:
        raise InputError(f"{entry} is a model, not an entry; run `nnrepro reduce` on it, and give that folder")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder, and nothing is overwritten; give -o a new one")
    if found.record.original_weights and not include_weights:
        raise InputError(
            f"{entry} still holds some of your model's values; look at them, then pass --include-weights to share them"
        )
    settings = Settings(timeout, parse_size(memory), rtol, atol).over(found.settings)
    from nnrepro.reports.bundle.making import SCRIPT, NotReproduced, make_bundle
    from nnrepro.runners.judge import Judge

    with Judge(Workers(python)) as judge:
        try:
            made = make_bundle(found, twin, chosen, settings, judge)
        except NotReproduced as error:
            print(error)
            return 1
    output.mkdir(parents=True, exist_ok=True)
    for name, content in made.files.items():
        with (output / name).open("xb") as file:
            file.write(content)
    case, lines = made.case, made.files[SCRIPT].count(b"\n")
    if as_json:
        facts = {"folder": str(output), "files": list(made.files), "verified": bool(case.verdict), "lines": lines}
        print(
            json.dumps({**facts, "outcome": case.outcome, "original_weights": found.record.original_weights}, indent=2)
        )
        return 0
    print(
        one_line(
            f"Wrote {', '.join(made.files)} in {output}.".replace(SCRIPT, f"{SCRIPT} ({counted(lines, 'line')})", 1)
        )
    )
    if case.verdict:
        where = one_line(f"{case.compiler} {case.release}")
        print(f"Verified: in a fresh process, {SCRIPT} shows the same {case.outcome} on {where}.")
    else:
        print(f"Not verified: {case.compiler.name} does not run here, and the issue text says so.")
    if found.record.original_weights:
        print("It holds some of your model's values.")
    return 0
