"""Defines the flags and the output of `nnrepro check`."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from nnrepro.cli import options
from nnrepro.core.errors import InputError
from nnrepro.core.text import one_line, percentage, printable
from nnrepro.core.verdict import Agreement, Outcome, json_of
from nnrepro.hosts.workers import Workers


def _telling_once() -> Callable[[Iterable[Agreement]], None]:
    """Show the first figures, which are those of the whole model. Standard output has to start with the outcome."""
    told: list[Agreement] = []

    def tell(rows: Iterable[Agreement]) -> None:
        if not told:
            told.extend(rows)
            for row in told:
                print(f"it ran; {one_line(row)}", file=sys.stderr, flush=True)

    return tell


def check(
    model: options.Model,
    limits: options.Limits,
    compiler: options.Compiler,
    python: options.Python = None,
    vary: options.Vary = False,
    twin: Annotated[bool, Option("--twin", help="Check the entry's twin.")] = False,
    log: Annotated[bool, Option("--log", help="Print the compiler's output too.")] = False,
    by_layer: Annotated[bool, Option("--layers", help="Also measure each op's own and accumulated error.")] = False,
    page: Annotated[
        Path | None, Option("--html", metavar="FILE", help="Write a page that plots those errors. It implies --layers.")
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Check one model on one compiler. Exits 0 if it passes, 1 if it fails or is lossy, and 2 if it cannot tell."""
    found = model.locate(twin)
    chosen = found.compiler(compiler, options.tell)
    settings = limits.over(found.settings)
    with Workers(python) as workers:
        workers.start(chosen, found.kind)
        from nnrepro.commands.checking import check_model
        from nnrepro.judge.case import Case
        from nnrepro.judge.judge import Judge

        if page:
            from nnrepro.commands.reporting import require_room_for_report

            require_room_for_report(page, "--html")
        fragment = model.load(found)
        judge = Judge(workers)
        judge.on_agreement = _telling_once()
        judge.on_slow_step = lambda step: print(step, file=sys.stderr, flush=True)
        case = Case(fragment, chosen, settings)
        verdict, varied = check_model(judge, case), None
        if vary:
            from nnrepro.commands.varying import check_varied

            verdict, varied = check_varied(judge, case, verdict, found.entry.name if found.entry else found.path.stem)
        release, layers = judge.release(chosen, fragment.kind), None
        known = []
        if verdict.outcome.is_failure and not varied:
            from nnrepro.reducer.fix.known import recognised

            known = recognised(judge, case, verdict, model.corpora or ())
        if (by_layer or page) and verdict.outcome is not Outcome.INVALID:
            from nnrepro.commands.checking import with_layers

            verdict, layers = with_layers(judge, case, verdict)
    if page and layers is not None:
        from nnrepro.commands.reporting import save_report
        from nnrepro.reports.html.check_page import check_page

        name = found.entry.name if found.entry else found.path.name
        save_report(check_page(name, f"{chosen} {release}", verdict, layers), page, "--html")
    if as_json:
        facts = {"compiler": str(chosen), "release": release, **verdict.to_json(), "known": [one.name for one in known]}
        if varied:
            facts["vary"] = varied.to_json()
        if layers is not None:
            facts["layers"] = [json_of(layer) for layer in layers]
        options.print_json(facts)
    if verdict.outcome is Outcome.INVALID:
        raise InputError(
            f"the model is invalid, which is not the compiler's fault: {verdict.message}; fix the model or its inputs"
        )
    if not as_json:
        if log and verdict.log:
            print(printable(verdict.log).rstrip())
        detail = f": {one_line(verdict.message, 600)}" if verdict.message else ""
        print(f"{verdict.outcome} on {chosen} {release}{detail}")
        for row in verdict.agreement:
            print(f"agreement of {one_line(row)}")
        for note in verdict.notes:
            print(f"note: {one_line(note, 600)}")
        if verdict.simulator:
            print(f"simulated: it ran on {one_line(verdict.simulator)}, not on a device")
        if verdict.resolution:
            print(f"resolution: an error of {percentage(verdict.resolution)} of an output's size would have been seen")
        if verdict.outcome.is_a_problem:
            print(f"signature: {printable(str(verdict.signature))}")
        for entry in known:
            print(*entry.lines(), "  `nnrepro fix` applies it.", sep="\n")
        if varied:
            print(*map(printable, varied.lines()), sep="\n")
        if layers:
            from nnrepro.reports.text.layers import layers_table

            print(f"\n{layers_table(layers)}")
    if verdict.outcome is Outcome.INCONCLUSIVE:
        return 2
    return 1 if verdict.outcome.is_a_problem else 0
