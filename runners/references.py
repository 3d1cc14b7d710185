"""Asks the references what a model should compute. They never run under `--python`."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from nnrepro.compare import Array, coarsest
from nnrepro.fragment import OnnxFragment, TorchFragment
from nnrepro.onnx_files import all_nodes, all_tensors
from nnrepro.runners.client import Reply
from nnrepro.runners.failures import raise_if_not_a_verdict, their_error
from nnrepro.runners.workers import Workers
from nnrepro.settings import Settings
from nnrepro.text import one_line

FAST, STRICT = "onnxruntime", "onnx.reference"
SMALL_NODES, SMALL_ELEMENTS = 64, 20_000
"""Up to here, `onnx.reference` is quick enough to judge."""
QUICK_SECONDS = 0.2
SECONDS = 900.0
"""The user's limits are for the compiler: they must not make a model invalid."""

_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_FLOAT_NAMES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}


class Invalid(Exception):
    """No reference runs the model."""


@dataclass
class Expected:
    """One reference's result."""

    engine: str
    outputs: list[Array]
    precision: str
    """The coarsest floating-point type that the model computes in."""
    random: str
    """Why the outputs cannot be compared, if so."""
    probe: Callable[[str, list[int]], list[Any]]
    """Nudged runs, for a precision and a list of seeds."""
    is_small: bool = False
    torch: dict[str, Any] = field(default_factory=dict)
    """The rest of what `torch_reference.run` found."""


def is_small(fragment: OnnxFragment) -> bool:
    elements = sum(array.size for array in fragment.inputs.values())
    elements += sum(math.prod(tensor.dims) for tensor in fragment.model.graph.initializer)
    return len(fragment.model.graph.node) <= SMALL_NODES and elements <= SMALL_ELEMENTS


def _precision(fragment: OnnxFragment) -> str:
    codes = {tensor.data_type for tensor in all_tensors(fragment.model)}
    codes |= {a.i for node in all_nodes(fragment.model) for a in node.attribute if a.name in ("to", "dtype")}
    inputs = {array.dtype.name for array in fragment.inputs.values()}
    return coarsest(*inputs, *(_FLOAT_NAMES.get(code, "") for code in codes))


def _random_ops(model: onnx.ModelProto) -> str:
    flags = {t.name: t for t in model.graph.initializer if t.data_type == onnx.TensorProto.BOOL}

    def may_train(flag: str) -> bool:
        return flag not in flags or any(flags[flag].raw_data) or any(flags[flag].int32_data)

    found = {
        node.op_type
        for node in all_nodes(model)
        if node.op_type in _RANDOM_OPS
        or (node.op_type == "Dropout" and any(n and may_train(n) for n in node.input[2:]))
    }
    return f"it draws random numbers in {', '.join(sorted(found))}" if found else ""


def _why(reply: Reply) -> str:
    if reply.error:
        return their_error(reply)
    return f"went past the {reply.limit} limit" if reply.limit else f"ended with status {reply.code}"


class References:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.seconds = SECONDS
        """A reduction lowers it, since an edit can make a loop endless."""
        self.required: str | None = None
        """An ONNX engine that has to accept a model. A reduction sets it, so that candidates stay as valid
        as the model they came from."""

    def _call(self, kind: str, job: str, **arguments: Any) -> Reply:
        return self._workers.reference(kind).call(
            f"{kind}_reference:{job}", self.seconds, Settings().memory_bytes, **arguments
        )

    def for_onnx(self, fragment: OnnxFragment, path: Path) -> list[Expected]:
        """The references that run the model, the one that judges it first."""
        small = is_small(fragment)
        model = {"path": str(path), "inputs": fragment.inputs, "small": small}
        results: dict[str, Any] = {}

        def ask(*engines: str) -> None:
            reply = self._call("onnx", "run", engines=engines, **model)
            if reply.returned:
                results.update(reply.value)
            elif len(engines) == 1 or reply.limit:
                results.update(dict.fromkeys(engines, _why(reply)))
            else:  # one of them crashed, and took the other with it
                for engine in engines:
                    ask(engine)

        ask(*((STRICT, FAST) if small and not fragment.is_exported else (self.required or FAST,)))
        if self.required and isinstance(results[self.required], str):
            raise Invalid(one_line(f"{self.required}: {results[self.required]}"))
        if STRICT not in results and isinstance(results[FAST], str):
            ask(STRICT)

        def expected(engine: str) -> Expected:
            def probe(precision: str, seeds: list[int]) -> list[Any]:
                reply = self._call("onnx", "probe", engine=engine, precision=precision, seeds=seeds, **model)
                return [{"outputs": outputs} for outputs in reply.value or []]

            return Expected(engine, results[engine], _precision(fragment), _random_ops(fragment.model), probe, small)

        ran = [expected(engine) for engine, result in results.items() if not isinstance(result, str)]
        if not ran:
            raise Invalid(one_line(f"no reference runs the model: {results.get(FAST) or results[STRICT]}", 400))
        return ran

    def record(self, fragment: OnnxFragment) -> tuple[str, dict[str, Array]]:
        """Every tensor of the main graph, and the engine that computed them."""
        model = {"path": str(fragment.path), "inputs": fragment.inputs, "small": is_small(fragment)}
        reasons = []
        for engine in [self.required] if self.required else [FAST, STRICT]:
            reply = self._call("onnx", "record", engine=engine, **model)
            if reply.returned:
                return engine, reply.value
            reasons.append(_why(reply))
        raise Invalid(f"no reference runs the model: {reasons[0]}")

    def for_torch(self, fragment: TorchFragment) -> Expected:
        model = {"model": fragment.to_wire(), "cwd": os.getcwd()}
        reply = self._call("torch", "run", **model)
        raise_if_not_a_verdict(reply)
        if not reply.returned:
            raise Invalid(f"the model fails in eager PyTorch: {_why(reply)}")
        found = reply.value
        small = reply.seconds < QUICK_SECONDS

        def probe(precision: str, seeds: list[int]) -> list[Any]:
            probes = self._call("torch", "probe", given=found["given"], precision=precision, seeds=seeds, **model)
            return probes.value or []

        return Expected("eager PyTorch", found["outputs"], found["precision"], found["random"], probe, small, found)

    def reset(self) -> None:
        self.required, self.seconds = None, SECONDS
