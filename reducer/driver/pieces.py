"""Checks a model in pieces, where the whole amplifies rounding so much that a faulty kernel could hide in it."""

import contextlib
import functools
import io
import math
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nnrepro.core.errors import Invalid, NoVerdict
from nnrepro.core.fragment import Fragment
from nnrepro.core.scratch import scratch_folder
from nnrepro.core.settings import Settings
from nnrepro.core.text import counted, one_line, percentage
from nnrepro.core.verdict import Outcome, Signature, Stage, Verdict, invalid
from nnrepro.forms import form_of
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Case, Look
from nnrepro.judge.judge import Judge
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.confirming import Outputs, only_the_piece_has_it, wrong_value
from nnrepro.reducer.ir.dialect import Dialect, GraphRequest, data_file
from nnrepro.reducer.ir.edits import pruned
from nnrepro.reducer.ir.graph import Graph
from nnrepro.reducer.ir.store import Store
from nnrepro.reducer.ir.windows import windows, with_patterns_whole, with_sizes_folded, working_keys
from nnrepro.reducer.oracle.checker import Checker
from nnrepro.reducer.oracle.journal import Journal

WIDTH = 4
"""Ops in a window. That holds the usual fusions, and too few layers for rounding to build up."""
SLOW_SECONDS = 1.0
"""If the whole model took this long, several pieces are checked at a time."""
LEAST_SECONDS = 60.0


class Examined(NamedTuple):
    verdict: Verdict
    piece: Graph | None = None
    """The piece that is wrong, if only a piece is."""


def _result_of(piece: Graph, name: str | None) -> str:
    node = piece.producer.get(name or "")
    if node is None:
        return "a tensor that is written to"
    return f"the result of {node.op} ({node.origin})" if node.origin else f"the result of {node.op}"


def _located(message: str, piece: Graph) -> str:
    """Name the op in place of the piece's output, whose number means nothing to the user."""
    names = dict(enumerate(piece.outputs))
    message = re.sub(r"\binput \d+ after the run", "a tensor that is written to", message, count=1)
    return re.sub(r"\boutput (\d+)", lambda found: _result_of(piece, names.get(int(found[1]))), message, count=1)


def _wrong_in(piece: Graph, found: Verdict, whole: Verdict) -> Verdict:
    """Return the verdict on a model of which this piece is wrong. The agreement stays that of the whole."""
    message = f"in a piece of the model, fed the reference's values: {_located(found.message, piece)}"
    return replace(found, message=message, is_of_a_piece=True, agreement=whole.agreement, notes=whole.notes)


def _unjudged(piece: Graph, found: Verdict) -> str:
    """Say which ops were not judged, and why. If the piece ran, the message names the op itself."""
    reason = one_line(_located(found.message, piece), 200)
    if found.stage is Stage.COMPARE:
        return reason.partition("; ")[0]
    working = set(working_keys(piece))
    ops = one_line(", ".join(dict.fromkeys(node.op for node in piece.nodes if node.key in working)), 80)
    return f"those with {ops} gave {found.outcome}: {reason}"


def _noted(verdict: Verdict, note: str) -> Verdict:
    return replace(verdict, message=f"{verdict.message}; {note}" if verdict.message else note)


def _together(whole: Verdict, pieces: list[tuple[Graph, Verdict]], width: int) -> Verdict:
    """Return the verdict on a model of which no piece is wrong."""
    resolutions = [found.resolution for _, found in pieces if found.resolution is not None]
    if unseen := [(piece, found) for piece, found in pieces if found.resolution is None]:
        return _noted(
            whole, f"some of its pieces of {counted(width, 'op')} could not be judged: {_unjudged(*unseen[0])}"
        )
    resolution = max(resolutions)
    if whole.resolution is not None and whole.resolution <= resolution:
        return _noted(whole, f"its pieces of {counted(width, 'op')} agree too")
    as_a_whole = "any defect" if whole.resolution is None else f"an error below {percentage(whole.resolution)}"
    note = (
        f"the whole model can hide {as_a_whole}, so it was also checked in pieces of {counted(width, 'op')}; "
        "a fault that needs more ops than that can still hide"
    )
    signature = whole.signature
    if whole.outcome in (Outcome.INCONCLUSIVE, Outcome.COMPILED):
        signature = Signature(Outcome.COMPILED if whole.outcome is Outcome.COMPILED else Outcome.PASS, Stage.COMPARE)
    return replace(_noted(whole, note), signature=signature, resolution=resolution)


