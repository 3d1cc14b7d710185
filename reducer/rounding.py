"""Finds the op at which a model turns rounding into a visible difference."""

from dataclasses import replace

import numpy as np

from nnrepro.compare import VISIBLE, is_float, relative_error
from nnrepro.reducer.dialect import Dialect
from nnrepro.reducer.edits import trace_of
from nnrepro.reducer.graph import Graph
from nnrepro.runners import nudge

JUMP = 20.0
"""An op that multiplies the error by less than this is not singled out."""


def amplifier(dialect: Dialect, graph: Graph) -> str:
    """A sentence on where the error jumps, between a run of the reference and a nudged one."""
    rng = np.random.default_rng(0)
    moved = {
        name: replace(source, array=nudge.nudged(source.array, "float64", rng))
        for name, source in graph.sources.items()
        if (source.is_input or source.array.size >= nudge.SMALLEST_WEIGHT) and nudge.can_nudge(source.array)
    }
    plain, nudged = trace_of(dialect, graph).values, trace_of(dialect, graph.with_sources(moved)).values
    errors: dict[str, float] = {}
    steps = []
    for node in graph.nodes:
        before = max(nudge.EPSILON["float32"], *(errors.get(name, 0) for name in (*node.inputs, "")))
        for name in node.outputs:
            if name in plain and name in nudged:
                a, b = nudged[name], plain[name]
                if a.shape == b.shape and is_float(b):
                    errors[name] = float(relative_error(a, b).max(initial=0))
                else:
                    errors[name] = before if np.array_equal(a, b) else 1.0
                steps.append((errors[name] / before, node, before, errors[name]))
        if steps and steps[-1][3] > VISIBLE and steps[-1][0] >= JUMP:
            break
    if not steps:
        return ""
    ratio, node, before, after = max(steps, key=lambda step: (step[0] >= JUMP and step[3] > VISIBLE, step[0]))
    where = f"{node.op} ({node.origin}), from {before:.1e} to {after:.1e} of the values' size"
    return (
        f"The error jumps at {where}."
        if ratio >= JUMP and after > VISIBLE
        else f"The error builds up; its largest step is at {where}."
    )
