"""Runs a PyTorch model once and writes down its calls, in-place ones included."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nnrepro.reducer.edits import pruned
from nnrepro.reducer.graph import Graph, Node, Source
from nnrepro.reducer.torch import layers
from nnrepro.reducer.torch.calls import Call, Ref, Unprintable, literal, map_leaves, memory_order, with_call
from nnrepro.reducer.torch.spelling import Speller, name_of, without_defaults
from nnrepro.runners import torch_models
from nnrepro.runners.torch_models import Adapter, copied, map_tensors, nesting, tensors_in, to_numpy, unoptimised

_NOT_THE_USERS = (os.path.dirname(torch.__file__), os.path.dirname(__file__), torch_models.__file__, "<")
_MAKES_CONSTANTS = {"torch.tensor", "torch.as_tensor", "torch.asarray", "Tensor.new_tensor"}


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]


def _source(tensor: torch.Tensor, is_input: bool) -> Source:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise Unprintable("a sparse or quantised tensor")
    return Source(to_numpy(tensor), is_input, order=memory_order(tensor))


class Recorder:
    def __init__(self, spell_publicly: bool) -> None:
        self.nodes: list[Node] = []
        self.sources: dict[str, Source] = {}
        self.parameters: set[str] = set()
        self.modules: list[str] = []
        self.paused = False
        self._speller = Speller() if spell_publicly else None
        self._names: dict[int, str] = {}
        self._alive: list[torch.Tensor] = []  # so that no id is used twice

    def bind(self, tensor: torch.Tensor) -> str:
        self._alive.append(tensor)
        name = self._names[id(tensor)] = f"v{len(self._alive)}"
        return name

    def name(self, tensor: torch.Tensor) -> str:
        """A tensor that no recorded call made is a constant."""
        if id(tensor) not in self._names:
            name = self.bind(tensor)
            self.sources[name] = _source(tensor, is_input=False)
            if isinstance(tensor, nn.Parameter):
                self.parameters.add(name)
        return self._names[id(tensor)]

    def _origin(self) -> str:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS) and frame.f_code.co_name != "_run_model":
            frame = frame.f_back
        is_users = frame and frame.f_code.co_name != "_run_model"
        line = [f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"] if is_users else []
        return ", ".join(self.modules[-1:] + line)

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def add(
        self, call: Call, run: Callable[[], Any], written: list[torch.Tensor] | None = None, results: int | None = None
    ) -> Any:
        """Run a call whose arguments are still tensors, and record it. `results` limits how many it returns."""
        operands: list[torch.Tensor] = []

        def refer(_: object, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return literal(leaf)
            operands.append(leaf)
            return Ref(len(operands) - 1)

        call = call.mapped(refer)
        inputs = tuple(map(self.name, operands))
        versions = [operand._version for operand in operands]
        result = run()
        if written is None:
            written = [
                operand for operand, version in zip(operands, versions, strict=True) if operand._version != version
            ]
            # A version is shared by all views of one memory; the one written to comes first, or is `out`.
            written = tensors_in(result if "out" in call.kwargs else written[:1]) + written[1:] * (
                "out" not in call.kwargs
            )
        writes = tuple(position for position, operand in enumerate(operands) if any(operand is w for w in written))
        shown = result[0] if results == 1 and isinstance(result, tuple) else result
        made = tensors_in(shown)
        if all(any(tensor is w for w in written) for tensor in made):
            made = []
        if made or writes:
            shared = (p for p, operand in enumerate(operands) if any(_memory(operand) == _memory(t) for t in made))
            numbers = iter(range(len(made)))
            shape = (
                map_leaves(shown, lambda _, leaf: Ref(next(numbers)) if isinstance(leaf, torch.Tensor) else None)
                if made
                else None
            )
            view_of = next(shared, None)
            node = Node(
                len(self.nodes), "", inputs, tuple(map(self.bind, made)), None, 1, 0, self._origin(), writes, view_of
            )
            self.nodes.append(with_call(node, replace(call, result=shape)))
        return result

    def add_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        formals = op._schema.arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        written = tensors_in([given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write])
        spelling, results = (f"torch.ops.{op}", args, without_defaults(op, kwargs)), None
        if self._speller and (public := self._speller.public(op, args, kwargs)):
            spelling, results = public
        return self.add(Call(*spelling), lambda: op(*args, **kwargs), written, results)


class _Ops(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op imports all of Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._recorder.pause():
            if func is torch.ops.aten.lift_fresh.default:
                return args[0]
            return self._recorder.add_op(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if recorder.paused:
            return func(*args, **kwargs)
        with recorder.pause():
            if isinstance(func, torch._ops.OpOverload):
                return recorder.add_op(func, args, kwargs)
            target = name_of(func)
            if target in _MAKES_CONSTANTS and not tensors_in(args[-1:]):
                return func(*args, **kwargs)
            call = Call(target or "", args, without_defaults(func, kwargs))
            try:
                call.mapped(lambda _, leaf: isinstance(leaf, torch.Tensor) or literal(leaf))
            except Unprintable:
                target = None
            if target:
                return recorder.add(call, lambda: func(*args, **kwargs))
            with _Ops(recorder):  # what has no name is recorded by what it does
                return func(*args, **kwargs)


@contextlib.contextmanager
def _watching_modules(recorder: Recorder, model: nn.Module, keep_layers: bool) -> Iterator[None]:
    def forward(
        label: str, module: nn.Module, original: Callable[..., Any], layer: Call | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder.modules.append(label)
        try:
            if layer is None or recorder.paused:
                return original(*args, **kwargs)
            with recorder.pause():
                call = replace(layer, args=args, kwargs=kwargs, state=layers.state_of(module))  # type: ignore[arg-type]
                return recorder.add(call, lambda: original(*args, **kwargs))
        finally:
            recorder.modules.pop()

    root = model.model if isinstance(model, Adapter) and isinstance(model.model, nn.Module) else model
    with contextlib.ExitStack() as stack:
        for path, module in root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule) and "forward" not in vars(module):
                label = f"{path} ({type(module).__name__})" if path else type(module).__name__
                layer = layers.describe(module) if keep_layers else None
                vars(module)["forward"] = functools.partial(forward, label, module, module.forward, layer)
                stack.callback(vars(module).pop, "forward")
        yield


def _run_model(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    """The search for a call's source line stops at this frame."""
    return model(*inputs)


def record(
    model: nn.Module, examples: tuple[torch.Tensor, ...], level: str, spell_publicly: bool = True
) -> tuple[Graph, set[str]]:
    """The model's graph, and which of its constants are parameters.

    `level` is "layers" or "functions" for the calls as they were typed, "ops" for ATen ops as the
    dispatcher first sees them, or "core" for those that `make_fx` sees.
    """
    recorder, inputs = Recorder(spell_publicly), copied(examples)
    for tensor in inputs:
        recorder.sources[recorder.bind(tensor)] = _source(tensor, is_input=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(unoptimised())
        stack.enter_context(_watching_modules(recorder, model, keep_layers=level == "layers"))
        if level == "ops":
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        stack.enter_context(_Functions(recorder) if level in ("layers", "functions") else _Ops(recorder))
        result = _run_model(model, inputs)
    outputs = map_tensors(nesting(result), recorder.name)
    names = tuple(map(recorder.name, tensors_in(nesting(result))))
    is_flat = outputs == names or names == (outputs,)
    graph = Graph(tuple(recorder.nodes), recorder.sources, names, None if is_flat else outputs)
    return pruned(graph), recorder.parameters