@dataclass
class Pieces:
    """Only wrong results count against the compiler, and only those that the whole model may have too.

    A piece that it refuses is no part of the user's model.
    """

    dialect: Dialect
    graph: Graph
    checker: Checker
    settings: Settings
    outputs: Outputs

    def __post_init__(self) -> None:
        self._folded = with_sizes_folded(self.dialect, self.graph)
        self._note: tuple[str, ...] = ()

    def _submit(self, piece: Graph) -> Future[Verdict]:
        return self.checker.submit(self.dialect, piece, self.settings)

    def _checked(self, width: int) -> Generator[tuple[Graph, Verdict], None, None]:
        """Yield each window with its verdict, in order. The next ones are checked meanwhile, as the jobs allow."""
        assert isinstance(self.checker.subject, Compiler)
        started: deque[tuple[Graph, Future[Verdict]]] = deque()
        pieces = windows(self.dialect, self._folded, width, self.checker.subject.runner.most_ops_in_a_piece)
        try:
            while True:
                started += [(one, self._submit(one)) for one in islice(pieces, self.checker.jobs - len(started))]
                if not started:
                    return
                piece, future = started.popleft()
                yield piece, future.result()
        except GeneratorExit:
            wait([future for _, future in started])  # the caller may now remove their files
            raise

    def _with_patterns_whole(self, piece: Graph, found: Verdict, whole: Verdict) -> tuple[Graph, Verdict]:
        if found.outcome is Outcome.FALLBACK and found.signature != whole.signature:
            named = set(re.findall(r"\w+", found.signature.message)) - set(re.findall(r"\w+", whole.signature.message))
            if wider := with_patterns_whole(self.dialect, self._folded, piece, named):
                return wider, self._submit(wider).result()
        return piece, found

    def _without_its_own_bugs(self, piece: Graph, found: Verdict) -> tuple[Graph, Verdict] | None:
        """Take away each wrong result that the whole model was seen to get right. Return `None` if none is left."""
        while found.difference:
            name = wrong_value(piece, found.difference.output)
            if not name or not only_the_piece_has_it(self.dialect, self.graph, piece, name, self.outputs):
                break
            note = f"{_result_of(piece, name)} is wrong once it is cut out of the model, but not in the model"
            self._note = self._note or (note,)  # one such note is enough
            piece = _without_output(piece, name)
            if not piece.outputs:
                return None
            found = self._submit(piece).result()
        return piece, found

    def _up_to_a_wrong_one(self, whole: Verdict, width: int) -> list[tuple[Graph, Verdict]]:
        judged = []
        with contextlib.closing(self._checked(width)) as checked:
            for piece, found in checked:
                if left := self._without_its_own_bugs(*self._with_patterns_whole(piece, found, whole)):
                    judged.append(left)
                    if left[1].difference:
                        break
        return judged

    def examined(self, whole: Verdict) -> Examined:
        """Check windows of several ops; and single ops, if nothing else gives a resolution.

        Quantised kernels are checked alone first, which holds each to its own step.
        """
        # A piece that hangs is not judged, so waiting far longer than the whole model took gains nothing.
        patience = max(LEAST_SECONDS, 10 * sum(whole.timings.values()))
        self.settings = replace(self.settings, timeout=min(self.settings.seconds, patience))
        verdict, is_quantised = whole, any(map(self.dialect.rounds_to_integers, self.graph.nodes))
        for width in (1, WIDTH) if is_quantised else (WIDTH, 1):
            is_settled = verdict.resolution is not None or whole.outcome is Outcome.MISMATCH
            if len(working_keys(self._folded)) <= width or (width == 1 and is_settled and not is_quantised):
                continue
            judged = self._up_to_a_wrong_one(whole, width)
            noted = replace(whole, notes=whole.notes + self._note)
            if judged and judged[-1][1].difference:
                return Examined(_wrong_in(*judged[-1], noted), judged[-1][0])
            if judged and not (is_quantised and width == WIDTH):
                verdict = _together(whole, judged, width)
        return Examined(replace(verdict, notes=whole.notes + self._note))


