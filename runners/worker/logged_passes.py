"""Reads the pass that raised from the log, for the compilers that have no switches."""

from __future__ import annotations

import re

from nnrepro.runners.interface import Passes


def _executorch_pass(log: str) -> str:
    """Pass managers may be nested. The innermost speaks first, since a traceback opens with the cause."""
    found = re.search(r"An error occurred when running the '(\w+)' pass", log)
    return found[1] if found else ""


def _nncase_pass(log: str) -> str:
    """Return the innermost rewrite rule or pass on the stack of a .NET exception."""
    found = re.search(r"^ +at Nncase\.[\w.]*\.(\w+)\.(?:GetReplace|RunCoreAsync)\(", log, re.M)
    return found[1] if found else ""


EXECUTORCH_PASSES = Passes(pass_in_log=_executorch_pass)
NNCASE_PASSES = Passes(pass_in_log=_nncase_pass)
