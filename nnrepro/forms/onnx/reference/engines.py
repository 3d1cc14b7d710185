"""The three implementations that can compute an ONNX node."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from onnx.reference import ReferenceEvaluator

from nnrepro.forms.onnx.load.files import captured_by, subgraphs
from nnrepro.forms.onnx.reference.kernels import KERNELS, SECOND_OUTPUTS
from nnrepro.runners.onnxruntime import run_session

RUNTIME, STANDARD, OWN = "ONNX Runtime", "onnx.reference", "nnrepro's kernel"

_RECURRENT = ("GRU", "LSTM", "RNN")
_SEQUENCE_LENGTHS = 4
_MOST_KEPT = 500

Loaded = dict[Any, Callable[[dict[str, Any]], Any] | str]
"""For each node and engine: the function that computes it, or why the engine refused it."""
_KEPT: Loaded = {}
"""Most candidates of a search have the same nodes, so what was loaded for one job serves the next."""


def session_options(threads: int) -> Any:
    """Return the options under which ONNX Runtime computes each node as it is written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # it copies every weight
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def operand_names(node: onnx.NodeProto) -> list[str]:
    """Return the node's inputs without the omitted ones, and then what its bodies read from outside."""
    names = [name for name in node.input if name]
    return names + [name for name in captured_by(node) if name not in names]


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _tidy(value: Any) -> Any:
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind in "UT" else array


def _without_names(node: onnx.NodeProto) -> onnx.NodeProto:
    plain = copy.deepcopy(node)
    plain.name = plain.doc_string = ""
    del plain.metadata_props[:]
    if not any(subgraphs(node)):  # bodies know what they read by its name
        plain.input[:] = [name and f"input{position}" for position, name in enumerate(node.input)]
        plain.output[:] = [name and f"output{position}" for position, name in enumerate(node.output)]
    return plain


class Engines:
    """Computes the nodes of one model. Nodes that differ only in names and shapes share a session."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self._model, self._threads = model, threads
        self.opsets = {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import}
        self._dialect = model.ir_version, tuple(self.opsets.items())
        if len(_KEPT) > _MOST_KEPT:
            _KEPT.clear()
        # A session with several threads keeps them for as long as it lives.
        self._loaded: Loaded = _KEPT if threads == 1 and not model.functions else {}

    def bind(self, node: onnx.NodeProto) -> Callable[[str, list[Any]], list[Any]]:
        """Return a function from an engine and the operands to the node's results. It raises if the engine cannot."""
        plain = _without_names(node)
        names, identity = operand_names(plain), plain.SerializeToString()

        def compute(engine: str, operands: list[Any]) -> list[Any]:
            feed = dict(zip(names, operands, strict=True))
            if engine == OWN:
                return self._own(plain, feed)
            if engine == STANDARD:
                _require_understood(plain, self.opsets.get("", 1))
            key = (engine, self._dialect, identity, *(_type_of(operand) for operand in operands))
            if key not in self._loaded:
                try:
                    self._loaded[key] = self._load(engine, plain, feed)
                except MemoryError:
                    raise
                except Exception as error:
                    self._loaded[key] = f"{type(error).__name__}: {error}"
            loaded = self._loaded[key]
            if isinstance(loaded, str):
                raise NotImplementedError(loaded)
            return [_tidy(result) for result in loaded(feed)]

        return compute

    def _own(self, node: onnx.NodeProto, feed: dict[str, Any]) -> list[Any]:
        if node.domain or node.op_type not in KERNELS:
            raise NotImplementedError
        kernels = [KERNELS[node.op_type]]
        if any(node.output[1:]):
            if node.op_type not in SECOND_OUTPUTS:
                raise NotImplementedError
            kernels.append(SECOND_OUTPUTS[node.op_type])
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        attributes["opset"] = self.opsets[""]
        return [np.asarray(kernel(attributes, *map(feed.get, node.input))) for kernel in kernels]

    def _load(self, engine: str, node: onnx.NodeProto, feed: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
        inputs = []
        for name, value in feed.items():
            is_typed = engine == RUNTIME or isinstance(value, np.ndarray)
            inputs.append(_declared(name, value) if is_typed else onnx.ValueInfoProto(name=name))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, outputs),
            ir_version=max(self._model.ir_version, 4),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        if engine == STANDARD:
            evaluator = ReferenceEvaluator(model)
            return lambda feed: evaluator.run(None, feed)
        options = session_options(self._threads)
        options.enable_cpu_mem_arena = False  # or each of many sessions keeps its largest result's memory
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=0
        )
        return lambda feed: run_session(session, feed)


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_type_of, value[:1]))
    return getattr(value, "dtype", None)


def _require_understood(node: onnx.NodeProto, opset: int) -> None:
    """`onnx.reference` takes an old batch norm to be training, and ignores parts of a recurrent layer."""
    if node.op_type == "BatchNormalization" and opset < 14 and not any(node.output[1:]):
        raise NotImplementedError
    if node.op_type in _RECURRENT:
        given = {attribute.name for attribute in node.attribute}
        if given & {"activations", "clip", "input_forget"} or any(node.input[_SEQUENCE_LENGTHS:][:1]):
            raise NotImplementedError
