"""Computes one op in each honest run, with the errors that a correct kernel may make."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnrepro.runners.reference import steps
from nnrepro.runners.reference.approximations import approximated, largest_error
from nnrepro.runners.reference.arithmetic import (
    HALVES,
    as_type,
    jitter,
)
from nnrepro.runners.reference.kernel_errors import Op, kernel_error
from nnrepro.runners.reference.ops import Kind, Trait
from nnrepro.runners.reference.rounder import Rounder
from nnrepro.runners.reference.values import FEW_ELEMENTS, Value

_ROUNDS_ITS_INPUT = (Kind.FUNCTION, Kind.BOUNDED, Kind.GATED, Kind.SOFTMAX)


class HonestRuns:
    """The honest runs of one op."""

    def __init__(self, rounder: Rounder, op: Op, operands: list[Value], data: list[int], results: list[Value]) -> None:
        self._rounder, self._arithmetic = rounder, rounder.arithmetic
        self._op, self._operands, self._data, self._results = op, operands, data, results
        self._run_type = self._arithmetic.run_type([value.storage for value in operands])
        self._narrowed = {position for position in data if rounder.is_narrowed(operands[position])}
        self._slack = 0

    def _inner_error(self, position: int) -> float:
        """Return the relative error with which the kernel sees an operand, as when it subtracts a mean from it."""
        kind, value = self._op.kind, self._operands[position]
        if kind in _ROUNDS_ITS_INPUT and position == self._data[0]:
            return self._arithmetic.inner_unit(value.storage)
        is_a_setting = value.is_constant and value.truth.size <= FEW_ELEMENTS
        if kind is Kind.AFFINE or (kind is Kind.GENERAL and not is_a_setting):
            return self._arithmetic.unit(value.storage)
        is_bias = len(self._data) == 3 and position == (0 if Trait.BIAS_FIRST in self._op.traits else 2)
        if kind is Kind.SUM and (value.is_constant or is_bias) and value.storage in HALVES:
            # A scale that is folded into weights rounds them again, and a sum may be stored before its bias is added.
            return self._arithmetic.unit(value.storage)
        return 0.0

    def _arrays(self, run: int) -> list[Any]:
        arrays = [as_type(value.in_run(run), self._run_type) for value in self._operands]
        for position in self._data:
            value, array = self._operands[position], arrays[position]
            is_exponent = self._op.name == "pow" and position > 0
            if position in self._narrowed and not is_exponent:
                arrays[position] = self._rounder.stored(value, array, run)
            elif error := self._inner_error(position):
                salt = (self._results[0].scale + position + 1) * 1024 + 512 + run
                arrays[position] = np.asarray(array * (1 + error * jitter(array, salt).astype(array.real.dtype)))
                if Trait.ENDS_AT_ONE in self._op.traits:
                    is_on_the_edge = np.abs(array) == 1  # no kernel takes an exact 1 out of the domain
                    arrays[position] = np.where(is_on_the_edge, array, arrays[position])
        if Trait.POLE in self._op.traits and run == 1:
            arrays[-1] = _nearer_to_zero(self._operands[-1], arrays[-1])
        return arrays

    def _evaluate(self, arrays: list[Any]) -> list[Any]:
        """A run that changes a shape, or that the op refuses, follows the truth from here on, and is noted."""
        truths = [result.truth for result in self._results]
        try:
            made = self._op.quick(arrays)
        except Exception:
            if all(value.runs is None or value.is_float for value in self._operands):
                raise  # only an index or a size that rounding has changed is a reason to refuse
            self._slack = max(self._slack, 1)
            return truths
        for array, truth in zip(made, truths, strict=True):
            if isinstance(truth, np.ndarray) and array.shape != truth.shape:
                change = max((abs(a - b) for a, b in zip(array.shape, truth.shape, strict=False)), default=1)
                self._slack = max(self._slack, change, 1)
                return truths
        return made

    def _with_runs(self, runs: list[list[Any]], extremes: list[list[Any]] | None) -> list[Value]:
        return [
            replace(
                result,
                runs=[made[index] for made in runs],
                extremes=[made[index] for made in extremes] if extremes else None,
                shape_slack=max(result.shape_slack, self._slack),
            )
            for index, result in enumerate(self._results)
        ]

    def rounded(self) -> list[Value]:
        """Return the results of an op that does not jump."""
        truths = [as_type(value.truth, self._run_type) for value in self._operands]
        floats = [truths[position] for position in self._data]
        errors = {}
        for index, result in enumerate(self._results):
            if result.is_float and self._op.kind is not Kind.MOVE:
                truth = as_type(result.truth, self._arithmetic.run_type([result.storage]))
                error = kernel_error(self._op, self._arithmetic, truths, floats, truth, result.storage)
                errors[index] = np.asarray(error, truth.real.dtype)
        largest = {index: largest_error(self._op, self._results[index].truth) for index in errors}
        runs = []
        for run in range(self._rounder.runs):
            made = list(self._evaluate(self._arrays(run)))
            for index, result in enumerate(self._results):
                if index in errors and self._op.approximations:
                    made[index] = approximated(self._op, made[index], largest[index], result.scale * 1024 + 256 + run)
                if index in errors:
                    made[index] = self._rounder.stored(result, made[index], run, errors[index])
                elif result.is_float and self._arithmetic.quantises:
                    made[index] = self._rounder.scales.clipped(result, made[index], run)
            runs.append(made)
        extremes = self._carried_extremes(truths)
        if extremes and self._op.approximations:
            extremes = [[made[0] + sign * largest[0]] for made in extremes for sign in (-1, 1)]
        return self._with_runs(runs, extremes)

    def _carried_extremes(self, truths: list[Any]) -> list[list[Any]] | None:
        """The result of a step is still within one step after it has been moved, cast or dequantised."""
        varying = [position for position, value in enumerate(self._operands) if value.runs is not None]
        keeps_steps = self._op.kind is Kind.MOVE or Trait.KEEPS_STEPS in self._op.traits
        if not keeps_steps or len(varying) != 1 or self._narrowed or self._arithmetic.quantises:
            return None
        (position,) = varying
        carried = []
        for extreme in self._operands[position].extremes or ():
            arrays = list(truths)
            arrays[position] = as_type(extreme, self._run_type)
            carried.append(self._evaluate(arrays))
        return carried

    def stepped(self) -> list[Value]:
        """Return the results of an op that jumps. Its input is pushed over every edge that lies within its bound."""
        op, count = self._op, self._rounder.runs
        plain = [self._arrays(run) for run in range(count)]
        is_choice = op.kind is Kind.CHOICE
        gives_only_values = is_choice and op.name != "hardmax" and all(result.is_float for result in self._results)
        if not self._data or gives_only_values:
            results = self._with_runs([self._evaluate(arrays) for arrays in plain], None)
            if op.ranking and not self._data:  # integers, among which only order and ties are open
                return steps.chosen(op, steps.Pusher(op, self._operands[:1], self._arithmetic, 0), results, results)
            return results

        rounded = []
        for position in self._data:
            value = self._operands[position]
            if position in self._narrowed:
                value = replace(value, runs=[arrays[position] for arrays in plain])
            rounded.append(value)
        first = self._data[0]
        pusher = steps.Pusher(op, rounded, self._arithmetic, self._results[0].scale)

        def evaluate_with(arrays: list[Any], pushed: Any) -> list[Any]:
            return self._evaluate([*arrays[:first], as_type(pushed, self._run_type), *arrays[first + 1 :]])

        runs = [evaluate_with(arrays, pusher.in_run(arrays[first], run)) for run, arrays in enumerate(plain)]
        if is_choice:
            unpushed = [self._evaluate(arrays) for arrays in plain]
            return steps.chosen(op, pusher, self._with_runs(runs, None), self._with_runs(unpushed, None))
        truths = [as_type(value.truth, self._run_type) for value in self._operands]
        extremes = [evaluate_with(truths, pushed) for pushed in pusher.extremes()]
        if op.name.startswith("qlinear") and self._operands[0].runs is not None:
            # Its integer input is uncertain too, and no push shows which results that tips over.
            extremes += [[result.truth.astype(np.int32) + step for result in self._results] for step in (-1, 1)]
        results = self._with_runs(runs, extremes)
        if self._arithmetic.quantises:
            return [self._quantised(result) for result in results]
        return results

    def _quantised(self, result: Value) -> Value:
        if not (result.is_float and result.runs):
            return result
        runs = [self._rounder.stored(result, array, run) for run, array in enumerate(result.runs)]
        return replace(result, runs=runs, extremes=None)


def _nearer_to_zero(divisor: Value, array: Any) -> Any:
    """A divisor that rounding can bring to zero makes errors far larger than a few runs would show."""
    if divisor.runs is None or not divisor.is_float:
        return array
    moved = np.maximum.reduce([np.abs(run - divisor.truth) for run in divisor.runs[1:]])
    return np.asarray(np.where(moved > np.abs(divisor.truth) / 2, divisor.truth / 1000, array), array.dtype)
