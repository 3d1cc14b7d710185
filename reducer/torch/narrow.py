"""The last resort, for a bug that no capture keeps: the smallest submodule that shows it."""

import ast
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nnrepro.compare import Array
from nnrepro.files import write_npz
from nnrepro.formatting import formatted
from nnrepro.fragment import TorchFragment
from nnrepro.reducer.torch.calls import Unprintable, literal, map_leaves
from nnrepro.reducer.torch.capture import quietly
from nnrepro.reducer.torch.printer import plain_array
from nnrepro.reducer.torch.record import record
from nnrepro.reducer.torch.statements import called, expression
from nnrepro.runners import torch_models
from nnrepro.torch_files import IMPORT_ORIGINAL

_TEMPLATE = '''"""A submodule of another model, with the inputs that it got there. It needs that model's file."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import torch

ORIGINAL = Path(__file__).parent / {original!r}
DATA = np.load(Path(__file__).with_name("inputs.npz"))


{importer}

def build():
    model = getattr(import_original(ORIGINAL), {function!r})()[0]
    return {submodule}, {args}, {kwargs}
'''


@dataclass(frozen=True)
class Submodule:
    path: str
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def label(self) -> str:
        kind = type(self.module).__name__
        return f"{self.path} ({kind})" if self.path else kind

    def ops(self) -> int:
        tensors = tuple(torch_models.tensors_in((self.args, self.kwargs)))
        for level in ("layers", "core"):
            with contextlib.suppress(Exception), quietly():
                return record(torch_models.Adapter(self.module, self.args, self.kwargs), tensors, level)[0].ops
        return 0

    def save(self, original: Path, function: str, folder: Path) -> Path:
        arrays: dict[str, Array] = {}

        def spelled(_: object, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return literal(leaf)
            arrays[name := f"x{len(arrays)}"] = plain_array(torch_models.to_numpy(leaf))
            loaded = called("torch.from_numpy", ast.Subscript(ast.Name("DATA"), ast.Constant(name)))
            return called(ast.Attribute(loaded, "to"), leaf.dtype)

        args, kwargs = (ast.unparse(expression(map_leaves(part, spelled))) for part in (self.args, self.kwargs))
        submodule = f"model.get_submodule({self.path!r})" if self.path else "model"
        code = _TEMPLATE.format(
            importer=IMPORT_ORIGINAL,
            original=str(original),
            function=function,
            submodule=submodule,
            args=args,
            kwargs=kwargs,
        )
        (folder / "model.py").write_text(formatted(code), encoding="utf-8")
        write_npz(folder / "inputs.npz", arrays)
        return folder / "model.py"


def _calls(fragment: TorchFragment) -> list[Submodule]:
    """Each submodule's first call, the model's own included."""
    with quietly():
        adapter, inputs = torch_models.load(**fragment.to_wire(), adapt=True)
        model: Any = adapter.model
        found = {"": Submodule("", model, *adapter.bound(torch_models.copied(inputs)))}  # type: ignore[operator]

        def note(path: str) -> Callable[..., None]:
            def hook(module: Any, args: Any, kwargs: Any) -> None:
                found.setdefault(path, Submodule(path, module, *torch_models.map_tensors((args, kwargs), torch.clone)))

            return hook

        with contextlib.ExitStack() as hooks, torch.no_grad():
            for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(note(path), with_kwargs=True))
            adapter(*inputs)
    return list(found.values())


def narrow(
    fragment: TorchFragment, scratch: Path, fails: Callable[[str, TorchFragment], bool]
) -> tuple[Submodule, Submodule]:
    """The whole model, and the submodule at the end of a descent in which each one fails."""
    whole, *calls = _calls(fragment)
    current = whole
    # In order of first call, a module comes before its own submodules.
    passed: list[str] = []
    for call in calls:
        is_inside = not current.path or call.path.startswith(current.path + ".")
        if is_inside and not call.path.startswith(tuple(passed)):
            with contextlib.suppress(Unprintable):
                if fails(call.path, TorchFragment(call.save(fragment.path.absolute(), fragment.function, scratch))):
                    current = call
                else:
                    passed.append(call.path + ".")
    return whole, current
