"""`nnrepro check`."""

import json
from typing import Annotated

from typer import Option

from nnrepro.cli import options
from nnrepro.errors import InputError
from nnrepro.models import locate
from nnrepro.runners.registry import parse_compiler
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings, parse_shapes, parse_size
from nnrepro.text import one_line, printable
from nnrepro.verdict import Outcome


def check(
    model: options.Model,
    compiler: options.Compiler,
    python: options.Python = None,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    memory: options.Memory = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    corpora: options.Corpora = None,
    twin: Annotated[bool, Option("--twin", help="Check the entry's twin.")] = False,
    log: Annotated[bool, Option("--log", help="Print the compiler's output too.")] = False,
    as_json: options.Json = False,
) -> int:
    """Check one model on one compiler. Exits 0 if it passes, and 1 if it fails."""
    chosen, found = parse_compiler(compiler), locate(model, corpora or (), twin)
    settings = Settings(timeout, parse_size(memory), rtol, atol).over(found.settings)
    with Workers(python) as workers:
        workers.start(chosen, found.kind)  # their imports overlap with ours
        from nnrepro.checking import check_model
        from nnrepro.loading import load_file
        from nnrepro.runners.judge import Judge

        tell = (lambda note: None) if found.entry else options.tell
        fragment = load_file(found.path, found.function, inputs, parse_shapes(shapes or []), seed, tell=tell)
        judge = Judge(workers)
        verdict = check_model(judge, fragment, chosen, settings)
        release = judge.release(chosen, fragment.kind)
    if as_json:
        print(json.dumps({"compiler": str(chosen), "release": release, **verdict.to_json()}, indent=2))
    if verdict.outcome is Outcome.INVALID:
        raise InputError(
            f"the model is invalid, which is not the compiler's fault: {verdict.message}; fix the model or its inputs"
        )
    if not as_json:
        if log and verdict.log:
            print(printable(verdict.log).rstrip())
        print(
            f"{verdict.outcome} on {chosen} {release}"
            + (f": {one_line(verdict.message, 600)}" if verdict.message else "")
        )
        if verdict.outcome.is_failure:
            print(f"signature: {printable(str(verdict.signature))}")
    return int(verdict.outcome.is_failure)
