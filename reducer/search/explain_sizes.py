"""Says which sizes a failure needs, by trying the nearest that fit."""

from collections.abc import Iterator

from nnrepro.reducer.ir.dialect import Knob
from nnrepro.reducer.ir.shapes import Sizes, Solver
from nnrepro.reducer.passes.sizes import UNBOUNDED
from nnrepro.reducer.search.explainer import FAILS, Explainer


def _wording(explainer: Explainer, knob: Knob) -> tuple[str, str]:
    """Return the title of the node that has this size, and a phrase with `{}` for the size."""
    if isinstance(knob.owner, int):
        node = explainer.graph.by_key[knob.owner]
        convolution = explainer.dialect.convolution(node)
        if convolution and convolution.groups == knob:
            return explainer.title(node), "{} groups"
        return explainer.title(node), explainer.dialect.number_name(node, knob.place) + " = {}"
    node = explainer.graph.consumers[knob.owner][0]
    position = node.inputs.index(knob.owner)
    operand = explainer.dialect.operand_name(node, position)
    if knob.kind == "item":
        return explainer.title(node), f"{operand}[{knob.place}] = {{}}"
    phrase = f"size {{}} on axis {knob.place} of {operand}"
    if explainer.dialect.convolution(node):
        known = {(0, 0): "a batch of {}", (0, 1): "{} input channels", (1, 0): "{} output channels"}
        phrase = known.get((position, knob.place), phrase)  # type: ignore[arg-type]
    return explainer.title(node), phrase


def _neighbours(explainer: Explainer, solver: Solver, knob: Knob) -> Iterator[tuple[int, Sizes, list[Knob]]]:
    """Yield the nearest sizes that fit, each with its solution and the other knobs that it changes.

    Dimensions that change in proportion are tied, and go without saying.
    """
    size = solver.sizes[knob]
    smaller = [other for other in (size - 1, size - 2) if other > 0]
    for other in smaller or [2]:
        if (sizes := solver.assignment({knob: other})) is not None:
            tied = [k for k, n in sizes.items() if k.kind != "attribute" and n * size == other * solver.sizes[k]]
            weights = [k for k in sizes if k.kind == "dim" and k.place == 1 and _is_kernel(explainer, k.owner)]
            yield other, sizes, [k for k in sizes if k != knob and k not in tied + weights]


def _is_kernel(explainer: Explainer, name: str | int) -> bool:
    """Say whether this is a convolution's weight, whose depth follows from its channels and groups."""
    readers = explainer.graph.consumers.get(name, []) if isinstance(name, str) else []
    return any(explainer.dialect.convolution(node) and node.inputs[1] == name for node in readers)


def vary_sizes(explainer: Explainer) -> None:
    solver = Solver(explainer.dialect, explainer.graph)
    nearest = {}
    for knob, size in solver.sizes.items():
        least = 1 if knob.kind == "dim" else 2
        if least <= size < UNBOUNDED and (knob.kind == "attribute" or knob.owner in explainer.graph.consumers):
            nearest[knob] = list(_neighbours(explainer, solver, knob))

    def is_confounded(knob: Knob) -> bool:
        return all(also for _, _, also in nearest[knob])

    told: set[Knob] = set()
    needed: set[Knob] = set()
    for knob in sorted(nearest, key=lambda k: (is_confounded(k), k.kind != "dim", -solver.sizes[k])):
        size = solver.sizes[knob]
        # A result that another size already accounts for says nothing about this one.
        explained = is_confounded(knob) and (size == 1 or any(needed.intersection(a) for _, _, a in nearest[knob]))
        if knob in told or explained:
            continue
        seen: dict[str, list[str]] = {}
        for other, sizes, also in nearest[knob]:
            if result := explainer.result(solver.applied(sizes)):
                changes = ", ".join(_wording(explainer, k)[1].format(sizes[k]) for k in also)
                seen.setdefault(result, []).append(f"{other} (and {changes})" if also else str(other))
                varied = {k for k in sizes if k not in also}
                told |= varied
                if result != FAILS:
                    needed |= varied
        if seen:
            owner, phrase = _wording(explainer, knob)
            others = "; ".join(f"{result} with {' or '.join(sizes)}" for result, sizes in seen.items())
            sentences = explainer.found.incidental if set(seen) == {FAILS} else explainer.found.conditions
            sentences.append(f"{owner}: fails with {phrase.format(size)}, {others}")
