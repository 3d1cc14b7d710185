"""From a model's file to a fragment."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from nnrepro.compare import Array
from nnrepro.errors import InputError
from nnrepro.external_data import loadable_path
from nnrepro.files import require_content
from nnrepro.fragment import Fragment, OnnxFragment, TorchFragment
from nnrepro.input_files import read_inputs
from nnrepro.onnx_files import fed_inputs, read_model
from nnrepro.onnx_inputs import checked_inputs, generated_inputs, require_generable
from nnrepro.onnx_limits import require_within_limits
from nnrepro.torch_files import require_model_archive

KINDS = {".onnx": "onnx", ".onnxtxt": "onnx", ".py": "torch", ".pt2": "torch"}
KINDS |= dict.fromkeys((".pt", ".pth", ".ts", ".torchscript", ".ckpt"), "torch")


def _inputs_beside(path: Path) -> Path | None:
    is_entry = path.stem == "model" and path.with_name("entry.toml").exists()
    paths = path.with_suffix(".npz"), path.with_suffix(".NPZ"), *[path.with_name("inputs.npz")] * is_entry
    return next((found for found in paths if found.is_file()), None)


def load_file(
    path: Path,
    function: str | None = None,
    inputs: Path | Sequence[str] | dict[str, Array] | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    seed: int | None = None,
    default_seed: int = 0,
    tell: Callable[[str], None] = lambda note: None,
) -> Fragment:
    """`inputs` are a file, the `--inputs` flags, or arrays.

    With no `inputs`, `shapes` or `seed`, those that lie beside the model are used. `tell` hears of such choices.
    """
    suffix = path.suffix.lower()
    require_content(path)
    if suffix not in KINDS:
        raise InputError(f"{path} is no kind of model that nnrepro reads; give .onnx, .onnxtxt, .py, .pt or .pt2")
    if inputs and shapes:
        raise InputError("--inputs already decides the shapes; drop --shape")
    if not 0 <= (seed or default_seed) < 1 << 32:
        raise InputError("--seed must be from 0 to 4294967295")
    if KINDS[suffix] == "torch" and suffix != ".py":
        require_model_archive(path)
    model = read_model(path) if KINDS[suffix] == "onnx" else None
    if model is not None:
        require_within_limits(path, model)
    has_own_inputs = suffix in (".py", ".pt2")
    if not (inputs or shapes or has_own_inputs) and seed is None and (inputs := _inputs_beside(path)):
        tell(f"using the inputs in {inputs}")
    seed = default_seed if seed is None else seed
    arrays, source = inputs if isinstance(inputs, dict) else None, "inputs"
    if inputs and not isinstance(inputs, dict):
        flags = [str(inputs)] if isinstance(inputs, Path) else inputs
        wanted = None if model is None else [value.name for value in fed_inputs(model)]
        arrays, source = read_inputs(flags, wanted, tell), ", ".join(flags)
    if model is not None:
        fed = (
            generated_inputs(model, shapes or {}, seed, tell)
            if arrays is None
            else checked_inputs(model, arrays, source)
        )
        return OnnxFragment(loadable_path(path, model, tell), model, fed)
    if shapes:
        require_generable(shapes)
        rng = np.random.RandomState(seed)
        arrays = {name: np.asarray(rng.random_sample(shape), np.float32) for name, shape in shapes.items()}
    if arrays is None and not has_own_inputs:
        raise InputError(f"{path} does not hold its inputs; pass --shape 1x3x224x224 for each, or --inputs FILE")
    return TorchFragment(path, function or "build", arrays)
