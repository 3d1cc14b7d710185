"""A user's `--check` command, standing where a compiler would."""

import os
import re
import shlex
import signal
from dataclasses import dataclass, replace

from nnrepro.errors import InputError
from nnrepro.fragment import Fragment, OnnxFragment
from nnrepro.masking import key_line
from nnrepro.onnx_files import all_names
from nnrepro.runners.client import Pool
from nnrepro.runners.failures import failure
from nnrepro.settings import Settings
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

CANNOT_TELL = 125
_NOT_RUN = (126, 127)
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL)


@dataclass(frozen=True)
class Command:
    """A shell command in which `{}` stands for the model's path. Its inputs are beside it, as `STEM.npz`."""

    template: str

    def __post_init__(self) -> None:
        if "{}" not in self.template:
            raise InputError("--check needs {} where the model's path goes, as in --check 'python test.py {}'")

    def __str__(self) -> str:
        return "the check command"

    def check(self, pool: Pool, fragment: Fragment, settings: Settings) -> Verdict:
        path = shlex.quote(str(fragment.path.absolute()))
        line = re.sub(r"""(["']?)\{\}\1""", lambda _: path, self.template)
        reply = pool.call("command_job:run", settings.seconds, settings.memory_bytes, line=line, cwd=os.getcwd())
        reply = replace(reply, stages={"compile": reply.seconds})
        if reply.limit is None:
            if reply.code in _NOT_RUN and re.match(r"sh: ", reply.log):
                raise InputError(f"the --check command cannot run ({one_line(reply.log)}); check its path")
            if reply.code == 0:
                return Verdict(Signature(Outcome.PASS, Stage.COMPARE), "", reply.log, reply.stages)
            if reply.code == CANNOT_TELL:
                message = f"the check command cannot tell (exit 125): {key_line(reply.log)}"
                return Verdict(Signature(Outcome.INVALID, Stage.IMPORT), message, reply.log, reply.stages)
            if reply.code - 128 in _CRASHES:  # how a shell reports that its command was killed
                reply = replace(reply, code=128 - reply.code)
        return failure(reply, names=all_names(fragment.model) if isinstance(fragment, OnnxFragment) else ())
