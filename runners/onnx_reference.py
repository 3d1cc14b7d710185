"""The jobs that say what an ONNX model should compute. They run in a worker of nnrepro's own environment."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from nnrepro.runners import nudge
from nnrepro.runners.jobs import flatten
from nnrepro.runners.onnxruntime import run_session

NUDGED_WEIGHT_BYTES = 256 << 20
Inputs = dict[str, Any]
_STEPS = re.compile(
    "Floor|Ceil|Round|Sign|Mod|Cast|Equal|Less|Greater|Max|Min|TopK|Unique|NonZero|OneHot|Quant|Range|Pow|Resize|Grid|Roi"
    "|Thresh|Shrink|Hardmax|Tree|Label|Binarizer|If|Loop|Scan|Map"
)
"""Ops that may jump at a whole number or at a tie, or that hide others."""


def prepare() -> None:
    """Both references build their operator tables on first use: do that once, here, on one thread."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float x) => (float y) { y = Abs(x) }')
    onnx.checker.check_model(model, full_check=True)
    ReferenceEvaluator(model)
    ort.InferenceSession(model.SerializeToString(), _options(threads=1), providers=["CPUExecutionProvider"])


def _options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # it copies every weight
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _require_declared_shape(output: Any, value: onnx.ValueInfoProto) -> None:
    """The checker has held the declared shape against the specification, so where they differ the evaluator errs."""
    declared = value.type.tensor_type
    if isinstance(output, np.ndarray) and declared.HasField("shape"):
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in declared.shape.dim]
        if len(sizes) != output.ndim or any(0 <= size != got for size, got in zip(sizes, output.shape, strict=True)):
            raise ValueError(f"it computes {value.name!r} with the shape {output.shape}, not as declared")


def _evaluator(engine: str, path: str, small: bool, model: onnx.ModelProto | None = None) -> Callable[[Inputs], Any]:
    """A function that runs the file at `path`, or `model` in its place."""
    folder = os.path.dirname(path)
    if engine == "onnxruntime":
        options = _options(threads=int(small))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        source = path if model is None else model.SerializeToString()
        session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)
        return functools.partial(run_session, session)
    if model is None:
        # The evaluator itself runs much that the specification forbids.
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path, format="protobuf")
    else:
        onnx.load_external_data_for_model(model, folder)
    evaluator = ReferenceEvaluator(model)
    types = [output.type.tensor_type.elem_type for output in model.graph.output]

    def run(inputs: Inputs) -> list[Any]:
        with np.errstate(all="ignore"):
            outputs = evaluator.run(None, inputs)
        for output, value in zip(outputs, model.graph.output, strict=True):
            _require_declared_shape(output, value)
        # NumPy promotes some results past their declared type.
        return [
            np.asarray(output).astype(onnx.helper.tensor_dtype_to_np_dtype(code), copy=False) if code else output
            for output, code in zip(outputs, types, strict=True)
        ]

    return run


def run(path: str, inputs: Inputs, engines: list[str], small: bool) -> dict[str, Any]:
    """Each engine's outputs, or its reason for refusing the model."""
    results: dict[str, Any] = {}
    for engine in engines:
        try:
            results[engine] = flatten(_evaluator(engine, path, small)(inputs))
        except Exception as error:
            results[engine] = f"{type(error).__name__}: {error}"
    return results


def _nudge_weights(model: onnx.ModelProto, folder: str, precision: str, rng: np.random.Generator) -> bool:
    """Returns whether there was any to nudge."""
    constants = [a.t for n in model.graph.node if n.op_type == "Constant" for a in n.attribute if a.name == "value"]
    room = NUDGED_WEIGHT_BYTES
    for tensor in (*model.graph.initializer, *constants):
        if nudge.SMALLEST_WEIGHT <= math.prod(tensor.dims) <= room // 4:
            copy = onnx.TensorProto()
            copy.CopyFrom(tensor)
            array = numpy_helper.to_array(copy, folder)
            if nudge.can_nudge(array):
                tensor.CopyFrom(numpy_helper.from_array(nudge.nudged(array, precision, rng), tensor.name))
                room -= array.nbytes
    return room < NUDGED_WEIGHT_BYTES


def _is_smooth(model: onnx.ModelProto) -> bool:
    return not model.functions and not any(_STEPS.search(node.op_type) for node in model.graph.node)


def probe(path: str, inputs: Inputs, engine: str, small: bool, precision: str, seeds: list[int]) -> list[Any]:
    """The outputs of one run for each seed, with the inputs nudged.

    Nudged inputs change the rounding of everything after them. Weights are nudged too where that is
    cheap, or where some input, such as a token id, cannot be.
    """
    is_smooth = small and _is_smooth(onnx.load(path, format="protobuf", load_external_data=False))
    movable = {name for name, array in inputs.items() if nudge.can_nudge(array, is_smooth)}
    moves_weights = small or not movable or len(movable) < len(inputs)
    evaluate = None if moves_weights else _evaluator(engine, path, small)
    results = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        with contextlib.suppress(Exception):  # a nudge that makes the model invalid shows nothing
            if moves_weights:
                model = onnx.load(path, format="protobuf", load_external_data=False)
                moves_weights = _nudge_weights(model, os.path.dirname(path), precision, rng)
                evaluate = _evaluator(engine, path, small, model)
            assert evaluate
            moved = {name: nudge.nudged(inputs[name], precision, rng) for name in sorted(movable)}
            results.append(flatten(evaluate(inputs | moved)))
    return results


def record(path: str, inputs: Inputs, engine: str, small: bool) -> dict[str, Any]:
    """Every tensor that the main graph computes, by name."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    declared = {output.name for output in model.graph.output}
    inner = [name for node in model.graph.node for name in node.output if name and name not in declared]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    values = _evaluator(engine, path, small, model)(inputs)
    named = zip((output.name for output in model.graph.output), values, strict=True)
    return {name: np.asarray(value) for name, value in named if isinstance(value, np.ndarray | np.generic)}
