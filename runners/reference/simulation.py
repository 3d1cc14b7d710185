"""Runs a model one op at a time: once for the truth, and several times beside it as a correct compiler might."""

import itertools
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from nnrepro.runners.interface import QUANTISED
from nnrepro.runners.reference.approximations import Approximations, largest_error, note_on
from nnrepro.runners.reference.arithmetic import (
    HALVES,
    LARGEST_FLOAT16,
    UNITS,
    Arithmetic,
    as_type,
    coarsest,
    storage_of,
)
from nnrepro.runners.reference.honest_runs import HonestRuns
from nnrepro.runners.reference.kernel_errors import Op
from nnrepro.runners.reference.ops import Kind, Trait
from nnrepro.runners.reference.rounder import Rounder
from nnrepro.runners.reference.saturation import reach_of
from nnrepro.runners.reference.scales import ROUNDING_BIAS, Scales
from nnrepro.runners.reference.values import FEW_ELEMENTS, Value, expectation, mean_bounds, members_of, norm, sample

_QUANTISED_LEVEL = 0.01
"""Rounding to 8 bits moves a tensor by about this fraction of its size."""
_JUMP = 20.0
"""An op that multiplies the honest error by less than this is not singled out."""
_KEEP_THE_SCALE = ("pool", "mean", "resize", "upsample")
"""Ops with one of these in their names average their input, so quantisers often give the result the input's scale."""


