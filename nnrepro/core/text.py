"""Keeps foreign text (logs, names, titles) harmless wherever it is shown."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` without terminal escapes or control characters, other than tabs and newlines."""
    return _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text))


def one_line(text: object, limit: int = 300) -> str:
    line = " ".join(printable(str(text)).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def shape_text(shape: tuple[object, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def percentage(fraction: float) -> str:
    """Write a fraction with two digits, and no exponent."""
    return f"{float(f'{100 * fraction:.2g}'):.12f}".rstrip("0").rstrip(".") + "%"
