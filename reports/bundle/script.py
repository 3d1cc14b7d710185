"""Assembles `repro.py` around the code that the runner really executes."""

import ast
import json
import math
import re
import sys
from dataclasses import dataclass, field

from nnrepro.formatting import formatted
from nnrepro.reports.bundle.case import Case
from nnrepro.reports.bundle.environment import Environment
from nnrepro.reports.bundle.gather import Function, Gatherer, definition, names_bound
from nnrepro.reports.bundle.literals import WIDTH
from nnrepro.reports.bundle.simplify import fix_parameter, simplified
from nnrepro.runners.jobs import flatten
from nnrepro.text import one_line
from nnrepro.verdict import Outcome

FILES = "repro_files"
"""The folder where a script works, so that it overwrites nothing of its reader's."""
MISMATCH = "WRONG RESULT"
NO_DEVICE = "if compiled is None:\n    sys.exit(print('It compiles. There is no device to run it on.'))"

_HANG = """\
if len(sys.argv) == 1:  # run again as a process group, to stop whatever the compiler leaves running
    child = subprocess.Popen([sys.executable, __file__, "again"], start_new_session=True)
    try:
        sys.exit(child.wait())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, 9)
faulthandler.dump_traceback_later({seconds}, exit=True)  # a hang ends in "Timeout", with the stack"""
_CRASH = "faulthandler.enable()  # a crash ends in the signal's name, with the stack"
_MEMORY = "resource.setrlimit(resource.RLIMIT_DATA, ({size} << 20,) * 2)  # a blow-up ends in a failed allocation"
_IMPORTS = {"np": "numpy as np", "onnx.reference": "onnx.reference"}
_IMPORTS |= {name: name for name in ("contextlib", "faulthandler", "os", "resource", "subprocess", "sys")}
_IMPORTS |= {name: name for name in ("ml_dtypes", "onnx", "torch")}


@dataclass
class Parts:
    """What a kind of model puts into the script."""

    kind: str
    model: str
    """The source that defines the model and its data."""
    run: str
    """The source that compiles, runs and compares. COMPILE stands for the runner's function."""
    shown: str
    """The model's text, for its picture."""
    is_plain: bool
    """Whether all dtypes at the model's edges are ones that every compiler passes as they are."""
    imports: list[str] = field(default_factory=list)
    beside: dict[str, bytes] = field(default_factory=dict)
    """Files that the script reads."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The model as files, for the archive."""
    precision_note: str = ""


def _settings_made_by(case: Case) -> list[str]:
    """The switches that the runner sets before it imports its compiler, such as those for telemetry."""
    prepare = case.compiler.runner.prepare
    body = definition(prepare)[1].body if prepare.__name__ != "<lambda>" else []
    lines = [ast.unparse(s) for s in body if isinstance(s, ast.Assign) and isinstance(s.value, ast.Constant)]
    return [line for line in lines if line.startswith(("os.environ[", "sys.modules["))]


def _runner_code(case: Case, parts: Parts, plain: bool) -> tuple[str, list[ast.stmt]]:
    runner = case.compiler.runner
    function = runner.compile_torch if parts.kind == "torch" else runner.compile_onnx
    assert function
    gatherer = Gatherer(plain, names_bound(ast.parse(f"{parts.model}\n{parts.run}")))
    file, found = definition(function)
    wanted = {name := gatherer.pull(file, found.name)}
    if "flatten(" in parts.run:
        wanted.add(gatherer.pull(definition(flatten)[0], "flatten"))
    entry = next(s for s in gatherer.body if isinstance(s, Function) and s.name == name)
    for option, value in case.compiler.options_for(parts.kind).items():
        fix_parameter(entry, option, ast.Constant(value))
    return name, simplified(gatherer.body, wanted, case.outcome in (Outcome.FALLBACK, Outcome.UNSUPPORTED))


def _guard(case: Case) -> list[str]:
    outcomes = {case.outcome} | {Outcome(s.split()[0]) for f in case.known if f.flaky for s in f.signature}
    guards = {
        Outcome.TIMEOUT: _HANG.format(seconds=math.ceil(case.settings.seconds)),
        Outcome.CRASH: _CRASH,
        Outcome.MEMORY: _MEMORY.format(size=case.settings.memory_bytes >> 20),
    }
    return [text for outcome, text in guards.items() if outcome in outcomes]


def script_body(case: Case, parts: Parts, plain: bool) -> str:
    """The script, but for its header."""
    name, statements = _runner_code(case, parts, plain)
    imports = [ast.unparse(s) for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
    code = formatted(
        "\n".join(ast.unparse(s) for s in statements if not isinstance(s, ast.Import | ast.ImportFrom)), WIDTH
    )
    run = parts.run.replace("COMPILE", name)
    if not any(isinstance(s, Function) and s.name == name and _may_return_none(s) for s in statements):
        run = run.replace(NO_DEVICE + "\n", "")
    steps = _guard(case)
    if re.search(r"""["'][\w-]+\.\w+["']|abspath\(|workdir""", code + run):
        steps.append(f'os.makedirs("{FILES}", exist_ok=True)\nos.chdir("{FILES}")')
    run = "\n".join([*steps, run])
    switches = _settings_made_by(case)
    if "onnxruntime" in "".join([*imports, code]):
        switches.append("os.environ['ORT_DISABLE_TELEMETRY'] = '1'")
    nodes = ast.walk(ast.parse("\n".join([*switches, parts.model, run])))
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    imports += parts.imports + [f"import {module}" for word, module in _IMPORTS.items() if word in used]
    standard = [line for line in imports if re.split(r"[ .]", line)[1] in sys.stdlib_module_names]
    others = [line for line in imports if line not in standard]
    head = [
        formatted("\n".join(lines), WIDTH, sort_imports=True).strip() for lines in (standard, switches, others) if lines
    ]
    gap = "\n\n\n" if parts.model.startswith(("def ", "class ")) else "\n\n"
    return "\n\n".join(head) + gap + "\n\n\n".join([parts.model.strip(), code.strip(), run]) + "\n"


def _may_return_none(function: Function) -> bool:
    """Unless it visibly returns a function, there may be no device."""
    last = function.body[-1]
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
    is_none = any(node.value is None or "None" in ast.unparse(node.value).split() for node in returns)
    return is_none or not isinstance(last, ast.Return) or isinstance(last.value, ast.Call)


def header(case: Case, found: Environment) -> str:
    runner = case.compiler.runner
    # Under a name that its makers do not publish, anyone could.
    public = [text for text in found.requirements if runner.on_pypi or not text.startswith(runner.distribution)]
    lines = [
        "/// script",
        f'requires-python = "{found.requires_python}"',
        f"dependencies = {json.dumps(public)}",
        "///",
    ]
    how = "with `uv run repro.py`, or with python" if runner.on_pypi else f"beside {one_line(runner.install)}"
    return "".join(f"# {line}\n" for line in lines) + f"\n# Run it {how}. It exits 0 once the bug is fixed.\n"