def _without_output(piece: Graph, name: str) -> Graph:
    return pruned(replace(piece, outputs=tuple(other for other in piece.outputs if other != name)))


def checking(judge: Judge, case: Case, dialect: Dialect, store: Store) -> Callable[[Graph], Verdict]:
    """Return a function that checks a graph as the case says. It is for one thread."""

    def check(graph: Graph) -> Verdict:
        try:
            return judge.check(replace(case, fragment=dialect.write(graph, store.folder / "piece", store)))
        except (Invalid, NoVerdict) as error:
            return invalid(error)

    return check


def running(judge: Judge, case: Case, dialect: Dialect, store: Store) -> Outputs:
    """Return a function that gives the compiler's outputs for a graph. It runs each graph once."""
    check = checking(judge, replace(case, look=Look.VALUES), dialect, store)
    return functools.cache(lambda graph: check(graph).outputs)


def graphs_of(
    case: Case, judge: Judge, store: Store, first: Verdict | None = None, lost: Callable[[str], None] = lambda why: None
) -> Iterator[tuple[Dialect, Graph]]:
    """Turn a case's model into graphs. `first` and `lost` are as in `GraphRequest`."""
    compiler = case.subject if isinstance(case.subject, Compiler) else None
    return case.fragment.form.graphs(case.fragment, GraphRequest(judge.references, store, compiler, first, lost))


def saved_piece(dialect: Dialect, piece: Graph, folder: Path) -> Fragment:
    """Save a piece in `folder`, and load it again as a user would."""
    path = dialect.save(piece, folder, "model")
    return load_file(path, inputs=None if form_of(path).holds_inputs(path) else data_file(path))


def check_and_keep(
    judge: Judge, case: Case, folder: Path | None, whole: Verdict | None = None
) -> tuple[Verdict, Fragment]:
    """Return the verdict, and the model that shows it. That is a piece, saved in `folder`, if only a piece is wrong."""
    whole = whole or judge.check(case)
    if not whole.is_coarse:
        return whole, case.fragment
    with scratch_folder() as scratch, contextlib.suppress(Invalid):
        store = Store(scratch)
        settings = replace(case.settings, max_loss=math.inf)  # only a defect counts there
        jobs = 1
        if sum(whole.timings.values()) > SLOW_SECONDS:
            jobs = judge.default_jobs(case.subject)
            judge.on_slow_step("a faulty kernel could hide in so much rounding, so it is now checked in pieces")
        # Pieces are cut from what the compiler takes, or each would need an export of its own.
        for dialect, graph in graphs_of(judge.as_taken(case, scratch), judge, store):
            with contextlib.closing(Checker(judge, case.subject, store, Journal(io.BytesIO()), jobs)) as checker:
                pieces = Pieces(dialect, graph, checker, settings, running(judge, case, dialect, store))
                verdict, piece = pieces.examined(whole)
            if piece is None or folder is None:
                return verdict, case.fragment
            return verdict, saved_piece(dialect, piece, folder)
    note = "it could not be cut into pieces for a closer look"
    return _noted(whole, note), case.fragment


def check_closely(judge: Judge, case: Case, whole: Verdict | None = None) -> Verdict:
    """Check the whole model, unless `whole` is that verdict, and then its pieces if that is too coarse."""
    return check_and_keep(judge, case, None, whole)[0]
