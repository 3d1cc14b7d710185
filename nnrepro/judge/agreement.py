"""Lines a compiler's results up with the reference's, and measures rounding as closely as the verdict needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from nnrepro.core.arrays import Array
from nnrepro.core.errors import NoVerdict
from nnrepro.core.settings import Settings
from nnrepro.core.verdict import Difference
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Case, Look
from nnrepro.judge.compare import Comparison, Expectation, compare
from nnrepro.judge.references import Expected, Measured
from nnrepro.runners.interface import QUANTISED
from nnrepro.runners.reference.arithmetic import Arithmetic

FEW_RUNS, MANY_RUNS = 6, 20
"""A large model gets few honest runs, and many only if it then seems slightly wrong. A small one always gets many."""
ROUGH_RUNS = 2
"""These are enough to tell a gross error from rounding."""
ROUGHLY = 1e-5
"""In a rough check, outputs this near to the reference's are not looked at more closely."""
EQUAL = 1e-6
"""A small model is held closer: each element has to be within this fraction of its own size."""
FAR = {"float64": 1e-3, "float32": 1e-3, "float16": 2e-2, "bfloat16": 0.15}
"""Rounding seldom moves an element by this fraction, so a hasty look suspects one that is further off."""

COARSE = {"float64": 1e-6, "float32": 1e-3, "float16": 4e-3, "bfloat16": 3e-2, QUANTISED: 0.1}
"""Past this resolution, a model amplifies the rounding of its precision, and a faulty kernel could hide in that."""

RUNTIME = "ONNX Runtime"


@dataclass(frozen=True)
class Agreement:
    comparison: Comparison
    notes: list[str] = field(default_factory=list)
    """What was not compared, and where the references differ."""
    is_disputed: bool = False
    is_coarse: bool = False
    is_unmeasured: bool = False
    call: int = 1


class _LineUp:
    """Picks what is compared from a run: the inputs afterwards, the outputs, written buffers, and gradients."""

    def __init__(self, run: dict[str, Any], expected: Expected) -> None:
        mutated, written = expected.torch.get("mutated", []), expected.torch.get("written", [])
        self._inputs: list[int] = []
        self._has_state = "state" in run
        self.notes = [f"not compared: {what}" for what in expected.torch.get("dropped", [])]
        if "inputs" in run:
            self._inputs = list(range(len(run["inputs"])))
        elif len(run["outputs"]) == len(mutated) + len(expected.outputs):
            self._inputs = mutated  # a functionalised program returns its mutated inputs first
        elif not expected.outputs:
            raise NoVerdict("the model only writes to its inputs, and this compiler does not return them")
        unseen = [f"input {position}" for position in mutated if position not in self._inputs]
        if not self._has_state:
            unseen += written
        if unseen:
            self.notes.append(f"not compared: the writes to {', '.join(unseen)}, which this compiler does not return")
        self.labels = [f"input {position} after the run" for position in self._inputs]
        self.labels += [f"output {position}" for position in range(len(expected.outputs))]
        if self._has_state:
            self.labels += [f"{name} after the run" for name in written]
        leaves = expected.torch.get("leaves", [])
        self.leaves = dict(enumerate(leaves, len(self.labels)))
        """This maps the place of each gradient to the input or parameter that it is for."""
        self.labels += [f"the gradient of {leaf}" for leaf in leaves]

    def of_compiler(self, run: dict[str, Any]) -> list[Array]:
        return [*run.get("inputs", []), *run["outputs"], *run.get("state", []), *run.get("gradients", [])]

    def of_reference(self, run: dict[str, Any]) -> list[Any]:
        inputs = [run["inputs"][position] for position in self._inputs]
        return [*inputs, *run["outputs"], *(run["state"] if self._has_state else []), *run.get("gradients", [])]


def within_tolerance(array: Array, settings: Settings) -> Expectation | None:
    """Return what `--rtol` and `--atol` ask of an output, if the user gave either."""
    if not settings.has_tolerance:
        return None
    return Expectation.near(array, settings.rtol or 0, settings.atol or 0)


def arithmetic_of(compiler: Compiler) -> Arithmetic:
    return Arithmetic(compiler.precision, compiler.runner.sums_in_half, compiler.can_quantise)


