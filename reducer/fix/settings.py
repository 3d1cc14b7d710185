"""Cures that leave the model as it is, and change the compiler's options."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nnrepro.core.verdict import Verdict
from nnrepro.hosts.flags import FLAG
from nnrepro.hosts.registry import Compiler
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.reducer.blame.search import blame
from nnrepro.runners.interface import QUANTISED

Options = dict[str, Any]
BLAME_SECONDS = 30.0
PRECISIONS = ("int8", "w8a16", "w16a16", "fp16", "fp32")
"""Values of a runner's option `precision`, from the cheapest on."""


def blamed_options(judge: Judge, case: Case, failure: Verdict, seconds: float) -> Iterator[Options]:
    """Yield the options that switch off what `blame` finds at fault, if the runner has options for that."""
    compiler = case.compiler
    passes = compiler.runner.passes
    if seconds <= 0 or not passes or not (passes.off_flag or any(level.options for level in passes.levels)):
        return
    trial = blame(lambda one, name: judge.check(one), case, failure, seconds, is_quick=True).trial
    if trial and trial.off and passes.off_flag:
        yield {FLAG + passes.off_flag: [*compiler.flags.get(passes.off_flag, ()), *trial.off]}
    yield from (dict(level.options) for level in passes.levels if trial and level.name == trial.level and level.options)


def on_the_host(compiler: Compiler, ops: Iterable[str]) -> Iterator[Options]:
    """Yield the options that leave one more of these op types to the CPU, if the runner can do that."""
    if flag := compiler.runner.host_flag:
        already = compiler.flags.get(flag, ())
        yield from ({FLAG + flag: [*already, op]} for op in dict.fromkeys(ops) if op not in already)


def has_finer_tensors(compiler: Compiler) -> bool:
    return bool(compiler.runner.finer_flag) and compiler.precision == QUANTISED


def with_finer(compiler: Compiler, tensors: Sequence[str]) -> Options:
    """Return the option that keeps these tensors in a higher precision, and those that the user has named."""
    flag = compiler.runner.finer_flag
    return {FLAG + flag: list(dict.fromkeys([*compiler.flags.get(flag, ()), *tensors]))}


def higher_precisions(compiler: Compiler) -> Iterator[Options]:
    own = compiler.named_options.get("precision")
    if own in PRECISIONS:
        offered = compiler.runner.options["precision"]
        yield from ({"precision": one} for one in PRECISIONS[PRECISIONS.index(own) + 1 :] if one in offered)