class Simulation:
    def __init__(self, arithmetic: Arithmetic, runs: int, scales: Scales) -> None:
        self.arithmetic, self.runs, self.scales = arithmetic, runs, scales
        self.rounder = Rounder(arithmetic, scales, runs)
        self._approximations = Approximations(arithmetic.approximations)
        self._precision = coarsest(arithmetic.precision)
        self._amplifier, self._overflow, self._is_finite = "", "", True
        self._notes: dict[str, None] = {}
        self._largest_jump = _JUMP
        self._numbers, self._places, self._expectations = itertools.count(1), itertools.count(), itertools.count()

    def findings(self) -> dict[str, Any]:
        """Return what was seen on the way. `nnrepro.judge.references.Measured` describes each field."""
        return {
            "precision": QUANTISED if self.arithmetic.quantises else self._precision,
            "is_finite": self._is_finite,
            "amplifier": self._amplifier,
            "overflow": self._overflow,
            "notes": list(self._notes),
        }

    def next_call(self) -> None:
        """Start another call of a model whose tensors have no names."""
        self._places = itertools.count()

    def source(self, array: Any, is_constant: bool, name: str = "") -> Value:
        """Make the value of an input or a weight."""
        storage = storage_of(array.dtype.name)
        if storage in HALVES:
            array = as_type(array, "float32")
        known_as = name if name or is_constant else next(self._places)
        value = Value(array, storage, is_constant=is_constant, is_given=True, scale=next(self._numbers), name=known_as)
        if storage and self.arithmetic.quantises:
            self.scales.cover(value)
        self._precision = coarsest(self._precision, storage)
        return value

    def expectation(self, value: Value, dtype: str, witness: Any = None) -> dict[str, Any]:
        least, step = 0.0, value.step
        if value.is_float:
            least = self.arithmetic.rounding(value.truth, value.storage)
            if self.arithmetic.quantises and value.extremes is None:
                step = self.scales.step(value.scale)
                least = np.maximum(least, 0.6 * step)
        found = expectation(value, dtype, least, witness)
        return {
            **found,
            "means": mean_bounds(value, found["bound"], ROUNDING_BIAS * step) if step else [],
            "precision": QUANTISED if self.arithmetic.quantises or value.is_quantised else self._precision,
            "number": next(self._expectations),
        }

    def apply(self, op: Op, operands: list[Value]) -> list[Value]:
        """Return the results of one op."""
        data = [position for position, value in enumerate(operands[: op.data]) if value.is_float]
        storages = [value.storage for value in operands if value.storage]
        truth_type = self.arithmetic.truth_type(storages)
        truths = op.precise([as_type(value.truth, truth_type) for value in operands])
        names = itertools.chain(op.results, itertools.repeat(""))
        results = [
            self._result(op, operands, *three) for three in zip(truths, op.storages(truths), names, strict=False)
        ]
        if op.kind is Kind.SHAPE or not results:
            return results
        floats = [operands[position] for position in data]
        op = replace(op, kind=_kind_in_effect(op, floats, results))
        op.approximations = self._approximations.ending_at(results[0])
        if not results[0].is_float:
            op.approximations = [one for one in op.approximations if one.steps and Trait.QUANTISES in op.traits]
            op.least_push = max([op.least_push, *(one.steps * op.step for one in op.approximations)])
        else:
            results[0] = replace(results[0], parts=_parts(op, operands, results[0]))
        if self.arithmetic.quantises:
            self._learn_scales(op, floats, results)
        return self._in_runs(op, operands, data, results)

    def _in_runs(self, op: Op, operands: list[Value], data: list[int], results: list[Value]) -> list[Value]:
        """Return the results with what each honest run makes of them."""
        approximated_by = largest_error(op, results[0].truth) if self.runs and op.approximations else 0.0
        if not self.runs or (not np.any(approximated_by) and self._is_exact(op, operands, data, results)):
            return [_folded(result) for result in results]
        if np.any(approximated_by > self.scales.step(results[0].scale)):
            self._notes.update(dict.fromkeys(map(note_on, op.approximations)))
        call = HonestRuns(self.rounder, op, operands, data, results)
        results = list(map(_if_decided, call.stepped())) if op.kind in (Kind.STEP, Kind.CHOICE) else call.rounded()
        if self.arithmetic.stored_in(results[0].storage) in HALVES:
            results[0] = replace(results[0], reach=reach_of(op, operands, results[0]))
        if op.index_axis is not None:
            results = [replace(results[0], members=members_of(operands[0], op.index_axis))]
        return [self._with_level(op, operands, result) for result in results]

    def _result(self, op: Op, operands: list[Value], truth: Any, storage: str, name: str) -> Value:
        if storage in ("float32", "bfloat16") and isinstance(truth, np.ndarray) and truth.dtype == np.float64:
            narrow = truth.astype(np.float32)
            if not np.isfinite(narrow).all():  # no compiler has more range than float32 for such a model
                truth = np.where(np.isfinite(narrow), truth, narrow)
        if storage and isinstance(truth, np.ndarray) and op.kind is not Kind.MOVE:
            self._watch_range(op, np.float64(np.abs(truth).max(initial=0)), storage)
        self._precision = coarsest(self._precision, storage)
        tensors = [truth, *(value.truth for value in operands if not value.is_constant)]
        has_8_bits = any(isinstance(one, np.ndarray) and one.itemsize == 1 for one in tensors)
        return Value(
            truth,
            storage,
            is_constant=op.kind is Kind.SHAPE or all(value.is_constant for value in operands),
            follows_a_choice=any(value.follows_a_choice for value in operands),
            shape_slack=max((value.shape_slack for value in operands), default=0),
            scale=next(self._numbers),
            name=name or next(self._places),
            is_quantised=(Trait.QUANTISES in op.traits and has_8_bits) or any(one.is_quantised for one in operands),
            step=(op.step if storage else 1.0) if Trait.QUANTISES in op.traits and op.step < np.inf else 0.0,
            is_scores=_gives_scores(op, operands),
            chains=self._approximations.continued(op, operands),
        )

    def _watch_range(self, op: Op, largest: np.float64, storage: str) -> None:
        is_half = self.arithmetic.stored_in(storage) == "float16"
        self._is_finite &= bool(largest <= (LARGEST_FLOAT16 if is_half else sys.float_info.max))
        what, inside = ("sum of squares", largest**2) if Trait.TAKES_A_ROOT in op.traits else ("result", largest)
        if is_half and not self.arithmetic.quantises and LARGEST_FLOAT16 < inside < np.inf and not self._overflow:
            self._overflow = f"the {what} of {op.label} reaches {inside:.3g}, which overflows float16"

    def _learn_scales(self, op: Op, data: list[Value], results: list[Value]) -> None:
        floats = [result for result in results if result.is_float]
        for result in floats:
            self.scales.cover(result)
            self.scales.widen(result.scale, *_fixed_range(op))
        averages = any(word in op.name for word in _KEEP_THE_SCALE)
        if op.kind in (Kind.MOVE, Kind.CHOICE) or averages or (op.kind is Kind.STEP and not floats):
            for first, second in itertools.pairwise([*data, *floats]):
                self.scales.tie(first.scale, second.scale)

    def _is_exact(self, op: Op, operands: list[Value], data: list[int], results: list[Value]) -> bool:
        """Whether every correct compiler gives exactly the truth."""
        if any(value.runs is not None for value in operands):
            return False
        if op.ranking and not (op.ranking["is_sorted"] and op.ranking["breaks_ties"]):
            return False
        floats = [result for result in results if result.is_float]
        are_few = all(result.is_constant and np.size(result.truth) <= FEW_ELEMENTS for result in floats)
        # A compiler may keep a half-precision constant in float32, however small it is.
        if floats and are_few and not any(result.storage in HALVES for result in floats):
            return True
        may_clip = self.arithmetic.quantises and any(not operands[position].is_constant for position in data)
        if (op.kind is Kind.MOVE and not may_clip) or not (data or floats):
            return True
        if any(self.rounder.is_narrowed(operands[position]) for position in data):
            return False
        if op.kind is Kind.ARITHMETIC:
            return all(self.arithmetic.holds_exactly(result.truth, result.storage) for result in floats)
        return op.kind is Kind.CHOICE or (op.kind is Kind.STEP and not op.rounds_inside)

    def _with_level(self, op: Op, operands: list[Value], result: Value) -> Value:
        before = max((value.level for value in operands), default=0.0)
        if not (result.is_float and result.runs):
            return replace(result, level=before)
        truth = sample(result.truth)
        error = np.abs(sample(result.runs[-1]) - truth)
        finite = np.isfinite(error)
        size = norm(truth[finite])
        level = norm(error[finite]) / size if size else 0.0
        before = max(before, _QUANTISED_LEVEL if self.arithmetic.quantises else self.arithmetic.unit(result.storage))
        if level > 0.01 and level / before > self._largest_jump:
            self._largest_jump = level / before
            self._amplifier = f"the error jumps at {op.label}, from {before:.1e} to {level:.1e} of the values' size"
        return replace(result, level=level)