def _runs_the_reference(compiler: Compiler) -> bool:
    """Whether agreeing with ONNX Runtime's CPU kernels may only mean that the compiler has called them."""
    return compiler.runner.distribution == "onnxruntime"


def _dispute_text(dispute: dict[str, Any]) -> str:
    trusted = " and ".join(dispute["trusted"])
    return f"the references dispute {dispute['node']}, where {dispute['dissenting']} differs from {trusted}"


def _with(found: Comparison, **facts: Any) -> Comparison:
    assert found.difference
    return replace(found, difference=replace(found.difference, **facts))


class _Judgement:
    def __init__(self, runs: list[dict[str, Any]], references: list[Expected], case: Case) -> None:
        self._runs, self._references, self._case = runs, references, case
        self._expected = references[0]
        self._line_up = _LineUp(runs[0], self._expected)

    def _against(self, expectations: list[Expectation]) -> Comparison:
        """Every run is compared, because a just-in-time compiler runs other code after its first."""
        found = Comparison()
        for number, run in enumerate(self._runs, 1):
            found = compare(self._line_up.of_compiler(run), expectations, self._line_up.labels)
            if found.difference and found.difference.output in self._line_up.leaves:
                found = _with(found, gradient=self._line_up.leaves[found.difference.output])
            if found.difference and len(self._runs) > 1 and number > 1:
                return replace(found, message=f"{found.message} (in run {number}; the earlier ones were right)")
            if found.difference:
                break
        return found

    def _arrays_of(self, reference: Expected) -> list[Array]:
        return self._line_up.of_reference({**reference.torch, "outputs": reference.outputs})

    def _measured(self, measured: Measured) -> Comparison:
        expectations: list[Expectation] = self._line_up.of_reference(measured.results)
        if not self._case.settings.has_tolerance:
            return self._against(expectations)
        # The user's tolerance is around a reference's own result, and for floats alone.
        centres = [self._arrays_of(one) for one in self._references]
        if measured.disputes:
            centres = [[expectation.rounded for expectation in expectations]]
        found = []
        for arrays in centres:
            given = [within_tolerance(array, self._case.settings) for array in arrays]
            pairs = zip(given, expectations, strict=False)
            found.append(
                self._against([own if own and own.truth.dtype.kind in "fc" else other for own, other in pairs])
            )
        return min(found, key=lambda one: one.difference is not None)

    def _beside_the_reference(self, fraction: Callable[[Array], float]) -> Comparison:
        arrays = self._arrays_of(self._expected)
        return self._against([Expectation.roughly(array, fraction(array)) for array in arrays])

    def _equals_the_reference(self) -> bool:
        arrays = self._arrays_of(self._expected)
        is_comparable = not (self._expected.random or self._case.settings.has_tolerance)
        return is_comparable and not self._against([Expectation.near(array, EQUAL, 0) for array in arrays]).difference

    def _unmeasured(self, look: Look) -> Agreement | None:
        """Return what can be said of a large model without measuring its rounding, if this look allows that."""
        passed = Agreement(Comparison(), is_unmeasured=True)
        far = FAR.get(self._case.compiler.precision)
        if look in (Look.HASTY, Look.GLANCE) and far and not self._expected.random:
            found = self._beside_the_reference(lambda array: max(far, FAR.get(array.dtype.name, 0)))
            if found.difference:
                return Agreement(_with(found, is_suspicion=True))
            if look is Look.GLANCE:
                return passed
        if look in (Look.ROUGH, Look.GLANCE) and not self._beside_the_reference(lambda _: ROUGHLY).difference:
            return passed
        return None

    def result(self) -> Agreement:
        expected, arithmetic = self._expected, arithmetic_of(self._case.compiler)
        rounds = [MANY_RUNS] if expected.is_small else [FEW_RUNS, MANY_RUNS]
        if expected.is_small and self._case.look in (Look.ROUGH, Look.GLANCE) and self._equals_the_reference():
            return Agreement(Comparison(), is_unmeasured=True)
        if not expected.is_small and not self._case.settings.has_tolerance:
            if unmeasured := self._unmeasured(self._case.look):
                return unmeasured
            if self._case.look in (Look.ROUGH, Look.GLANCE):
                rounds.insert(0, ROUGH_RUNS)
        for runs in rounds:
            measured = expected.measure(arithmetic, runs, asks_all=runs == MANY_RUNS)
            found = self._measured(measured)
            if found.difference and found.difference.kind not in ("structure", "dtype"):
                self._require_repeatable()
            if found.difference is None or found.is_clear:
                break
        if found.difference is None:
            return self._passed(found, measured)
        found = _with(found, reference_is_finite=found.difference.reference_is_finite and measured.is_finite)
        if measured.disputes:
            other_side = self._measured(expected.measure(arithmetic, runs, asks_all=True, follows_dissent=True))
            if not other_side.difference:
                return self._in_dispute(_with(found, is_the_references_too=True), other_side, measured)
        return Agreement(found, [_dispute_text(dispute) for dispute in measured.disputes[:1]])

    def _require_repeatable(self) -> None:
        reason = self._expected.random
        if not reason and "state" not in self._runs[0]:
            reason = self._expected.torch.get("stateful", "")  # compiling may have run it, and we cannot undo that
        if reason:
            raise NoVerdict(f"the model compiles and runs, but its values cannot be compared: {reason}")

    def _passed(self, found: Comparison, measured: Measured) -> Agreement:
        notes = self._line_up.notes + [_dispute_text(dispute) for dispute in measured.disputes[:1]]
        if measured.unchecked and _runs_the_reference(self._case.compiler):
            notes.append(f"nothing but ONNX Runtime itself computed {', '.join(measured.unchecked)}")
        is_coarse = found.resolution > COARSE[measured.precision]
        if self._expected.random:
            if is_coarse or self._expected.torch.get("may_read_garbage"):
                self._require_repeatable()  # the honest runs have drawn other numbers too
            notes.append(f"only one call was compared, and {self._expected.random}")
        if is_coarse and measured.amplifier:
            notes.append(measured.amplifier)
        return Agreement(found, notes, is_coarse=is_coarse)

    def _in_dispute(self, found: Comparison, other_side: Comparison, measured: Measured) -> Agreement:
        """The compiler computes what one of the references does."""
        dissenting = {dispute["dissenting"] for dispute in measured.disputes}
        is_outvoted = all(len(dispute["trusted"]) > 1 for dispute in measured.disputes)
        is_its_own_voice = _runs_the_reference(self._case.compiler) and dissenting == {RUNTIME}
        if not is_outvoted and not is_its_own_voice:
            return self._passed(other_side, measured)  # it is a second vote, against one
        note = f"{_dispute_text(measured.disputes[0])}, and gives what the compiler does"
        return Agreement(found, [note], is_disputed=not (is_outvoted and is_its_own_voice))


