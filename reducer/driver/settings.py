"""Gathers the settings under which a model fails, and finds out which of them the failure needs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnrepro.core.fragment import TorchFragment
from nnrepro.hosts.flags import FLAG
from nnrepro.hosts.inherited import with_inherited
from nnrepro.hosts.registry import OTHER_SDKS, Compiler
from nnrepro.judge.case import Case, Command
from nnrepro.judge.judge import Judge
from nnrepro.reducer.search.explainer import FAILS, Explanation
from nnrepro.runners.worker import torch_settings


def gathered(case: Case, judge: Judge) -> tuple[Case, frozenset[str]]:
    """Return the case with what the model's file sets as options, and the keys of the flags among those.

    Candidates are written anew, so without these they would lose the failure.
    """
    fragment, compiler = case.fragment, case.subject
    if not isinstance(fragment, TorchFragment) or isinstance(compiler, Command):
        return case, frozenset()
    if dtype := compiler.torch_settings.get(torch_settings.AUTOCAST):  # a captured graph holds that itself
        fragment, compiler = replace(fragment, autocast=dtype), compiler.without(FLAG + torch_settings.AUTOCAST)
    settings, variables = judge.references.settings_in(fragment) if fragment.path.suffix.lower() == ".py" else ({}, {})
    compiler = with_inherited(compiler, variables).with_torch_settings(settings)
    return replace(case, fragment=fragment, subject=compiler), frozenset(FLAG + name for name in settings)


def write_into(model: Path, settings: dict[str, Any]) -> None:
    """Put the lines that make these settings into a PyTorch model's file, after its imports."""
    lines = model.read_text(encoding="utf-8").split("\n")
    end = 1 + max(number for number, line in enumerate(lines) if line.startswith(("import ", "from ")))
    statements = torch_settings.statements(settings)
    imports = [line for line in ("import torch", *statements) if line.startswith("import ") and line not in lines]
    lines[end:end] = [*imports, "", *(line for line in statements if not line.startswith("import "))]
    model.write_text("\n".join(lines), encoding="utf-8")


def _stays_in_place(compiler: Compiler, other: Compiler, release: str) -> bool:
    """Say whether `other` runs with what is installed already, and so is cheap to try."""

    def needs(one: Compiler) -> object:
        return one.runs_on, one.setup(release), [program.packages for program in one.programs]

    return compiler.source not in OTHER_SDKS.values() and needs(compiler) == needs(other)


def needed(compiler: Compiler, release: str, result: Callable[[Compiler], str | None]) -> tuple[Compiler, Explanation]:
    """Drop each flag and variable without which the model fails the same way, and say what the others do.

    `result` checks the model, and describes what happens. Named options stay, since they are the user's target.
    """
    found = Explanation()
    settings = [key for key in compiler.changed_options if key not in compiler.named_options]
    if len(settings) > 2 and result(compiler.without(*settings)) == FAILS:
        found.incidental.append(f"the model {FAILS} without any of its {len(settings)} flags and variables")
        compiler = compiler.without(*settings)
    for key in compiler.changed_options:
        lacking = compiler.without(key)
        if key not in settings and not _stays_in_place(compiler, lacking, release):
            continue
        said = result(lacking)
        if said:
            sentences = found.incidental if said == FAILS else found.conditions
            sentences.append(f"the model {said} without {compiler.spelled(key)}")
        if said == FAILS and key in settings:
            compiler = lacking
    return compiler, found
