"""The jobs that say what a PyTorch model should compute: eager runs, in nnrepro's own environment."""

import contextlib
import os
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nnrepro.runners import nudge, torch_models
from nnrepro.runners.interface import QUANTISED, NotApplicable
from nnrepro.runners.quantising import Quantiser, overwrite
from nnrepro.runners.torch_models import BadModel, dtype_name, tensors_in, to_array, to_numpy, unoptimised


class _Watcher(TorchDispatchMode):
    """Notes the dtypes in use, and the ops that draw random numbers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[str] = set()
        self.random: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op imports all of Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            self.random.add(func.overloadpacket.__name__)
        self.dtypes.update(dtype_name(tensor) for tensor in tensors_in(result))
        return result


def prepare() -> None:
    pass


def refuse_training_mode(module: torch.nn.Module) -> None:
    for name, layer in module.named_modules():
        kind = getattr(layer, "original_name", type(layer).__name__)
        depends_on_mode = kind.startswith(("Dropout", "AlphaDropout", "BatchNorm", "SyncBatchNorm", "RReLU"))
        if depends_on_mode and getattr(layer, "training", False):
            raise BadModel(f"{name or 'the model'} ({kind}) is in training mode; call .eval() on the model")


def _load(model: dict[str, Any], cwd: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    os.chdir(cwd)
    module, inputs = torch_models.load(**model)
    refuse_training_mode(module)
    return module, inputs


def _call(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    with torch.no_grad(), unoptimised():
        return module(*inputs)


def _arrays(outputs: Any, inputs: tuple[torch.Tensor, ...]) -> dict[str, Any]:
    return {"outputs": [to_array(t) for t in tensors_in(outputs)], "inputs": [to_array(t) for t in inputs]}


def run(model: dict[str, Any], cwd: str) -> dict[str, Any]:
    """The outputs, the inputs afterwards, and under `given` all that a compiler needs for the same run."""
    module, examples = _load(model, cwd)
    state = torch_models.plain_state(module)
    given: dict[str, Any] = {
        "names": list(state),
        "state": torch_models.pack(state.values()),
        "inputs": torch_models.pack(examples),
    }
    inputs = torch_models.unpack(given["inputs"])
    with _Watcher() as watcher:
        outputs = _call(module, inputs)
    result = _arrays(outputs, inputs)
    before = [to_numpy(tensor) for tensor in examples]
    mutated = [i for i, tensor in enumerate(inputs) if to_numpy(tensor).tobytes() != before[i].tobytes()]
    if not result["outputs"] and not mutated:
        raise NotApplicable("the model returns no tensor, so there is nothing to compare")
    first = [to_numpy(tensor).tobytes() for tensor in tensors_in(outputs)]
    second = [to_numpy(tensor).tobytes() for tensor in tensors_in(_call(module, torch_models.copied(examples)))]
    unstable = "its output changes from one call to the next" if first != second else ""
    return {
        **result,
        "structure": torch_models.structure(torch_models.nesting(outputs)),
        "before": before,
        "mutated": mutated,
        "precision": nudge.coarsest(watcher.dtypes),
        "random": f"it draws random numbers in {', '.join(sorted(watcher.random))}" if watcher.random else unstable,
        "given": {**given, "adapt": not torch_models.is_plain(outputs)},
    }


def _nudge(tensor: torch.Tensor, precision: str, rng: np.random.Generator) -> None:
    array = to_numpy(tensor)
    if nudge.can_nudge(array):
        overwrite(tensor, nudge.nudged(array, precision, rng))


def probe(model: dict[str, Any], cwd: str, given: dict[str, Any], precision: str, seeds: list[int]) -> list[Any]:
    """One run for each seed with inputs and weights nudged; with seed 0, a run in float64 as well."""
    module, _ = _load(model, cwd)
    quantiser, results = Quantiser(), []

    def moved_run(rng: np.random.Generator | None) -> dict[str, Any]:
        torch_models.restore_state(module, given["names"], given["state"])
        inputs, weights = torch_models.unpack(given["inputs"]), torch_models.plain_state(module).values()
        if precision == QUANTISED:
            return _arrays(quantiser.run(lambda: _call(module, inputs), [*inputs, *weights], rng), inputs)
        assert rng
        for tensor in (*inputs, *(weight for weight in weights if weight.numel() >= nudge.SMALLEST_WEIGHT)):
            _nudge(tensor, precision, rng)
        return _arrays(_call(module, inputs), inputs)

    if precision == QUANTISED:
        moved_run(None)
    for seed in seeds:
        with contextlib.suppress(Exception):  # a nudge that makes the model invalid shows nothing
            results.append(moved_run(np.random.default_rng(seed)))
    if 0 in seeds:
        torch_models.restore_state(module, given["names"], given["state"])
        inputs = tuple(t.double() if t.is_floating_point() else t for t in torch_models.unpack(given["inputs"]))
        with contextlib.suppress(Exception):  # many models do not run in float64
            results.append(_arrays(_call(module.double(), inputs), inputs))
    return results