def _gives_scores(op: Op, operands: list[Value]) -> bool:
    if op.kind is Kind.SOFTMAX or (op.kind is Kind.SUM and (Trait.MULTIPLIES in op.traits or len(operands) > 1)):
        return Trait.ADDS not in op.traits and Trait.TAKES_A_ROOT not in op.traits
    keeps = op.traits & (Trait.REARRANGES | Trait.QUANTISES | Trait.GIVES_PROBABILITIES) or op.name == "add"
    varying = [value for value in operands if value.is_float and not value.is_constant] or operands[:1]
    return bool(keeps or "pool" in op.name) and len(varying) == 1 and varying[0].is_scores


def _parts(op: Op, operands: list[Value], result: Value) -> Any:
    """Return which operand of a concatenation each element came from, if nothing has computed on it since."""
    if result.is_constant or not result.truth.size:
        return None
    if Trait.JOINS in op.traits:
        numbered = [np.full(value.truth.shape, number, np.float32) for number, value in enumerate(operands)]
    elif Trait.REARRANGES in op.traits and operands[0].parts is not None:
        numbered = [operands[0].parts, *(value.truth for value in operands[1:])]
    else:
        return None
    return op.quick(numbered)[0].real.astype(np.float32)


def _fixed_range(op: Op) -> tuple[float, float]:
    """Quantisers give some ops their whole range, however little of it the values use."""
    if Trait.GIVES_PROBABILITIES in op.traits:
        return 0.0, 1.0
    return (-1.0, 1.0) if op.name == "tanh" else (0.0, 0.0)


def _kind_in_effect(op: Op, data: list[Value], results: list[Value]) -> Kind:
    """An op that turns floats into anything else is a step, and one that makes or narrows floats rounds them."""
    tensors = [result for result in results if isinstance(result.truth, np.ndarray)]
    if data and tensors and op.kind is not Kind.CHOICE and not any(result.is_float for result in tensors):
        return Kind.STEP
    if op.kind is Kind.MOVE and results[0].is_float:
        finest = min((UNITS[value.storage] for value in data), default=0)
        if finest < UNITS[results[0].storage] and (data or Trait.CASTS in op.traits):
            return Kind.ARITHMETIC
    return op.kind


def _if_decided(result: Value) -> Value:
    """A small integer constant that no rounding moves is exact. It may be a quantised exponent or scale."""
    if result.is_float or not (result.is_constant and result.extremes) or result.truth.size > FEW_ELEMENTS:
        return result
    is_moved = any(not np.array_equal(array, result.truth) for array in (*result.extremes, *(result.runs or ())))
    return result if is_moved else replace(result, runs=None, extremes=None)


def _folded(result: Value) -> Value:
    """Round a small constant as the model says: it may be a size, and `Floor(10 * 0.7)` is 7 or 6 by the type."""
    if result.is_float and result.is_constant and result.truth.size <= FEW_ELEMENTS:
        return replace(result, truth=as_type(as_type(result.truth, result.storage), "float64"))
    return result
