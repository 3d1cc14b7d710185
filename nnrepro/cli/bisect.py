"""`nnrepro bisect`."""

import json
from dataclasses import replace
from typing import Annotated

from packaging.version import Version
from typer import Option

from nnrepro.cli import options
from nnrepro.errors import InputError
from nnrepro.models import locate
from nnrepro.runners.environments import available_releases
from nnrepro.runners.registry import parse_compiler
from nnrepro.settings import Settings, parse_shapes, parse_size
from nnrepro.verdict import Verdict


def bisect(
    model: options.Model,
    compiler: options.Compiler,
    old: Annotated[str, Option(metavar="RELEASE", help="The earlier release.")],
    new: Annotated[str, Option(metavar="RELEASE", help="A later one that gives another result.")],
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
    """Find the first release that breaks or fixes a model. Exits 1 if the two releases agree."""
    from nnrepro import bisecting
    from nnrepro.checking import check_model
    from nnrepro.loading import load_file
    from nnrepro.runners.judge import Judge

    chosen, found = parse_compiler(compiler), locate(model, corpora or ())
    for release in (old, new):
        parse_compiler(f"{compiler.partition(':')[0]}=={release}")
    if Version(old) >= Version(new):
        raise InputError(f"--old {old} is not before --new {new}; swap them")
    settings = Settings(timeout, parse_size(memory), rtol, atol).over(found.settings)
    fragment = load_file(found.path, found.function, inputs, parse_shapes(shapes or []), seed)
    between = [str(v) for v in available_releases(chosen.runner) if Version(old) < v < Version(new)]
    with Judge() as judge:

        def check(release: str) -> Verdict:
            return check_model(judge, fragment, replace(chosen, release=release), settings)

        result = bisecting.bisect([old, *between, new], check, options.tell)
    if as_json:
        sides = {"old": str(result.old.signature), "new": str(result.new.signature), "skipped": result.skipped}
        print(json.dumps({"last_old": result.last_old, "first_new": result.first_new, **sides}, indent=2))
        return
    change = (
        "broke" if not result.old.outcome.is_failure else "changed" if result.new.outcome.is_failure else "was fixed"
    )
    print(f"It {change} between {chosen.name} {result.last_old} and {result.first_new}.")
    print(f"  {result.last_old}: {result.old.signature}\n  {result.first_new}: {result.new.signature}")
    for release, why in result.skipped.items():
        print(f"  {release} lies between them, and was skipped: {why}")
