"""What the stored formats share: a version, and errors that name the file and the key."""

import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nnrepro.core.errors import InputError, unknown
from nnrepro.core.text import one_line


def require_version(path: Path, data: Any, newest: int) -> None:
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: the key 'format' is missing or not a version; this nnrepro writes format {newest}")
    if version > newest:
        raise InputError(f"{path}: 'format' is {version}, but this nnrepro reads up to {newest}; upgrade nnrepro")


def _keys(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """Return the keys allowed in the table that holds `location`."""
    for part in location[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            annotation = model.model_fields[part].annotation
            types = (annotation, *typing.get_args(annotation))
            model = next((t for t in types if isinstance(t, type) and issubclass(t, BaseModel)), model)
    return list(model.model_fields)


def validation_message(path: Path, error: ValidationError, model: type[BaseModel]) -> str:
    # A misspelt key is also a missing one; the misspelling is the more useful of the two.
    problems = error.errors()
    first = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
    if first["type"] == "extra_forbidden":
        return one_line(f"{path}: {key}: {unknown('key', str(first['loc'][-1]), _keys(model, first['loc']))}", 500)
    if first["type"] == "missing":
        return f"{path}: the key {key!r} is missing; add it"
    return one_line(f"{path}: {key}: {first['msg'].removeprefix('Value error, ')}", 500)
