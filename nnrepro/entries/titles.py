"""Writes the title that an entry has until a person gives it one."""

import re
from collections.abc import Iterable

from nnrepro.core.text import one_line
from nnrepro.core.verdict import Signature

WIDTH, CONDITION_WIDTH = 120, 50
_SAYS_LITTLE = re.compile(r"the first op|without it$|in its place$|another failure|is inconclusive")


def main_condition(conditions: Iterable[str]) -> str:
    """Return a few words on the first thing that a failure needs beside its ops, or "" if it needs nothing."""
    for sentence in conditions:
        if not _SAYS_LITTLE.search(sentence):
            clause = re.sub(r"^\S+( #\d+)?: ", "", sentence).partition("; ")[0]
            clause = re.sub(r"^fails (with .*?), (passes|compiles) .*", r"\1", clause)
            return re.sub(r"^the model(, at opset \d+,)? ", "", clause)
    return ""


def default_title(ops: Iterable[str], signature: Signature, conditions: Iterable[str]) -> str:
    """Return a title such as "Exp: mismatch at compare (input has to be NaN)". What is cut short is the message."""
    condition = one_line(main_condition(conditions), CONDITION_WIDTH)
    ending = f" ({condition})" if condition else ""
    return one_line(f"{', '.join(dict.fromkeys(ops))}: {signature}", WIDTH - len(ending)) + ending


def is_default(title: str) -> bool:
    return bool(re.search(r"\b\w+ at (import|compile|run|compare)\b", title))
