"""Tells bugs apart by the passes at fault."""

from collections.abc import Iterable

BlameKey = tuple[frozenset[str], frozenset[str]]


def blame_key(passes: Iterable[str], ops: Iterable[str]) -> BlameKey | None:
    """Return what two reduced results share if they are the same bug, however each of them fails.

    There is none where no pass is at fault: an importer and a kernel can both be wrong about one op.
    """
    blamed = frozenset(passes)
    return (blamed, frozenset(ops)) if blamed else None
