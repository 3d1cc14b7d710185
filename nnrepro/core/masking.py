"""Strips from a compiler's message whatever depends on the particular model."""

import difflib
import re
from collections.abc import Collection

from nnrepro.core.text import printable

MESSAGE_WORDS = 32
"""A masked message is cut after this many words, because the rest tends to be a dump of the graph."""
TELLING_WORDS = 8
"""A message's start has to have this many words to stand for the whole."""

_TYPE_NAME = re.compile(r"(?:[A-Z]+[a-z]+)+[A-Z]*")
_OP_NAME = re.compile(r"(?:aten|onnx|prim|torch)[.:][\w.:]+")
_QUOTED = re.compile(r"""(?<![\w])(?:'[^'\n]*'|"[^"\n]*"|`[^`\n]*`)(?![\w])""")
_BRACKETED = re.compile(r"\([^()\[\]{}]*\)|\[[^()\[\]{}]*\]|\{[^()\[\]{}]*\}")
_TOKEN = re.compile(r"[-+%@]?[\w/\\](?:(?:[\w/\\.+-]|::)*[\w/\\])?")
_VARIES = re.compile(r"[\d/\\%]|^[-+]?(?:nan|inf)$")
_MASKS = re.compile(r"(?<!\w)_(?:[\s,:;x*?=<>-]*_(?!\w))+")
_WORD = re.compile(r"\w*[^\W_]\w*")


def mask(message: str, names: Collection[str] = ()) -> str:
    """Return `message` on one line, with `_` for numbers, addresses, paths, quoted text and the model's `names`."""

    def mask_quoted(match: re.Match[str]) -> str:
        inner = match[0][1:-1]
        is_kept = _TYPE_NAME.fullmatch(inner) or _OP_NAME.fullmatch(inner)
        return inner if is_kept and inner not in names else "_"

    def mask_token(match: re.Match[str]) -> str:
        # A name that is a plain word ("input") may as well be the compiler's own word.
        is_name = match[0] in names and not match[0].isalpha()
        return "_" if is_name or _VARIES.search(match[0]) else match[0]

    def mask_group(match: re.Match[str]) -> str:
        inner = match[0][1:-1].strip()
        is_prose = inner.count(" ") >= 2 and not re.search(r"(?<!\w)_(?!\w)|,", inner)
        return f" {inner} " if is_prose or (_TYPE_NAME.fullmatch(inner) and inner not in names) else " _ "

    text = _TOKEN.sub(mask_token, _QUOTED.sub(mask_quoted, printable(message)[:4000]))
    replaced = 1
    while replaced:
        text, replaced = _BRACKETED.subn(mask_group, text)
    text = " ".join(_MASKS.sub("_", text).split())
    found = list(_WORD.finditer(text))
    return text[: found[MESSAGE_WORDS - 1].end()] if len(found) > MESSAGE_WORDS else text


def without_source_line(masked: str) -> str:
    """Drop the line of the model that Inductor quotes. Release d1fda1d kept it, so stored signatures may have it."""
    return masked.partition(" Found from : File")[0]


def same_words(first: str, second: str, names: Collection[str] = ()) -> bool:
    """Tell whether two masked messages agree, where a name or number may be missing from either."""
    first, second = without_source_line(first), without_source_line(second)
    found = [_WORD.findall(text) for text in (first, second)]
    a, b = ([word for word in words if word not in names] for words in found)
    if any(len(words) == MESSAGE_WORDS for words in found):
        for text in (first, second):
            # What follows a bracket that never closes is a long dump of the operands, which a smaller model lacks.
            before = [word for word in _WORD.findall(re.split(r"[(\[{]", text)[0]) if word not in names]
            if len(before) >= TELLING_WORDS:
                a, b = a[: len(before)], b[: len(before)]
        return a[: len(b)] == b[: len(a)] and bool(a) == bool(b)
    return a == b


def likeness(first: str, second: str) -> float:
    """Return the share of their words that two masked messages have in common, from 0 to 1."""
    return difflib.SequenceMatcher(None, _WORD.findall(first), _WORD.findall(second)).ratio()


_ERROR_LINE = re.compile(r"error|exception|assert|fatal|fail|mismatch|abort|panic|cannot|unsupported", re.I)
_CHATTER = re.compile(r"\W*(warn|info\b|debug\b|note\b|please\b|File \")|.*(\[W[:\]]|\[I\]|Warning:)", re.I)


def key_line(log: str) -> str:
    """Return the line of a program's output that best says why it failed."""
    lines = [line for line in printable(log).splitlines() if line.strip() and not _CHATTER.match(line)]
    for candidates in (
        # A Python traceback ends with its cause; other programs tend to open with theirs.
        [line for line in lines[::-1] if re.match(r"[\w.]+(Error|Exception)\b", line)],
        [line for line in lines if re.search(r"\b(error|fatal)\b ?:", line, re.I)],
        [line for line in lines[::-1] if _ERROR_LINE.search(line)],
        lines[::-1],
    ):
        if candidates:
            return candidates[0].strip()
    return ""
