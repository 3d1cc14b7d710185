"""Builds PyTorch models from their files, and moves their tensors between processes."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
import os
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from nnrepro.runners.interface import plainly
from nnrepro.runners.worker import torch_settings
from nnrepro.runners.worker.torch_modes import Mode
from nnrepro.runners.worker.wire import Raw, named_dtype


class BadModel(Exception):
    """The user's file does not give a usable model."""


class TheirError(Exception):
    """The user's own code raised; the cause is chained."""


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], other: Callable[[Any], Any] | None = None) -> Any:
    """`value` with `change` applied to each tensor in its tuples, lists, mappings and dataclasses.

    `other` is applied to all other leaves.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change, other) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_tensors(item, change, other) for item in value)
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [map_tensors(item, change, other) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_tensors(getattr(value, name), change, other) for name in names})
    return value if other is None else other(value)


@plainly(lambda value: torch.utils._pytree.tree_leaves(value))
def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return found


def is_object(value: Any) -> bool:
    """Whether `value` keeps data in its attributes, as a KV cache does. Code and modules do not count."""
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, (types.ModuleType, enum.Enum)))


def _parts(value: Any) -> Any:
    """Return what an object holds, such as the tensors of a KV cache. Code and modules hold no results."""
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (Mapping, tuple, list)):
        return value
    return tuple(vars(value).values()) if is_object(value) else ()


def nesting(value: Any, above: tuple[Any, ...] = ()) -> Any:
    """Return the tensors of `value` in plain tuples, lists and dicts, with all other leaves dropped."""
    if isinstance(value, torch.Tensor):
        return value
    if any(value is holder for holder in above):
        return ()
    parts = _parts(value)
    pairs = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    inner = {key: nesting(item, (*above, value)) for key, item in pairs}
    kept = {key: item for key, item in inner.items() if isinstance(item, torch.Tensor) or len(item)}
    if isinstance(parts, Mapping) and is_plain(kept):
        return kept
    return list(kept.values()) if isinstance(parts, list) else tuple(kept.values())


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


def _reachable(value: Any, found: dict[int, Any]) -> dict[int, Any]:
    """Add `value` and all that it holds to `found`, each under its identity."""
    if id(value) not in found:
        found[id(value)] = value
        parts = () if isinstance(value, torch.Tensor) else _parts(value)
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            _reachable(part, found)
    return found


def _fresh(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Copy an object, with `change` applied to its tensors. Whatever code it refers to is shared."""
    if not is_object(value):
        return value
    inside = _reachable(value, {})
    made = {key: change(part) for key, part in inside.items() if isinstance(part, torch.Tensor)}
    shared = {key: part for key, part in inside.items() if callable(part) or isinstance(part, types.ModuleType)}
    try:
        return copy.deepcopy(value, {**shared, **made})
    except Exception as error:
        if not made:
            return value
        kind = type(value).__name__
        raise BadModel(f"an input of type {kind} holds tensors but cannot be copied ({error}); pass those") from None


class Call:
    """The arguments of one call. They are a pattern: each use gets its own containers, objects and tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.others: list[Any] = []
        """These are the leaves that are no tensors: scalars, callables and objects."""
        map_tensors((args, kwargs), lambda tensor: tensor, self.others.append)
        self.has_objects = any(map(is_object, self.others))
        self.is_flat = not kwargs and all(isinstance(argument, torch.Tensor) for argument in args)
        self.tensors: list[torch.Tensor] = []
        self._mapped(self.tensors.append)

    def _mapped(self, change: Callable[[torch.Tensor], Any]) -> Any:
        other = (lambda leaf: _fresh(leaf, change)) if self.has_objects else None
        return map_tensors((self.args, self.kwargs), change, other)

    def bound(self, tensors: Any) -> Any:
        """Return the positional and the keyword arguments, with these tensors in them."""
        given = iter(tensors)
        return self._mapped(lambda _: next(given))

    def with_tensors(self, tensors: Any) -> Call:
        return Call(*self.bound(tensors))

    def results(self, returned: Any, arguments: Any, tensors: Any) -> Any:
        """Return the tensors that a call returned, and beside them the new ones that it left in its objects."""
        outputs = nesting(returned)
        if not self.has_objects:
            return outputs
        known = {id(tensor) for tensor in (*tensors, *tensors_in(outputs))}
        left = [tensor for tensor in tensors_in(nesting(arguments)) if id(tensor) not in known]
        return (outputs, left) if left else outputs


class Adapter(torch.nn.Module):
    """Gives any model the shape that compilers take: positional tensors in, only tensors out."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._call = Call(args, kwargs)

    def bound(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        """The model's own arguments, with these tensors in them."""
        return self._call.bound(tensors)

    def forward(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self._call.bound(tensors)
        return self._call.results(self.model(*args, **kwargs), (args, kwargs), tensors)


class Built(NamedTuple):
    """What a model's file gives."""

    model: Any
    """It is a module, or any other callable."""
    calls: list[Call]
    mode: Mode
    """The file leaves PyTorch in this mode."""
    program: Any = None
    """This is the exported program, if the file is a `.pt2`."""

    def module(self, adapt: bool = False) -> torch.nn.Module:
        """Return the model as a module that takes the first call's tensors."""
        first = self.calls[0]
        if adapt or not first.is_flat or not isinstance(self.model, torch.nn.Module):
            return Adapter(self.model, first.args, first.kwargs)
        return self.model


def _run_file(path: str, function: str) -> tuple[Any, Any]:
    """Return what the function gives, and what the file's function for its calls gives, if it has one."""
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
            built = getattr(module, function)()
            calls: Any = getattr(module, "calls" if function == "build" else f"{function}_calls", None)
            listed = calls() if callable(calls) else None
            return built, list(listed) if isinstance(listed, Iterator) else listed
    except (Exception, SystemExit) as error:
        raise TheirError from error
    raise BadModel(f"{path} has no function {function}(); define it to return (module, inputs), or pass FILE.py:NAME")


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is the positional arguments, a mapping the keyword ones, and anything else the only one."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def _as_call(inputs: Any, keywords: Any = ()) -> Call:
    args, kwargs = split_inputs(inputs)
    return Call(args, {**kwargs, **dict(keywords)})


def _read_source(path: str, function: str) -> Built:
    with Mode(grad=True).entered():
        built, listed = _run_file(path, function)
        mode = Mode.now()
    if not (isinstance(built, (tuple, list)) and len(built) in (2, 3) and callable(built[0])):
        raise BadModel(f"{function}() in {path} returned {type(built).__name__}; return (module, inputs)")
    if listed is None:
        return Built(built[0], [_as_call(*built[1:])], mode)
    if not (isinstance(listed, (tuple, list)) and listed):
        raise BadModel(f"calls() in {path} returned no list of calls; return a list with the inputs of each")
    if len(built) == 2:
        return Built(built[0], [_as_call(inputs) for inputs in listed], mode)
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], Mapping) for pair in listed):
        raise BadModel(f"{function}() in {path} gives args and kwargs, so calls() has to give (args, kwargs) for each")
    return Built(built[0], [_as_call(*pair) for pair in listed], mode)


