"""A regression corpus and a reducer for bugs in machine-learning compilers.

The names in `__all__` are the whole Python API; submodules are private.
"""

from typing import TYPE_CHECKING, Any

from nnrepro.errors import InputError, NothingToReduce
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

if TYPE_CHECKING:
    from nnrepro.api import Reduction, check, reduce

__all__ = ["InputError", "NothingToReduce", "Outcome", "Reduction", "Signature", "Stage", "Verdict", "check", "reduce"]


def __getattr__(name: str) -> Any:
    # Lazy, because pytest imports this package at start-up in every project of the environment.
    if name in __all__:
        from nnrepro import api

        return getattr(api, name)
    raise AttributeError(f"module 'nnrepro' has no attribute {name!r}")
