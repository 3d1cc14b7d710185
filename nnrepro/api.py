"""`nnrepro.check` and `nnrepro.reduce`, for scripts and notebooks."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
import onnx

from nnrepro.checking import check_model
from nnrepro.errors import InputError
from nnrepro.fragment import Fragment, TorchFragment
from nnrepro.loading import load_file
from nnrepro.models import locate
from nnrepro.reducer.plan import Plan
from nnrepro.reducer.reduction import reduce_model
from nnrepro.reducer.result import Reduction as Reduction
from nnrepro.runners.judge import Judge
from nnrepro.runners.registry import parse_compiler
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings, parse_size
from nnrepro.text import one_line
from nnrepro.verdict import Verdict

if TYPE_CHECKING:
    from collections.abc import Callable

    Model = Callable[..., Any] | onnx.ModelProto | str | os.PathLike[str]

_LOADER = """import pickle
import sys
from pathlib import Path


def build():
    sys.path.extend(entry for entry in {search_path!r} if entry not in sys.path)
    return pickle.loads(Path(__file__).with_name("model.pickle").read_bytes())
"""


def _torch_fragment(model: Any, inputs: Any, folder: Path) -> TorchFragment:
    import torch

    from nnrepro.runners.torch_models import map_tensors, split_inputs, tensors_in, to_numpy

    if isinstance(model, torch.export.ExportedProgram):
        torch.export.save(model, folder / "model.pt2")
        arrays = None if inputs is None else {str(i): to_numpy(t) for i, t in enumerate(tensors_in(inputs))}
        return TorchFragment(folder / "model.pt2", inputs=arrays)
    if not callable(model) or inputs is None:
        raise InputError("give a module with its inputs, an ONNX model, or the path of a model")
    if isinstance(model, torch.jit.ScriptModule):
        torch.jit.save(model, folder / "model.pt")
        names = split_inputs(inputs)[1] or map(str, range(len(tensors_in(inputs))))
        return TorchFragment(
            folder / "model.pt", inputs=dict(zip(names, map(to_numpy, tensors_in(inputs)), strict=True))
        )
    try:
        # By value where the class lives only in the notebook; this pickle is ours, and stays on this machine.
        (folder / "model.pickle").write_bytes(cloudpickle.dumps((model, map_tensors(inputs, torch.Tensor.detach))))
    except Exception as error:
        raise InputError(
            f"the module cannot be sent to a worker ({one_line(error)}); pass a file.py with build()"
        ) from error
    (folder / "model.py").write_text(
        _LOADER.format(search_path=[os.path.abspath(p) for p in sys.path]), encoding="utf-8"
    )
    return TorchFragment(folder / "model.py", is_temporary=True)


@contextlib.contextmanager
def _fragment(model: "Model", inputs: Any) -> Iterator[tuple[Fragment, Settings]]:
    with tempfile.TemporaryDirectory(prefix="nnrepro-") as scratch:
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, path := Path(scratch, "model.onnx"))
            model = path
        if not isinstance(model, str | os.PathLike):
            yield _torch_fragment(model, inputs, Path(scratch)), Settings()
            return
        found = locate(os.fspath(model))
        if inputs is not None and not isinstance(inputs, Mapping):
            raise InputError("with an ONNX model or a file, give the inputs as a dict of arrays")
        arrays = None if inputs is None else {name: np.asarray(array) for name, array in inputs.items()}
        yield load_file(found.path, found.function, arrays), found.settings


def check(
    model: "Model",
    inputs: Any = None,
    *,
    compiler: str,
    python: str | None = None,
    timeout: float | None = None,
    memory: str | int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verdict:
    """One verdict on one model.

    `model` is a module with its `inputs` (a tensor, a tuple of arguments, or a dict of keyword
    arguments), an `onnx.ModelProto`, or anything that the command line takes as MODEL. The other
    arguments are the command line's flags. Raises `InputError` on bad input.
    """
    chosen, settings = parse_compiler(compiler), Settings(timeout, parse_size(memory), rtol, atol)
    with Judge(Workers(python)) as judge, _fragment(model, inputs) as (fragment, defaults):
        return check_model(judge, fragment, chosen, settings.over(defaults))


def reduce(
    model: "Model",
    inputs: Any = None,
    *,
    compiler: str,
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
    chosen, settings = parse_compiler(compiler), Settings(timeout, parse_size(memory), rtol, atol)
    with Judge(Workers(python)) as judge, _fragment(model, inputs) as (fragment, defaults):
        folder = Path(output or Path(tempfile.mkdtemp(prefix="nnrepro-"), "reduced"))
        return reduce_model(fragment, chosen, judge, Plan(folder, settings.over(defaults), budget=budget, jobs=jobs))[0]
