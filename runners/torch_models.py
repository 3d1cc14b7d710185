"""Builds PyTorch models from their files, and moves their tensors between processes."""

from __future__ import annotations

import dataclasses
import inspect
import os
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, Callable, Iterator

import numpy as np
import torch

from nnrepro.runners.interface import plainly
from nnrepro.runners.wire import Raw, named_dtype


class BadModel(Exception):
    """The user's file does not give a usable model."""


class TheirError(Exception):
    """The user's own code raised; the cause is chained."""


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """`value` with `change` applied to each tensor in its tuples, lists, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_tensors(item, change) for item in value)
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [map_tensors(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: map_tensors(getattr(value, f.name), change) for f in dataclasses.fields(value) if f.init}
        return dataclasses.replace(value, **fields)
    return value


@plainly(lambda value: torch.utils._pytree.tree_leaves(value))
def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return found


def nesting(value: Any) -> Any:
    """The tensors of `value` in plain tuples, lists and dicts, with all other leaves dropped."""
    if isinstance(value, torch.Tensor):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        kept = {key: nesting(item) for key, item in value.items() if tensors_in(item)}
        return kept if is_plain(kept) else tuple(kept.values())
    items = [nesting(item) for item in value if tensors_in(item)] if isinstance(value, (tuple, list)) else []
    return items if isinstance(value, list) else tuple(items)


def structure(value: Any) -> str:
    """Such as "(T, (T, T))". Compilers swap lists and tuples freely, so they read the same."""
    if isinstance(value, torch.Tensor):
        return "T"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {structure(item)}" for key, item in value.items()) + "}"
    return "(" + ", ".join(map(structure, value)) + ")"


def is_plain(value: Any) -> bool:
    """Whether `value` holds only tensors, in containers that tracers take: no dict holds another container."""
    if type(value) is dict:
        return all(isinstance(item, torch.Tensor) for item in value.values())
    return all(map(is_plain, value)) if type(value) in (tuple, list) else isinstance(value, torch.Tensor)


class Adapter(torch.nn.Module):
    """Gives any model the shape that compilers take: positional tensors in, only tensors out."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._call = (args, kwargs)

    def bound(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        """The model's own arguments, with these tensors in them."""
        given = iter(tensors)
        return map_tensors(self._call, lambda _: next(given))

    def forward(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self.bound(tensors)
        return nesting(self.model(*args, **kwargs))


def _run_file(path: str, function: str) -> Any:
    folder = os.path.dirname(path)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    name = os.path.splitext(os.path.basename(path))[0]
    module = types.ModuleType(name if name.isidentifier() and name not in sys.modules else "nnrepro_model")
    module.__file__ = path
    sys.modules[module.__name__] = module
    # Unseeded weights then come out the same each time the file is built.
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    try:
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec", dont_inherit=True), vars(module))
        if callable(getattr(module, function, None)):
            return getattr(module, function)()
    except (Exception, SystemExit) as error:
        raise TheirError from error
    raise BadModel(f"{path} has no function {function}(); define it to return (module, inputs), or pass FILE.py:NAME")


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is the positional arguments, a mapping the keyword ones, and anything else the only one."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def _read(path: str, function: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".py":
        built = _run_file(path, function)
        if not (isinstance(built, (tuple, list)) and len(built) in (2, 3) and callable(built[0])):
            raise BadModel(f"{function}() in {path} returned {type(built).__name__}; return (module, inputs)")
        args, kwargs = split_inputs(built[1])
        return built[0], args, {**kwargs, **(built[2] if len(built) == 3 else {})}
    try:
        with open(path, "rb") as file:
            if suffix != ".pt2":
                return torch.jit.load(file, map_location="cpu"), (), {}
            program = torch.export.load(file)
    except Exception as error:
        raise BadModel(f"torch {torch.__version__} cannot load {path}; save it again: {error}") from error
    args, kwargs = program.example_inputs or ((), {})
    return program.module(), args, kwargs


def _input_names(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The arguments that are tensors, as far as they have names."""
    forward = getattr(model, "forward", model)
    if schema := getattr(forward, "schema", None):  # TorchScript
        return [argument.name for argument in schema.arguments[1:]]
    try:
        positional = list(inspect.signature(forward).parameters)
    except (TypeError, ValueError):
        positional = []
    return [name for name, value in (*zip(positional, args), *kwargs.items()) if isinstance(value, torch.Tensor)]


def _from_array(array: Any) -> torch.Tensor:
    if array.dtype.isbuiltin == 2 and hasattr(torch, array.dtype.name):  # bfloat16 and the like
        return torch.from_numpy(np.array(array).view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(np.array(array))


def _given_inputs(declared: list[str], own: list[torch.Tensor], given: dict[str, Any]) -> list[torch.Tensor]:
    names = sorted(given, key=declared.index) if set(given) <= set(declared) else list(given)
    if own and len(own) != len(names):
        raise BadModel(f"the model takes {len(own)} input tensors, not {len(names)}; give one for each, in order")
    return [_from_array(given[name]) for name in names]


def load(
    path: str, function: str = "build", inputs: dict[str, Any] | None = None, adapt: bool = False
) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """The model in a file as a module that takes positional tensors, and those tensors."""
    model, args, kwargs = _read(path, function)
    try:
        tensors = tensors_in((args, kwargs))
    except RecursionError:
        raise BadModel(f"the inputs of {path} nest too deeply, or hold themselves; flatten them") from None
    if inputs is not None:
        tensors = _given_inputs(_input_names(model, args, kwargs), tensors, inputs)
        args = args if args or kwargs else tuple(tensors)
    is_flat = not kwargs and all(isinstance(argument, torch.Tensor) for argument in args)
    if adapt or not is_flat or not isinstance(model, torch.nn.Module):
        model = Adapter(model, args, kwargs)
    return model, tuple(tensor.detach() for tensor in tensors)


def state_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers, and tensors kept as plain attributes."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, child in module.named_modules():
        for name, value in vars(child).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".lstrip("."), value


def unoptimised() -> Any:
    """A context in which TorchScript runs its ops one by one, as written."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).split(".")[1]


def to_array(tensor: torch.Tensor) -> Any:
    """A copy of the tensor's values, in a form that `wire` can send."""
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    try:
        return tensor.resolve_conj().resolve_neg().numpy().copy()
    except TypeError:
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
        return Raw(dtype_name(tensor), tuple(tensor.shape), tensor.view(bits).numpy().copy())


@plainly(lambda tensor: tensor.detach().cpu().numpy().copy())
def to_numpy(tensor: torch.Tensor) -> Any:
    """Like `to_array`, but always a NumPy array, which for bfloat16 needs ml_dtypes."""
    array = to_array(tensor)
    return array.data.view(named_dtype(array.dtype)) if isinstance(array, Raw) else array


def _storage(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()


def pack(tensors: Any) -> dict[str, Any]:
    """Tensors as copies of their storage, so that strides and aliasing survive."""
    storages: dict[str, Any] = {}
    views = []
    for tensor in tensors:
        storage = _storage(tensor)
        key = f"{storage.data_ptr()}:{storage.size()}"
        if key not in storages:
            whole = to_array(torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage))
            storages[key] = (whole.data if isinstance(whole, Raw) else whole).view(np.uint8)
        views.append([key, dtype_name(tensor), list(tensor.shape), list(tensor.stride()), tensor.storage_offset()])
    return {"storages": storages, "views": views}


def unpack(packed: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """Fresh tensors, which a run is free to write to."""
    storages: dict[str, torch.Tensor] = {}
    tensors = []
    for key, name, shape, strides, offset in packed["views"]:
        dtype, data = getattr(torch, name), packed["storages"][key]
        if key not in storages:
            storages[key] = torch.frombuffer(data, dtype=dtype).clone() if data.size else torch.empty(0, dtype=dtype)
        tensors.append(torch.empty(0, dtype=dtype).set_(_storage(storages[key]), offset, shape, strides))
    return tuple(tensors)


def copied(tensors: Any) -> tuple[torch.Tensor, ...]:
    return unpack(pack(tensors))


def plain_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: t for name, t in state_of(module) if t.layout == torch.strided and not t.is_quantized}


def restore_state(module: torch.nn.Module, names: list[str], packed: dict[str, Any]) -> None:
    """Give the module the very numbers that the reference had, whatever this torch would draw."""
    own = plain_state(module)
    for name, value in zip(names, unpack(packed)):
        if name in own and own[name].shape == value.shape and not torch.equal(own[name].cpu(), value):
            own[name].data = value.to(own[name].device)
