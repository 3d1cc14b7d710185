"""Assembles `repro.py` around the code that the runner really executes."""

import ast
import inspect
import json
import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnrepro.core.formatting import formatted
from nnrepro.core.text import one_line
from nnrepro.core.verdict import Outcome
from nnrepro.hosts.programs import advice_for
from nnrepro.reports.bundle.environment import Environment
from nnrepro.reports.bundle.gather import Function, Gatherer, definition, names_bound
from nnrepro.reports.bundle.literals import WIDTH
from nnrepro.reports.bundle.reported import Reported
from nnrepro.reports.bundle.setting_lines import variable_lines
from nnrepro.reports.bundle.simplify import fix_parameter, simplified
from nnrepro.runners.worker import jobs

FILES = "repro_files"
"""A script works in this folder, so that it overwrites nothing of its reader's."""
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
_IMPORTS |= {name: name for name in ("contextlib", "copy", "faulthandler", "os", "resource", "subprocess", "sys")}
_IMPORTS |= {name: name for name in ("ml_dtypes", "onnx", "torch")}
_WORKER = Path(jobs.__file__).parent
_HELPERS = {"FLATTEN": (_WORKER / "jobs.py", "flatten"), "GRADIENTS": (_WORKER / "torch_gradients.py", "gradients")}
"""These words stand for functions of the worker, which a script gets if it calls them."""


@dataclass
class Parts:
    """Holds what a kind of model puts into the script."""

    kind: str
    model: str
    """This source defines the model and its data."""
    run: str
    """This source compiles, runs and compares. COMPILE stands for the runner's function."""
    shown: str
    """The model's picture is drawn from this text."""
    is_plain: bool
    """This is true if every compiler passes the dtypes of the model's inputs and outputs as they are."""
    ops: list[str]
    imports: list[str] = field(default_factory=list)
    beside: dict[str, bytes] = field(default_factory=dict)
    """The script reads these files."""
    files: dict[str, bytes] = field(default_factory=dict)
    """These files hold the model, for the archive."""
    precision_note: str = ""
    told: dict[str, Any] = field(default_factory=dict)
    """These facts about the case go to a runner's function, if it has a parameter of that name."""
    calls: int = 1
    mode: list[str] = field(default_factory=list)
    """This says in Markdown how the calls differ from plain forward ones."""


def _settings_made_by(reported: Reported) -> list[str]:
    """Return the switches that the runner sets before it imports its compiler, such as those for telemetry."""
    prepare = reported.compiler.runner.prepare
    body = definition(prepare)[1].body if prepare.__name__ != "<lambda>" else []
    lines = [ast.unparse(s) for s in body if isinstance(s, ast.Assign) and isinstance(s.value, ast.Constant)]
    return [line for line in lines if line.startswith(("os.environ[", "sys.modules["))]


def _as_syntax(value: Any) -> ast.expr:
    """Return the expression for an option's value."""
    if isinstance(value, dict):
        return ast.Dict([_as_syntax(key) for key in value], [_as_syntax(item) for item in value.values()])
    if isinstance(value, list | tuple):
        holder = ast.List if isinstance(value, list) else ast.Tuple
        return holder([_as_syntax(item) for item in value], ast.Load())
    return ast.Constant(value)


def _runner_code(reported: Reported, parts: Parts, plain: bool) -> tuple[dict[str, str], list[ast.stmt]]:
    """Return the functions that COMPILE and its like stand for, and the statements that define them."""
    runner = reported.compiler.runner
    function = runner.compile_torch if parts.kind == "torch" else runner.compile_onnx
    assert function
    gatherer = Gatherer(plain, names_bound(ast.parse(f"{parts.model}\n{parts.run}")))
    if reported.outcome is Outcome.FALLBACK:
        gatherer.stand_ins["left_to_host"] = "refuse_fallback"
    file, found = definition(function)
    names = {"COMPILE": gatherer.pull(file, found.name)}
    names |= {word: gatherer.pull(*helper) for word, helper in _HELPERS.items() if f"{word}(" in parts.run}
    entry = next(s for s in gatherer.body if isinstance(s, Function) and s.name == names["COMPILE"])
    told = {name: fact for name, fact in parts.told.items() if name in inspect.signature(function).parameters}
    for option, value in (told | reported.public.options_for(parts.kind)).items():
        fix_parameter(entry, option, _as_syntax(value))
    keeps_handlers = reported.outcome in (Outcome.FALLBACK, Outcome.UNSUPPORTED)
    return names, simplified(gatherer.body, set(names.values()), keeps_handlers)


