"""Defines `nnrepro.check` and `nnrepro.reduce`, for scripts and notebooks."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
import onnx

from nnrepro.commands.checking import check_model
from nnrepro.commands.models import locate
from nnrepro.commands.varying import check_varied, reduce_varied
from nnrepro.core.arrays import Array
from nnrepro.core.errors import InputError
from nnrepro.core.fragment import TorchFragment
from nnrepro.core.settings import Settings, parse_size
from nnrepro.core.text import one_line
from nnrepro.core.verdict import Verdict
from nnrepro.hosts.inherited import with_inherited
from nnrepro.hosts.registry import parse_compiler
from nnrepro.hosts.workers import Workers
from nnrepro.judge.case import Case
from nnrepro.judge.judge import Judge
from nnrepro.reducer.driver.plan import Plan
from nnrepro.reducer.driver.reduction import reduce_model
from nnrepro.reducer.driver.result import Reduction as Reduction

if TYPE_CHECKING:
    from collections.abc import Callable

    Model = Callable[..., Any] | onnx.ModelProto | str | os.PathLike[str]

_LOADER = """import pickle
import sys
from pathlib import Path

sys.path.extend(entry for entry in {search_path!r} if entry not in sys.path)
MODEL, *CALLS = pickle.loads(Path(__file__).with_name("model.pickle").read_bytes())


def build():
    return MODEL, CALLS[0]
"""
_CALLS = """

def calls():
    return CALLS
"""


def _torch_fragment(model: Any, inputs: Any, calls: Sequence[Any], folder: Path) -> TorchFragment:
    import torch

    from nnrepro.runners.worker.torch_models import map_tensors, split_inputs, tensors_in, to_numpy

    def as_arrays(call: Any) -> dict[str, Array]:
        names = split_inputs(call)[1] or map(str, range(len(tensors_in(call))))
        return dict(zip(names, map(to_numpy, tensors_in(call)), strict=True))

    def detached(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.requires_grad)

    if isinstance(model, torch.export.ExportedProgram):
        torch.export.save(model, folder / "model.pt2")
        arrays = None if inputs is None else as_arrays(tensors_in(inputs))
        later = tuple(as_arrays(tensors_in(call)) for call in calls)
        return TorchFragment(folder / "model.pt2", inputs=arrays, later_inputs=later)
    if not callable(model) or inputs is None:
        raise InputError("give a module with its inputs, an ONNX model, or the path of a model")
    if isinstance(model, torch.jit.ScriptModule):
        torch.jit.save(model, folder / "model.pt")
        return TorchFragment(folder / "model.pt", inputs=as_arrays(inputs), later_inputs=tuple(map(as_arrays, calls)))
    try:
        # By value where the class lives only in the notebook; this pickle is ours, and stays on this machine.
        (folder / "model.pickle").write_bytes(cloudpickle.dumps([model, *map_tensors([inputs, *calls], detached)]))
    except Exception as error:
        message = f"the module cannot be sent to a worker ({one_line(error)}); pass a file.py with build()"
        raise InputError(message) from error
    loader = _LOADER.format(search_path=[os.path.abspath(entry) for entry in sys.path])
    (folder / "model.py").write_text(loader + _CALLS if calls else loader, encoding="utf-8")
    return TorchFragment(folder / "model.py", is_temporary=True)


def _named_arrays(inputs: Any) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise InputError("with an ONNX model or a file, give the inputs as a dict of arrays")
    return {name: np.asarray(array) for name, array in inputs.items()}


@contextlib.contextmanager
def _case(
    model: "Model", inputs: Any, calls: Sequence[Any], backward: bool, compiler: str, settings: Settings
) -> Iterator[Case]:
    """Yield the case to check. A model that is in memory is saved to a file for as long as the case is in use."""
    with tempfile.TemporaryDirectory(prefix="nnrepro-") as scratch:
        if isinstance(model, onnx.ModelProto):
            path = Path(scratch, "model.onnx")
            onnx.save(model, path)
            model = path
        if not isinstance(model, str | os.PathLike):
            fragment = _torch_fragment(model, inputs, calls, Path(scratch))
            yield Case(replace(fragment, backward=backward), with_inherited(parse_compiler(compiler)), settings)
            return
        found = locate(os.fspath(model))
        arrays = None if inputs is None else _named_arrays(inputs)
        loaded = found.load(arrays, calls=[_named_arrays(call) for call in calls], backward=backward)
        yield Case(loaded, found.compiler(compiler), settings.over(found.settings))


def check(
    model: "Model",
    inputs: Any = None,
    *,
    compiler: str,
    calls: Sequence[Any] = (),
    backward: bool = False,
    vary: bool = False,
    python: str | None = None,
    timeout: float | None = None,
    memory: str | int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verdict:
    """Check one model on one compiler, and return the verdict.

    `model` is a module with its `inputs` (a tensor, a tuple of arguments, or a dict of keyword
    arguments), an `onnx.ModelProto`, or anything that the command line takes as MODEL. `calls`
    holds the inputs of each further call, given like `inputs`. The other arguments are the command
    line's flags. Raises `InputError` on bad input.
    """
    settings = Settings(timeout, parse_size(memory), rtol, atol)
    with Judge(Workers(python)) as judge, _case(model, inputs, calls, backward, compiler, settings) as case:
        verdict = check_model(judge, case)
        if vary:
            verdict, report = check_varied(judge, case, verdict, case.fragment.path.stem)
            if report:
                verdict = replace(verdict, message="; ".join(filter(None, [verdict.message, *report.lines()])))
        return verdict


def reduce(
    model: "Model",
    inputs: Any = None,
    *,
    compiler: str,
    calls: Sequence[Any] = (),
    backward: bool = False,
    vary: bool = False,
    output: str | os.PathLike[str] | None = None,
    python: str | None = None,
    timeout: float | None = None,
    memory: str | int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    budget: float | None = None,
    jobs: int = 1,
) -> Reduction:
    """Shrink a failing model, given as for `check`, into the folder `output` (by default a new temporary one).

    Raises `NothingToReduce` if the model does not fail, and `InputError` on bad input.
    """
    settings = Settings(timeout, parse_size(memory), rtol, atol)
    with Judge(Workers(python)) as judge, _case(model, inputs, calls, backward, compiler, settings) as case:
        folder = Path(output or Path(tempfile.mkdtemp(prefix="nnrepro-"), "reduced"))
        plan = Plan(folder, budget=budget, jobs=jobs)
        if vary:
            return reduce_varied(case, judge, plan, lambda note: None)[0]
        return reduce_model(case, judge, plan)[0]
