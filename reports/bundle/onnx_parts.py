"""An ONNX model, its inputs and its expected outputs, as parts of a script."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from nnrepro.compare import Array, is_float
from nnrepro.errors import InputError
from nnrepro.files import write_npz
from nnrepro.fragment import OnnxFragment
from nnrepro.onnx_files import external_locations
from nnrepro.reducer.goal import Goal
from nnrepro.reducer.onnx.bodies import copied
from nnrepro.reducer.onnx.dialect import as_text
from nnrepro.reports.bundle.archive import MOST_BYTES
from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.comparing import are_plain, comparison, precision_note
from nnrepro.reports.bundle.literals import array_literal, dtype_literal, text_literal
from nnrepro.reports.bundle.privacy import Scrubber
from nnrepro.reports.bundle.script import NO_DEVICE, Parts
from nnrepro.runners.judge import Judge
from nnrepro.runners.references import STRICT

MOST_TEXT = 12_000
_BESIDE = 'os.path.join(os.path.dirname(os.path.abspath(__file__)), "{}")'


def npz_bytes(arrays: dict[str, Array]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="nnrepro-") as folder:
        write_npz(path := Path(folder, "arrays.npz"), arrays)
        return path.read_bytes()


def _scrubbed(fragment: OnnxFragment, scrub: Scrubber, folder: Path) -> OnnxFragment:
    model = copied(fragment.model)
    if sum((fragment.path.parent / name).stat().st_size for name in external_locations(model)) > 4 * MOST_BYTES:
        raise InputError("the model is too large to attach to an issue; shrink it with `nnrepro reduce`")
    onnx.load_external_data_for_model(model, str(fragment.path.parent))
    scrub.onnx(model)
    onnx.save(model, folder / "model.onnx")
    inputs = {scrub(name): array for name, array in fragment.inputs.items()}
    return replace(fragment, path=folder / "model.onnx", model=model, inputs=inputs)


def _with_drawn_inputs(case: Case, fragment: OnnxFragment, judge: Judge) -> tuple[OnnxFragment, dict[str, str]]:
    """Long inputs become one line each, where any values will do."""
    drawn, lines = {}, {}
    for seed, (name, array) in enumerate(fragment.inputs.items()):
        if array_literal(array) is None and is_float(array):
            low = -1 if (array < 0).any() else 0
            drawn[name] = np.random.RandomState(seed).uniform(low, 1, array.shape).astype(array.dtype)
            lines[name] = (
                f"np.random.RandomState({seed}).uniform({low}, 1, {array.shape}).astype({dtype_literal(array)})"
            )
    changed = replace(fragment, inputs=fragment.inputs | drawn)
    if (
        drawn
        and case.verdict
        and Goal(case.verdict).matches(again := judge.check(changed, case.compiler, case.settings))
    ):
        case.verdict = again
        return changed, lines
    return fragment, {}


def onnx_parts(case: Case, fragment: OnnxFragment, judge: Judge, scrub: Scrubber, folder: Path) -> Parts:
    fragment, drawn = _with_drawn_inputs(case, _scrubbed(fragment, scrub, folder), judge)
    references = judge.references.for_onnx(fragment, fragment.path)
    expected = references[0]
    stored: dict[str, Array] = {}

    def spelt(array: Array) -> str:
        if literal := array_literal(array):
            return literal
        stored[key := f"array{len(stored)}"] = array
        return f'DATA["{key}"]' + (f".view({dtype_literal(array)})" if array.dtype.isbuiltin == 2 else "")

    files, beside = {"model.onnx": fragment.path.read_bytes(), "inputs.npz": npz_bytes(fragment.inputs)}, {}
    text = re.sub(
        r"\A<\s*(.*?)\s*>\n", lambda head: f"<{' '.join(head[1].split())}>\n", as_text(fragment.model) or "", flags=re.S
    )
    if 0 < len(text) <= MOST_TEXT:
        lines = [f"model = onnx.parser.parse_model({text_literal(text.strip())})"]
        files["model.onnxtxt"] = text.encode()
    else:
        lines, beside = [f"model = onnx.load({_BESIDE.format('model.onnx')})"], {"model.onnx": files["model.onnx"]}
    given = [f"{name!r}: {drawn.get(name) or spelt(array)}" for name, array in fragment.inputs.items()]
    lines.append(_listed("inputs = {", given, "}"))
    are_tensors = all(output.type.HasField("tensor_type") for output in fragment.model.graph.output)
    if expected.engine == STRICT and are_tensors and None in map(array_literal, expected.outputs):
        lines.append("expected = onnx.reference.ReferenceEvaluator(model).run(None, inputs)")
    else:
        origin = "onnx.reference" if expected.engine == STRICT else "ONNX Runtime with optimisations off"
        lines.append(_listed("expected = [", list(map(spelt, expected.outputs)), f"]  # from {origin}"))
    if stored:
        beside["data.npz"] = npz_bytes(stored)
        lines.insert(0, f"DATA = np.load({_BESIDE.format('data.npz')})")
    run = [
        'onnx.save(model, "model.onnx")',
        'compiled = COMPILE("model.onnx", inputs)',
        NO_DEVICE,
        "actual = compiled(inputs)" if are_tensors else "actual = flatten(compiled(inputs))",
        comparison(case, expected, lambda run: run["outputs"]),
    ]
    is_plain = are_plain([*fragment.inputs.values(), *expected.outputs])
    note = precision_note(case, expected)
    return Parts("onnx", "\n".join(lines), "\n".join(run), text, is_plain, [], beside, files, note)


def _listed(opening: str, items: list[str], closing: str) -> str:
    line = opening + ", ".join(items) + closing
    if len(line) <= 120 or len(items) == 1:
        return line
    return "\n".join([opening, *("    " + item.replace("\n", "\n    ") + "," for item in items), closing])
