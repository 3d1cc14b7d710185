"""Finds the ops that a compiler declares to be approximations, and adds their errors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrepro.runners.interface import Approximation
from nnrepro.runners.reference.arithmetic import jitter
from nnrepro.runners.reference.kernel_errors import Op
from nnrepro.runners.reference.ops import SHARED_OPS
from nnrepro.runners.reference.values import Value

Chain = tuple[str, ...]
_PEAK = 2.5
"""Few elements of noise are past this multiple of its root mean square."""


class Approximations:
    def __init__(self, declared: Sequence[Approximation]) -> None:
        self._by_chain = {tuple(SHARED_OPS[op].name for op in one.ops): one for one in declared}
        self._beginnings = {chain[:length] for chain in self._by_chain for length in range(1, len(chain) + 1)}

    def continued(self, op: Op, operands: list[Value]) -> frozenset[Chain]:
        """Return the declared chains that have come as far as this op.

        A chain has one way in. So a product of two 8-bit tensors is not taken for one with dequantised weights.
        """
        has_8_bits = any(value.is_quantised for value in operands)
        before = Counter(chain for value in operands for chain in value.chains)
        chains = {(op.name,), *((*chain, op.name) for chain, count in before.items() if count == 1 or not has_8_bits)}
        return frozenset(chains & self._beginnings)

    def ending_at(self, result: Value) -> list[Approximation]:
        """A compiler folds constants on the host, where it approximates nothing but how it stores a weight."""
        found = [self._by_chain[chain] for chain in sorted(result.chains) if chain in self._by_chain]
        return [one for one in found if one.drops_a_bit == result.is_constant]


def largest_error(op: Op, truth: Any) -> Any:
    """Return the most that the op's approximations may move each element of its result."""
    error = 0.0
    for one in op.approximations:
        size = one.absolute + (one.steps * op.step if one.steps else 0.0) + one.drops_a_bit * op.wide_step
        if one.relative and truth.size:
            size = size + _PEAK * one.relative * np.sqrt(
                np.mean(np.square(np.atleast_1d(truth)), -1, keepdims=truth.ndim > 0)
            )
        error = np.maximum(error, np.nan_to_num(size, posinf=0))
    return error


def approximated(op: Op, array: Any, largest: Any, salt: int) -> Any:
    """Add an error that puts the bound at about twice the `largest`.

    Half of it is the same for all elements, because the error of a table does not average out in a later sum.
    """
    if any(one.drops_a_bit for one in op.approximations):  # that does average out, as any rounding does
        return np.asarray(array + largest * jitter(array, salt), array.dtype)
    offset = np.random.default_rng(salt).choice([-1, 1])
    return np.asarray(array + largest * (jitter(array, salt) + offset) / 4, array.dtype)


def note_on(approximation: Approximation) -> str:
    sizes = [
        (approximation.absolute, f"{approximation.absolute:g}"),
        (approximation.relative, f"{approximation.relative:.1%} of the result's size"),
        (approximation.steps, f"{approximation.steps:g} quantisation steps"),
        (approximation.drops_a_bit, "one quantisation step"),
    ]
    size = " plus ".join(text for number, text in sizes if number)
    return f"the compiler approximates {approximation.name}, so an error of up to {size} is allowed there"
