"""Recognises a failure as one of the corpus's entries.

The model has to have what the entry needs, and the entry's cure has to cure it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnrepro.core.errors import InputError, Invalid, NoVerdict, unknown
from nnrepro.core.needs import Need
from nnrepro.core.scratch import scratch_folder
from nnrepro.core.verdict import Verdict
from nnrepro.entries.entry import BUILT_IN, Entry, entry_folders, load_entry, load_own_entry
from nnrepro.entries.entry_file import FILE
from nnrepro.entries.known import Known
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.reducer.fix.cures import Cure
from nnrepro.reducer.fix.draft import Draft
from nnrepro.reducer.fix.mender import Mender
from nnrepro.reducer.fix.progress import is_better
from nnrepro.reducer.ir.dialect import GraphRequest
from nnrepro.reducer.ir.graph import Node
from nnrepro.reducer.ir.store import Store
from nnrepro.reducer.needs.facts import Facts
from nnrepro.reducer.needs.same_bug import Failing, facts_of, nodes_meeting
from nnrepro.reducer.needs.value_kinds import ZEROS

MOST_TRIED = 4
_CIRCUMSTANTIAL = ("size", "op", "opset", "constant", "reader")
"""Most models meet needs of these kinds, so they do little to tell one entry from another."""


@dataclass(frozen=True)
class Suspect:
    """An entry whose needs a model meets."""

    entry: Entry
    keys: set[int]
    """The model's nodes that meet them."""
    fit: tuple[bool, int]
    """Whether the compiler's message is the same, and how many telling needs are met."""

    @property
    def cure(self) -> Cure:
        return Cure.read(self.entry.record.cure)

    @property
    def known(self) -> Known:
        return Known.of(load_entry(self.entry.folder))


def _with_cures(corpus: Path, compiler: str) -> list[Entry]:
    found = []
    for folder in entry_folders(corpus):
        with contextlib.suppress(InputError, OSError):  # a corpus run reports a broken entry
            if compiler.encode() in (folder / FILE).read_bytes():  # parsing each would take half a second
                found.append(load_own_entry(folder))
    return [
        entry
        for entry in found
        if entry.record.cure and [one.compiler.partition(":")[0] for one in entry.record.failures[:1]] == [compiler]
    ]


_built_in = functools.cache(lambda compiler: _with_cures(BUILT_IN, compiler))


def entries_with_cures(compiler: Compiler, kind: str, corpora: Sequence[Path]) -> list[Entry]:
    """Return the entries of this kind of model that are about this compiler, and name a cure."""
    entries = itertools.chain(_built_in(compiler.name), *(_with_cures(corpus, compiler.name) for corpus in corpora))
    return [entry for entry in entries if entry.kind() == kind]


def _only_shows_it(need: Need) -> bool:
    """A tiny model may need a zero among its few values, or its result as an output, for a fault to be seen at all."""
    return need.kind == "reader" or (need.kind == "value" and need.fails == [ZEROS.name])


def _met(needs: Sequence[Need], own: Facts, node: Node, facts: Facts) -> tuple[list[Node], int]:
    """Return the model's nodes that are like one of the entry's, and in how many telling ways they are."""
    oddities = own.oddities(node)
    nodes = nodes_meeting([need for need in needs if not _only_shows_it(need)], facts, own.dialect.op_name(node))
    nodes = [other for other in nodes if oddities <= facts.oddities(other)]
    telling = [need for need in needs if need.kind not in _CIRCUMSTANTIAL and not _only_shows_it(need)]
    return nodes, len(oddities) + sum(any(facts.meets(other, need) for other in nodes) for need in telling)


def suspects(entries: Sequence[Entry], verdict: Verdict, facts: Facts, request: GraphRequest) -> list[Suspect]:
    """Return the entries that may explain the failure of this graph, the best fit first."""
    found, signature = [], str(verdict.signature)
    for entry in entries:
        failure = entry.record.failures[0]
        own = facts_of(entry, request) if failure.has_signature(signature) else None
        failing = Failing.recorded(entry, failure, own)
        has_its_message = failing.shares_a_message([signature])
        if not (own and failing.has_its_ops(facts)):
            continue
        if not (failing.needs or has_its_message or any(map(own.oddities, own.graph.nodes))):
            continue  # nothing would tell it from another bug of the same ops
        met = [
            _met([need for need in failing.needs if need.op == own.title(node)], own, node, facts)
            for node in own.graph.nodes
        ]
        if all(nodes for nodes, _ in met):
            keys = {node.key for nodes, _ in met for node in nodes}
            found.append(Suspect(entry, keys, (has_its_message, sum(1 + count for _, count in met))))
    return sorted(found, key=lambda suspect: suspect.fit, reverse=True)


def unrivalled(suspect: Suspect, others: Sequence[Suspect]) -> bool:
    """One cure may serve for two bugs of an op. It then proves nothing unless one of them fits better."""
    return not any(one is not suspect and one.cure == suspect.cure and one.fit >= suspect.fit for one in others)


@contextlib.contextmanager
def opened(judge: Judge, case: Case) -> Iterator[tuple[Mender, GraphRequest]]:
    with scratch_folder() as scratch:
        request = GraphRequest(judge.references, Store(scratch), case.compiler)
        fragment = judge.as_taken(case, scratch).fragment
        yield fragment.form.mender(fragment, request), request


def cured_verdict(judge: Judge, case: Case, cure: Cure) -> Verdict:
    """Apply an entry's cure to all of its model, and check that."""
    with opened(judge, case) as (mender, _):
        if strays := [step.rule for step in cure.steps if step.rule not in mender.rules]:
            raise unknown("rule in its cure", strays[0], mender.rules)
        cured = Draft.of(mender).cured(cure.steps, mender.graph.keys)
        if cured is None:
            raise InputError("its cure does not apply to its model; `nnrepro fix` finds one that does")
        return cured.checked(judge, case.compiler.with_options(cure.options), case.settings)


def recognised(judge: Judge, case: Case, verdict: Verdict, corpora: Sequence[Path] = ()) -> list[Known]:
    """Return the entry that this failure is, if there is one."""
    if not (verdict.outcome.is_failure and isinstance(case.subject, Compiler)):
        return []
    entries = entries_with_cures(case.subject, case.subject.kind_for(case.fragment.kind) or "", corpora)
    if not any(entry.record.failures[0].has_signature(str(verdict.signature)) for entry in entries):
        return []
    with contextlib.suppress(Invalid, NoVerdict), opened(judge, case) as (mender, request):
        found = suspects(entries, verdict, Facts(mender.dialect, mender.graph), request)
        found = [one for one in found if unrivalled(one, found)][:MOST_TRIED]
        draft = Draft.of(mender) if found else None
        for suspect in found:
            cured = draft and draft.cured(suspect.cure.steps, suspect.keys)
            compiler = case.subject.with_options(suspect.cure.options)
            if cured and is_better(cured.checked(judge, compiler, case.settings), verdict):
                return [suspect.known]
    return []