def _of_one_call(runs: list[dict[str, Any]], references: list[Expected], case: Case) -> Agreement:
    wanted = references[0].torch.get("structure")
    for run in runs:
        if run.get("structure", wanted) != wanted:
            message = f"wrong structure: {run['structure']}, expected {wanted}"
            return Agreement(Comparison(Difference("structure"), message))
    return _Judgement(runs, references, case).result()


def agreement(runs: list[dict[str, Any]], references: list[Expected], case: Case) -> Agreement:
    """`runs` is what a job in `jobs` returned, and `references` are those that run the model.

    The first call that differs decides. If none does, the one with the coarsest resolution speaks for all.
    """
    count = 1 + len(references[0].later)
    agreed = []
    for index in range(count):
        of_compiler = [[run, *run.get("later", ())][index] for run in runs]
        of_references = [[reference, *reference.later][index] for reference in references]
        found = replace(_of_one_call(of_compiler, of_references, case), call=index + 1)
        if count > 1 and found.comparison.message:
            message = f"in call {found.call} of {count}, {found.comparison.message}"
            found = replace(found, comparison=replace(found.comparison, message=message))
        if found.comparison.difference:
            return found
        agreed.append(found)
    coarsest = max(agreed, key=lambda one: one.comparison.resolution)
    notes = list(dict.fromkeys(note for one in agreed for note in one.notes))
    return replace(coarsest, notes=notes, is_unmeasured=any(one.is_unmeasured for one in agreed), call=1)
