"""Finds where a model loses its accuracy: in each run, only some of its tensors are stored as the compiler would."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nnrepro.runners.reference.approximations import approximated, largest_error
from nnrepro.runners.reference.arithmetic import LARGEST_FLOAT16, SMALLEST_FLOAT16, Arithmetic, as_type
from nnrepro.runners.reference.kernel_errors import Op
from nnrepro.runners.reference.ops import Kind, Trait
from nnrepro.runners.reference.scales import Range, Scales, range_of
from nnrepro.runners.reference.simulation import Simulation
from nnrepro.runners.reference.values import Value, relative_error, typical_size

_FAR_WIDER = 4.0
"""A range that is this many times what a tensor needs has cost it two bits."""


class Site(NamedTuple):
    """A tensor that the compiler stores, with the op that makes it, or for a weight or an input, that reads it."""

    op: Op
    value: Value
    operands: list[Value]
    result: Value


def _width(span: Range) -> float:
    return span[1] - span[0]


def _span_text(span: Range) -> str:
    return f"{span[0]:.3g} to {span[1]:.3g}"


def _place(op: Op, value: Value) -> dict[str, str]:
    return {"op": op.label.partition(" ")[0], "node": op.node, "tensor": value.name if type(value.name) is str else ""}


class Ablation(Simulation):
    """Run `k` stores only the tensors of `groups[k]`, and so shows what those alone cost the output that is `lossy`.

    `lossy` has the `number` of that output's expectation, and the `part` of it, or `None` for the whole.
    """

    def __init__(
        self, arithmetic: Arithmetic, scales: Scales, lossy: dict[str, Any], groups: Sequence[Sequence[int]]
    ) -> None:
        super().__init__(arithmetic, len(groups), scales)
        self._lossy, self._fused = lossy, set(arithmetic.fused)
        self._run_of = {number: run for run, group in enumerate(groups) for number in group}
        self._alone = {group[0] for group in groups if len(group) == 1}
        self._inputs: set[int] = set()
        self._inherited: dict[int, Range] = {}
        self._joins: list[tuple[int, Range, dict[str, str]]] = []
        self._causes: dict[int, tuple[dict[str, Any], Range | None]] = {}
        self.sites: dict[int, None] = {}
        """The numbers of all the tensors that the compiler stores, in order."""
        self.errors = [0.0] * len(groups)
        """The output's error in each run, as a fraction of its size."""

    def source(self, array: Any, is_constant: bool, name: str = "") -> Value:
        value = super().source(array, is_constant, name)
        self._inputs.add(value.scale)
        return value

    def expectation(self, value: Value, dtype: str, witness: Any = None) -> dict[str, Any]:
        found = super().expectation(replace(value, runs=None), dtype)
        if found["number"] == self._lossy["number"] and value.runs:
            where = ... if self._lossy["part"] is None else value.parts == self._lossy["part"]
            self.errors = [relative_error(run[where], value.truth[where]) for run in value.runs]
        return found

    def _in_runs(self, op: Op, operands: list[Value], data: list[int], results: list[Value]) -> list[Value]:
        if all(result.is_constant for result in results):
            return results  # the compiler folds it, and stores it where it is read
        run_type = self.arithmetic.run_type([value.storage for value in operands])
        operands = list(operands)
        for position in data:
            value = operands[position]
            if value.is_constant or value.scale in self._inputs:
                operands[position] = self._visited(Site(op, value, [], results[0]))
        if any(value.runs for value in operands):
            runs = [self._evaluated(op, operands, results, run, run_type) for run in range(self.runs)]
            results = [replace(result, runs=[made[index] for made in runs]) for index, result in enumerate(results)]
        floats = [operands[position] for position in data]
        return [self._visited(Site(op, result, floats, result)) if result.is_float else result for result in results]

    def _evaluated(self, op: Op, operands: list[Value], results: list[Value], run: int, run_type: str) -> list[Any]:
        truths = [result.truth for result in results]
        if all(value.in_run(run) is value.truth for value in operands):
            return truths
        try:
            made = op.quick([as_type(value.in_run(run), run_type) for value in operands])
        except Exception:  # rounding has changed an index or a size
            return truths
        is_alike = all(getattr(a, "shape", 0) == getattr(b, "shape", 0) for a, b in zip(made, truths, strict=True))
        return made if is_alike else truths

    def _visited(self, site: Site) -> Value:
        """Return the site's value, stored in the run whose group holds it."""
        value, span = site.value, None
        if value.truth.dtype.kind != "f" or not value.truth.size:
            return value
        if value.is_constant and self.arithmetic.holds_exactly(value.truth, value.storage):
            return value  # such as the exponent of a square
        if self.arithmetic.quantises:
            span = self._span(site)
            if span is None:
                return value
            if Trait.JOINS in site.op.traits and site.operands:
                self._joins.append((value.scale, span, _place(site.op, value)))
        self.sites[value.scale] = None
        if value.scale not in self._run_of:
            return value
        if value.scale in self._alone and value.scale not in self._causes:
            cause, reason = self._cause_in_integers(site, span) if span else self._cause_in_floats(site)
            needed = range_of(value.truth) if span and cause == "coarse step" else None
            if needed and span and _width(span) < _FAR_WIDER * _width(needed):
                needed = None
            self._causes[value.scale] = {**_place(site.op, value), "cause": cause, "reason": reason}, needed
        runs, run = [value.in_run(run) for run in range(self.runs)], self._run_of[value.scale]
        if site.operands and site.op.approximations:
            runs[run] = approximated(site.op, runs[run], largest_error(site.op, value.truth), value.scale)
        runs[run] = self._in_integers(site, runs[run], span) if span else self.rounder.stored(value, runs[run], 0)
        return replace(value, runs=runs)

    def _is_weight(self, site: Site) -> bool:
        return site.value.is_constant and site.op.kind is Kind.SUM and site.value.truth.ndim > 1

    def _span(self, site: Site) -> Range | None:
        """Return the range of a tensor's integers, or `None` if the compiler does not quantise it."""
        value = site.value
        if self._is_weight(site):
            return range_of(value.truth)
        span = None if value.name in self._fused else self.scales.calibrated(value)
        if span and not self.arithmetic.ranges and site.op.kind is Kind.MOVE and site.operands:
            # A move keeps the scale of what it moves.
            spans = [self._inherited.get(operand.scale, span) for operand in site.operands]
            span = min(low for low, _ in (span, *spans)), max(high for _, high in (span, *spans))
        if span:
            self._inherited[value.scale] = span
        return span if span and _width(span) else None

    def _step(self, span: Range) -> float:
        return float(max(_width(span), self.arithmetic.least_range) / (2**self.arithmetic.activation_bits - 1))

    def _in_integers(self, site: Site, array: Any, span: Range) -> Any:
        if not self._is_weight(site):
            step = self._step(span)
            return np.asarray(np.round(np.clip(array, *span) / step) * step, array.dtype)
        axes = None
        if self.arithmetic.per_channel:
            is_first = Trait.DOT_PRODUCT not in site.op.traits and array.shape[0] in site.result.truth.shape[1:2]
            axes = tuple(range(1, array.ndim)) if is_first else tuple(range(array.ndim - 1))
        steps = np.abs(array).max(axes, keepdims=True) / (2 ** (self.arithmetic.weight_bits - 1) - 1)
        return np.asarray(np.where(steps > 0, np.round(array / steps) * steps, 0), array.dtype)

    def _cause_in_integers(self, site: Site, span: Range) -> tuple[str, str]:
        truth = site.value.truth
        what = "its result" if site.operands else "its input"
        if self._is_weight(site):
            scales = "a scale for each channel" if self.arithmetic.per_channel else "one scale for all channels"
            return "rounded weights", f"its weights have {self.arithmetic.weight_bits} bits, with {scales}"
        stored, clipped = self._in_integers(site, truth, span), np.clip(truth, *span)
        if relative_error(clipped, truth) > relative_error(stored, clipped):
            reason = f"{what} spans {_span_text(range_of(truth))}, and is clipped to the calibrated {_span_text(span)}"
            return "clipped range", reason
        if Trait.JOINS in site.op.traits and site.operands:
            narrowest = min((range_of(value.truth) for value in site.operands), key=lambda one: _width(one) or np.inf)
            if _FAR_WIDER * _width(narrowest) <= _width(span):
                return "shared scale", _sharing(narrowest, span)
        step = self._step(span)
        return "coarse step", (
            f"{what} has the range {_span_text(span)}, so its step is {step:.2g}, "
            f"and its typical value is {typical_size(truth):.2g}"
        )

    def _cause_in_floats(self, site: Site) -> tuple[str, str]:
        value = site.value
        what = "its result" if site.operands else "a constant of it" if value.is_constant else "its input"
        stored = self.arithmetic.stored_in(value.storage)
        largest, typical = max(np.abs(range_of(value.truth))), typical_size(value.truth)
        if stored == "float16" and largest > LARGEST_FLOAT16:
            return "float16 overflow", f"{what} reaches {largest:.3g}, and float16 ends at {LARGEST_FLOAT16:.0f}"
        if stored == "float16" and 0 < typical < SMALLEST_FLOAT16:
            return "float16 underflow", f"{what} is about {typical:.2g}, which is below float16's normal range"
        if site.operands and site.op.approximations:
            return "approximation", f"the compiler approximates {site.op.approximations[0].name}"
        return "amplified rounding", f"{what} is rounded to {stored}, and the ops after it amplify that"

    def loss_at(self, number: int) -> dict[str, Any]:
        """Describe a tensor that had a group to itself, as the fields of `nnrepro.core.verdict.Place`."""
        found, needed = self._causes[number]
        # Some quantisers hand the scale of a concatenation back to its operands, and the loss then shows there first.
        for joined, span, place in self._joins if needed else ():
            if needed and joined > number and self.scales.leader(joined) == self.scales.leader(number):
                found = {**place, "cause": "shared scale", "reason": _sharing(needed, span)}
                break
        return {**found, "alone": self.errors[self._run_of[number]]}


def _sharing(needed: Range, span: Range) -> str:
    return f"values from {_span_text(needed)} get the one scale of a result that spans {_span_text(span)}"
