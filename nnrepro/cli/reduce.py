"""`nnrepro reduce`."""

import json
import re
import sys
from typing import Annotated

from typer import Option

from nnrepro.cli import options
from nnrepro.cli.report import leave_page
from nnrepro.errors import InputError
from nnrepro.models import locate
from nnrepro.runners.registry import parse_compiler
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings, parse_shapes, parse_size


def _pattern(text: str | None) -> re.Pattern[str] | None:
    try:
        return None if text is None else re.compile(text)
    except re.error as error:
        raise InputError(
            f"--match {text!r} is not a regular expression ({error}); escape its special characters"
        ) from None


def reduce(
    model: options.Model,
    output: options.Output,
    compiler: options.OptionalCompiler = None,
    check: options.Check = None,
    match: Annotated[
        str | None, Option(metavar="REGEX", help="The failure is any whose output matches, whatever its signature.")
    ] = None,
    budget: Annotated[float | None, Option(metavar="SECONDS", help="Stop searching after this long.")] = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    every_bug: Annotated[
        bool, Option("--all", help="Go on to the model's other bugs, each in a folder under DIR.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Go on with the reduction in DIR, repeating no check.")] = False,
    python: options.Python = None,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    memory: options.Memory = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    corpora: options.Corpora = None,
    as_json: options.Json = False,
) -> None:
    """Shrink a failing model to the smallest one that fails the same way. Exits 1 if it does not fail."""
    if (compiler is None) == (check is None):
        raise InputError("give either -c COMPILER or --check 'COMMAND {}'")
    chosen = None if compiler is None else parse_compiler(compiler)
    found = locate(model, corpora or ())
    settings = Settings(timeout, parse_size(memory), rtol, atol).over(found.settings)
    with Workers(python) as workers:
        if not scheduler:
            workers.start(chosen, found.kind)  # their imports overlap with ours
        from nnrepro.loading import load_file
        from nnrepro.reducer.plan import Plan
        from nnrepro.reducer.reduction import reduce_model
        from nnrepro.reports.progress import progress
        from nnrepro.reports.summary import summary
        from nnrepro.runners.command import Command
        from nnrepro.runners.judges import judge_for

        fragment = load_file(found.path, found.function, inputs, parse_shapes(shapes or []), seed, tell=options.tell)
        try:
            with judge_for(workers, scheduler) as judge, progress() as show:
                jobs = jobs or judge.capacity
                plan = Plan(output, settings, _pattern(match), budget, jobs, every_bug, resume, progress=show)
                reductions = reduce_model(fragment, chosen or Command(check or ""), judge, plan)
        except KeyboardInterrupt:
            print(
                f"Interrupted. The best result so far, if any, is in {output}; add --resume to go on.", file=sys.stderr
            )
            raise
    leave_page(output)
    if as_json:
        found_json = [{"folder": str(result.folder), **result.model_dump(mode="json")} for result in reductions]
        print(json.dumps(found_json if every_bug else found_json[0], indent=2))
    else:
        is_unusual = chosen is not None and chosen.pinned != str(chosen)
        flags = ["-c", compiler or ""] * is_unusual + (["--python", python] if python else [])
        print("\n\n".join(summary(result, flags) for result in reductions))
