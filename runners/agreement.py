"""Lines a compiler's results up with a reference's, and measures the tolerance when it matters."""

import itertools
from typing import Any

from nnrepro.compare import Array, Comparison, coarsest, compare, is_float
from nnrepro.errors import NoVerdict
from nnrepro.runners.references import Expected
from nnrepro.settings import Settings
from nnrepro.verdict import Difference

FIRST_SEEDS, MORE_SEEDS = [0], [1, 2, 3, 4]
TIE_SEEDS = list(range(5, 17))
"""A tie falls either way in each run, so it takes many to be sure of seeing it."""
BEYOND_DOUBT = 30.0
"""An error this many times the tolerance from one nudged run needs no more of them."""


def agreement(actual: dict[str, Any], expected: Expected, precision: str, settings: Settings) -> Comparison:
    """`actual` is what a job in `jobs` returned, and `precision` the finest that its compiler has."""
    wanted = expected.torch.get("structure")
    if actual.get("structure", wanted) != wanted:
        return Comparison(Difference("structure"), f"wrong structure: {actual['structure']}, expected {wanted}")
    mutated = expected.torch.get("mutated", [])
    got: list[Array] = actual["outputs"]
    compared_inputs: list[int] = []
    if "inputs" in actual:
        compared_inputs, got = list(range(len(actual["inputs"]))), actual["inputs"] + got
    elif len(got) == len(mutated) + len(expected.outputs):
        compared_inputs = mutated  # a functionalised program returns its mutated inputs first
    elif not expected.outputs:
        raise NoVerdict("the model only writes to its inputs, and this compiler does not return them")

    def lined_up(run: dict[str, Any]) -> list[Array]:
        return [run["inputs"][position] for position in compared_inputs] + list(run["outputs"])

    want = lined_up({**expected.torch, "outputs": expected.outputs})
    labels = [f"input {position} after the run" for position in compared_inputs]
    labels += [f"output {position}" for position in range(len(expected.outputs))]
    precision = coarsest(precision, expected.precision)
    probes: list[list[Array]] = []

    def compared() -> Comparison:
        return compare(got, want, labels, precision=precision, probes=probes, settings=settings)

    result = compared()
    if result.difference is None or result.difference.kind in ("structure", "dtype"):
        return result
    if expected.random:
        raise NoVerdict(f"the model compiles and runs, but its values cannot be compared: {expected.random}")
    rounds = [FIRST_SEEDS, MORE_SEEDS, TIE_SEEDS]
    # For a small model, starting a job costs more than all the runs.
    for seeds in [list(itertools.chain(*rounds))] if expected.is_small else rounds:
        probes += map(lined_up, expected.probe(precision, seeds))
        result = compared()
        if result.difference is None:
            break
        output = want[result.difference.output]
        # A few wrong elements may be a step (Floor, a comparison) that rounding tipped over.
        if is_float(output) and result.difference.excess > BEYOND_DOUBT and result.wrong_elements > 8:
            break
    is_narrowed = precision == "float16" != expected.precision
    if is_narrowed and result.difference and result.difference.kind == "non-finite":
        raise NoVerdict(f"the model may overflow float16 ({result.message}); check it in float32")
    return result
