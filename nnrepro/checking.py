"""A verdict on any model that a user can name."""

import tempfile
from pathlib import Path

from nnrepro.errors import NoVerdict
from nnrepro.fragment import Fragment, TorchFragment
from nnrepro.runners.judge import Judge
from nnrepro.runners.references import Invalid
from nnrepro.runners.registry import Compiler
from nnrepro.settings import Settings
from nnrepro.verdict import Verdict, invalid


def check_model(judge: Judge, fragment: Fragment, compiler: Compiler, settings: Settings) -> Verdict:
    """As `Judge.check`; but TorchScript, which few compilers take, is first printed as Python."""
    if not (isinstance(fragment, TorchFragment) and fragment.is_torchscript) or compiler.runner.takes_torchscript:
        return judge.check(fragment, compiler, settings)
    from nnrepro.reducer.store import Store
    from nnrepro.reducer.torch.capture import forms

    lost: list[str] = []
    with tempfile.TemporaryDirectory(prefix="nnrepro-") as scratch:
        try:
            judge.references.for_torch(fragment)
            for dialect, graph in forms(fragment, lost.append):
                return judge.check(
                    dialect.write(graph, Path(scratch, "model"), Store(Path(scratch))), compiler, settings
                )
        except Invalid as error:
            return invalid(error)
    raise NoVerdict(f"{compiler.name} takes no TorchScript, and it cannot be captured ({lost[0]}); pass a file.py")