def _guard(reported: Reported) -> list[str]:
    outcomes = {reported.outcome} | {Outcome(s.split()[0]) for f in reported.known if f.flaky for s in f.signature}
    guards = {
        Outcome.TIMEOUT: _HANG.format(seconds=math.ceil(reported.settings.seconds)),
        Outcome.CRASH: _CRASH,
        Outcome.MEMORY: _MEMORY.format(size=reported.settings.memory_bytes >> 20),
    }
    return [text for outcome, text in guards.items() if outcome in outcomes]


def script_body(reported: Reported, parts: Parts, plain: bool) -> str:
    """Return the script without its header."""
    names, statements = _runner_code(reported, parts, plain)
    imports = [ast.unparse(s) for s in statements if isinstance(s, ast.Import | ast.ImportFrom)]
    definitions = [ast.unparse(s) for s in statements if not isinstance(s, ast.Import | ast.ImportFrom)]
    code = formatted("\n".join(definitions), WIDTH)
    run = re.sub(rf"\b({'|'.join(names)})(?=\()", lambda word: names[word[0]], parts.run)
    if not any(isinstance(s, Function) and s.name == names["COMPILE"] and _may_return_none(s) for s in statements):
        run = run.replace(NO_DEVICE + "\n", "")
    steps = _guard(reported)
    if re.search(r"""["'][\w-]+\.\w+["']|abspath\(|workdir""", code + run):
        steps.append(f'os.makedirs("{FILES}", exist_ok=True)\nos.chdir("{FILES}")')
    run = ("\n\n\n" if run.startswith("def ") else "\n").join(filter(None, ["\n".join(steps), run]))
    switches = variable_lines(reported.public.variables) + _settings_made_by(reported)
    if "onnxruntime" in "".join([*imports, code]):
        switches.append("os.environ['ORT_DISABLE_TELEMETRY'] = '1'")
    nodes = ast.walk(ast.parse("\n".join([*switches, parts.model, run])))
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    imports += parts.imports + [f"import {module}" for word, module in _IMPORTS.items() if word in used]
    standard = [line for line in imports if re.split(r"[ .]", line)[1] in sys.stdlib_module_names]
    others = [line for line in imports if line not in standard]
    blocks = ["\n".join(lines) for lines in (standard, switches, others) if lines]
    head = [formatted(block, WIDTH, sort_imports=True).strip() for block in blocks]
    gap = "\n\n\n" if parts.model.startswith(("def ", "class ")) else "\n\n"
    return "\n\n".join(head) + gap + "\n\n\n".join([parts.model.strip(), code.strip(), run]) + "\n"


def _may_return_none(function: Function) -> bool:
    """Return whether a runner's function may find no device, as it may unless it visibly returns a function."""
    last = function.body[-1]
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
    is_none = any(node.value is None or "None" in ast.unparse(node.value).split() for node in returns)
    return is_none or not isinstance(last, ast.Return) or isinstance(last.value, ast.Call)


def header(reported: Reported, found: Environment) -> str:
    runner = reported.compiler.runner
    # Under a name that its makers do not publish, anyone could.
    public = [text for text in found.requirements if runner.on_pypi or not text.startswith(runner.distribution)]
    how = "with `uv run repro.py`, or with python" if runner.on_pypi else f"beside {one_line(runner.install)}"
    needs = "".join(f"# It also needs you to {advice_for(program)}.\n" for program in reported.compiler.programs)
    return (
        "# /// script\n"
        f'# requires-python = "{found.requires_python}"\n'
        f"# dependencies = {json.dumps(public)}\n"
        "# ///\n"
        f"\n# Run it {how}. It exits 0 once the bug is fixed.\n{needs}"
    )
