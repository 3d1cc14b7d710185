"""From a model's file to a fragment."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from nnrepro.compare import Array
from nnrepro.errors import InputError
from nnrepro.files import read_npz, require_content
from nnrepro.fragment import Fragment, OnnxFragment, TorchFragment
from nnrepro.onnx_files import read_model
from nnrepro.onnx_inputs import checked_inputs, generated_inputs
from nnrepro.torch_files import require_model_archive

KINDS = {".onnx": "onnx", ".onnxtxt": "onnx", ".py": "torch", ".pt2": "torch"}
KINDS |= dict.fromkeys((".pt", ".pth", ".ts", ".torchscript", ".ckpt"), "torch")


def _inputs_beside(path: Path) -> Path | None:
    is_entry = path.stem == "model" and path.with_name("entry.toml").exists()
    return next(
        (found for found in (path.with_suffix(".npz"), *[path.with_name("inputs.npz")] * is_entry) if found.is_file()),
        None,
    )


def load_file(
    path: Path,
    function: str | None = None,
    inputs: Path | dict[str, Array] | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    seed: int | None = None,
    default_seed: int = 0,
    tell: Callable[[str], None] = lambda note: None,
) -> Fragment:
    """With no `inputs`, `shapes` or `seed`, inputs that lie beside the model are used. `tell` hears of such choices."""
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
    has_own_inputs = suffix in (".py", ".pt2")
    if not (inputs or shapes or has_own_inputs) and seed is None and (inputs := _inputs_beside(path)):
        tell(f"using the inputs in {inputs}")
    seed = default_seed if seed is None else seed
    arrays, source = (read_npz(inputs), str(inputs)) if isinstance(inputs, Path) else (inputs, "inputs")
    if model is not None:
        if arrays is not None:
            return OnnxFragment(path, model, checked_inputs(model, arrays, source))
        return OnnxFragment(path, model, generated_inputs(model, shapes or {}, seed, tell))
    if shapes:
        rng = np.random.RandomState(seed)
        arrays = {name: np.asarray(rng.random_sample(shape), np.float32) for name, shape in shapes.items()}
    if arrays is None and not has_own_inputs:
        raise InputError(f"{path} does not hold its inputs; pass --shape 1x3x224x224 for each, or --inputs FILE.npz")
    return TorchFragment(path, function or "build", arrays)