def _read_archive(path: str) -> Built:
    try:
        with open(path, "rb") as file:
            if not path.lower().endswith(".pt2"):
                return Built(torch.jit.load(file, map_location="cpu"), [Call((), {})], Mode(grad=True))
            program = torch.export.load(file)
    except Exception as error:
        raise BadModel(f"torch {torch.__version__} cannot load {path}; save it again: {error}") from error
    return Built(program.module(), [Call(*(program.example_inputs or ((), {})))], Mode(grad=True), program)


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


def from_array(array: Any) -> torch.Tensor:
    if array.dtype.isbuiltin == 2 and hasattr(torch, array.dtype.name):  # bfloat16 and the like
        return torch.from_numpy(np.array(array).view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(np.array(array))


def _with_arrays(model: Any, call: Call, arrays: dict[str, Any]) -> Call:
    """Return the call with these arrays in place of its tensors."""
    declared = _input_names(model, call.args, call.kwargs)
    names = sorted(arrays, key=declared.index) if set(arrays) <= set(declared) else list(arrays)
    tensors = [from_array(arrays[name]) for name in names]
    if not (call.args or call.kwargs):
        return Call(tuple(tensors), {})
    if len(call.tensors) != len(tensors):
        counts = f"{len(call.tensors)} input tensors, not {len(tensors)}"
        raise BadModel(f"the model takes {counts}; give one for each, in order")
    for own, tensor in zip(call.tensors, tensors):
        tensor.requires_grad_(own.requires_grad and tensor.is_floating_point())
    return call.with_tensors(tensors)


def read(
    path: str, function: str = "build", inputs: dict[str, Any] | None = None, later_inputs: Any = (), settings: Any = ()
) -> Built:
    """Build the model in a file. `inputs` replace the first call's tensors, and each of `later_inputs` adds a call."""
    torch_settings.apply(dict(settings))
    try:
        built = _read_source(path, function) if path.lower().endswith(".py") else _read_archive(path)
    except RecursionError:
        raise BadModel(f"the inputs of {path} nest too deeply, or hold themselves; flatten them") from None
    first, *later = built.calls
    if inputs is not None:
        first = _with_arrays(built.model, first, inputs)
    later += [_with_arrays(built.model, first, arrays) for arrays in later_inputs]
    autocast = dict(settings).get(torch_settings.AUTOCAST, built.mode.autocast)
    return built._replace(calls=[first, *later], mode=built.mode._replace(autocast=autocast))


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


def undo_writes(module: torch.nn.Module, given: dict[str, Any]) -> None:
    """Put back the buffers that a call writes to, so that the next call starts as the first did."""
    if not given["written"]:
        return
    before, now = dict(zip(given["names"], unpack(given["state"]))), plain_state(module)
    for name in given["written"]:
        if (now[name].shape, now[name].dtype) == (before[name].shape, before[name].dtype):
            now[name].detach().copy_(before[name])
        else:  # the model has replaced the tensor, as a growing cache does
            owner, _, attribute = name.rpartition(".")
            setattr(dict(module.named_modules())[owner], attribute, before[name].to(now[name].device))
