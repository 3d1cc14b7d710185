"""A PyTorch model's own source as parts of a script, with eager PyTorch for the expected results."""

import ast
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from nnrepro.compare import Array
from nnrepro.errors import InputError
from nnrepro.files import read_npz
from nnrepro.fragment import TorchFragment
from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.comparing import are_plain, comparison, loosest, precision_note, tolerances
from nnrepro.reports.bundle.literals import array_literal
from nnrepro.reports.bundle.privacy import Scrubber
from nnrepro.reports.bundle.script import MISMATCH, NO_DEVICE, Parts
from nnrepro.runners.jobs import TORCH_RUNS
from nnrepro.runners.judge import Judge
from nnrepro.runners.references import Expected

_DATA = re.compile(r"^DATA = np\.load\(.*\)$", re.M)
_SEEDED = "\n\n\ndef fresh():\n    torch.manual_seed(0)\n    np.random.seed(0)\n    module, inputs = build()\n"
_SEEDED += "    return module, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)"


def _require_standalone(tree: ast.Module, expected: Expected) -> None:
    modules = {a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names}
    modules |= {node.module or "." for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    foreign = {name.partition(".")[0] for name in modules} - {"numpy", "torch", *sys.stdlib_module_names}
    if foreign or "importlib.util" in modules:
        needs = ", ".join(sorted(foreign)) or "the file that it was narrowed from"
        raise InputError(f"the model needs {needs}, so no script can stand alone; put all of its code into model.py")
    if expected.torch["given"]["adapt"]:
        raise InputError("the model returns more than tensors; bundle what `nnrepro reduce` makes of it")


def _repeats_itself(tree: ast.Module) -> bool:
    """Whether `build()` visibly returns a tuple of inputs, and the same numbers each time."""
    source = ast.unparse(tree)
    draws = re.search(
        r"torch\.rand|nn\.(?!Module|Parameter|functional)\w|np\.random\.(?!RandomState|default_rng)", source
    )
    last: Any = next((s.body[-1] for s in tree.body if isinstance(s, ast.FunctionDef) and s.name == "build"), None)
    returned = getattr(getattr(last, "value", None), "elts", [None])
    return not draws and isinstance(returned[-1], ast.Tuple)


def _with_data(source: str, read: list[Path]) -> str | None:
    """The source with the arrays of the files that it reads inline, if they are short."""
    if len(read) == 1 and read[0].suffix == ".npz" and _DATA.search(source):
        arrays = {
            name: array
            for name, array in read_npz(read[0]).items()
            if re.search(rf"DATA\[.{re.escape(name)}.\]", source)
        }
        literals = {name: array_literal(array) for name, array in arrays.items()}
        if literals and all(literals.values()):
            items = "".join(textwrap.indent(f"{name!r}: {text},\n", "    ") for name, text in literals.items())
            return _DATA.sub(lambda _: f"DATA = {{\n{items}}}", source)
    return None


def _structured(case: Case, expected: Expected, build: str) -> str:
    limits = loosest(tolerances(case, expected, lambda run: [*run["inputs"], *run["outputs"]]))
    lines = [f"for _ in range({TORCH_RUNS}):  # a just-in-time compiler optimises after its first runs"]
    lines += [f"    after = {build}()[1]", "    actual = compiled(*after)"]
    if not expected.random:
        device = ", check_device=False" * ("cuda" in str(case.compiler))
        lines += [
            "torch.testing.assert_close(  # the outputs, and the inputs afterwards",
            f'    (actual, after), (expected, inputs), {limits}, equal_nan=True{device}, msg="{MISMATCH}: {{}}".format',
            ")",
        ]
    return "\n".join(lines)


def _flat(case: Case, expected: Expected, build: str) -> str:
    mutated = expected.torch["mutated"]

    def arrays(run: dict[str, Any]) -> list[Array]:
        return [run["inputs"][position] for position in mutated] + list(run["outputs"])

    leaves = "torch.utils._pytree.tree_leaves(expected)" if expected.torch["structure"] != "T" else "[expected]"
    lines = [f"actual = compiled(*{build}()[1])"]
    if mutated:
        lines.append(f"written = [inputs[i] for i in {mutated}] if len(actual) > {len(expected.outputs)} else []")
        leaves = f"written + {leaves}"
    if any(array.dtype.name == "bfloat16" for array in expected.outputs):
        array = "t.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if t.dtype == torch.bfloat16 else t.numpy()"
    else:
        array = "t.numpy()"
    lines.append(f"expected = [{array} for t in {leaves}]".replace("t.numpy() for t in [expected]", "expected.numpy()"))
    return "\n".join([*lines, comparison(case, expected, arrays)])


def torch_parts(case: Case, fragment: TorchFragment, judge: Judge, scrub: Scrubber) -> Parts:
    expected = judge.references.for_torch(fragment)
    original = scrub(fragment.path.read_text(encoding="utf-8-sig"))
    read = [path for path in sorted(fragment.path.parent.glob("*.np[yz]")) if path.name in original]
    data, inlined = {path.name: path.read_bytes() for path in read}, _with_data(original, read)
    source, beside = (inlined, {}) if inlined else (original, data)
    tree = ast.parse(source)
    _require_standalone(tree, expected)
    imports = [statement for statement in tree.body if isinstance(statement, ast.Import | ast.ImportFrom)]
    dropped = {line for s in imports for line in range(s.lineno, (s.end_lineno or s.lineno) + 1)}
    model = "\n".join(line for number, line in enumerate(source.split("\n"), 1) if number not in dropped).strip()
    build = "build" if _repeats_itself(tree) else "fresh"
    is_plain = are_plain([*expected.torch["before"], *expected.outputs])
    keeps_structure = case.compiler.runner.keeps_structure
    run = [
        "torch.set_grad_enabled(False)",
        f"module, inputs = {build}()",
        "expected = module(*inputs)",
        f"compiled = COMPILE(*{build}())",
        NO_DEVICE,
        _structured(case, expected, build) if keeps_structure else _flat(case, expected, build),
    ]
    files = {"model.py": original.encode(), **data}
    lines = [ast.unparse(statement) for statement in imports if getattr(statement, "module", "") != "__future__"]
    model += _SEEDED * (build == "fresh")
    return Parts(
        "torch", model, "\n".join(run), original, is_plain, lines, beside, files, precision_note(case, expected)
    )
