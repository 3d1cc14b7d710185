"""The step to which a quantising compiler rounds each tensor."""

from typing import Any

import numpy as np

from nnrepro.runners.reference.arithmetic import QUANTISATION_STEPS


class Scales:
    """Tensors are known by the order in which a run makes them.

    Quantisers give one scale to all the operands of a concatenation, a write or a comparison, so a small tensor can
    get a coarse step from a later op. A first run therefore learns the ranges and the ties, and a second uses them.
    """

    def __init__(self) -> None:
        self._ranges: dict[int, tuple[float, float]] = {}
        self._tied_to: dict[int, int] = {}

    def _leader(self, number: int) -> int:
        while number in self._tied_to:
            number = self._tied_to[number]
        return number

    def _widen(self, number: int, low: float, high: float) -> None:
        known = self._ranges.get(number, (0.0, 0.0))
        self._ranges[number] = min(known[0], low), max(known[1], high)

    def cover(self, number: int, array: Any, is_symmetric: bool = False) -> None:
        finite = array.real[np.isfinite(array)].astype(np.float64)
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        self._widen(self._leader(number), low, high)
        if is_symmetric:
            self._widen(self._leader(number), -high, -low)

    def tie(self, first: int, second: int) -> None:
        first, second = sorted((self._leader(first), self._leader(second)))
        if first != second:
            self._widen(first, *self._ranges.pop(second, (0.0, 0.0)))
            self._tied_to[second] = first

    def step(self, number: int) -> float:
        low, high = self._ranges.get(self._leader(number), (0.0, 0.0))
        return (high - low) / QUANTISATION_STEPS

    def quantised(self, number: int, array: Any, salt: int) -> Any:
        """Round to a grid of about twice the step: as for floats, the runs err over twice as much as a compiler."""
        step = self.step(number) * np.random.default_rng(salt).uniform(1.5, 2.5)
        if step == 0:
            return array
        rounded = np.round(array / step) * step
        if salt % 4 == 1:
            # A fixed-point shift rounds down, which takes even a tiny negative number a whole step from zero.
            rounded = np.where((rounded == 0) & (array.real < 0), -self.step(number), rounded)
        return np.asarray(rounded, array.dtype)
