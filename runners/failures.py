"""Turns a job that did not return into a verdict."""

import re
import signal
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nnrepro.errors import CannotWork, InputError, NoVerdict
from nnrepro.masking import key_line, mask
from nnrepro.runners.client import Reply
from nnrepro.runners.interface import Runner
from nnrepro.text import one_line
from nnrepro.verdict import Outcome, Signature, Stage, Verdict

OUT_OF_MEMORY = re.compile(r"MemoryError|std::bad_alloc|can't allocate memory|Failed to allocate memory")
_NATIVE_LOCATION = re.compile(r"(\w+\.(?:cc|cpp|hpp|cu|h))\"?:(\d+)")
_SIGNAL_OF_CHILD = re.compile(r"died with <Signals\.(\w+)")
_STACK_DUMP_FRAME = re.compile(r"^ *#?\d+ +(?:\S+ +)?0x[0-9a-f]+ +([A-Za-z_][\w:]+)", re.M)
_SIGNAL_HANDLING = re.compile(r"llvm::sys|SignalHandler|^(abort|raise|gsignal|__restore_rt)$")
_PREAMBLE = re.compile(
    r"Exception from \S+:\d+:|Check '[^\n]*' failed at \S+:\d+:|FrontEnd API failed with \w+:?"
    r"|Model wasn't fully converted\. Failed operations detailed log:|callsite\([^\n]*?\):"
)
"""What OpenVINO and MLIR put before every message, and would fill its signature."""
_DUMP = re.compile(r"\n\s*(?:\n|Stack trace|Traceback|Exception raised from)")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _frame(link: dict[str, Any], model_files: Collection[str]) -> str:
    if native := _NATIVE_LOCATION.findall(_headline(link["message"])):
        return ":".join(native[-1])
    for path, function, _ in reversed(link["frames"]):
        if path not in model_files and Path(path).parent != Path(__file__).parent and not path.startswith("<"):
            return f"{Path(path).name}:{function}"
    return ""


def _refused(text: str, patterns: Sequence[str]) -> tuple[str, ...]:
    for pattern in patterns:
        if listed := re.findall(pattern, text, re.M):
            names = {name.strip(" '\".") for names in listed for name in names.split(",")}
            return tuple(sorted(names - {""}))
    return ()


def _headline(message: str) -> str:
    """The message up to its first dump of a graph or a stack."""
    return _DUMP.split(message.strip(), maxsplit=1)[0]


def their_error(reply: Reply) -> str:
    """An exception in the user's own code, with the place where it was raised."""
    assert reply.error
    link = reply.error["chain"][1 if reply.error["chain"][0]["type"] == "TheirError" else 0]
    own = [f for f in link["frames"] if "site-packages" not in f[0] and Path(f[0]).parent != Path(__file__).parent]
    where = f" at {Path(own[-1][0]).name}:{own[-1][2]}" if own else ""
    lines = link["message"].strip().splitlines() or [""]
    said = lines[-1] if "TorchScript" in link["message"] else link["message"]
    return f"{link['type']}{where}: {one_line(said)}"


def raise_if_not_a_verdict(reply: Reply) -> None:
    first = reply.error["chain"][0] if reply.error else None
    if first and first["ours"]:
        if first["type"] == "TheirError":
            raise InputError(f"your model's file raised {their_error(reply)}")
        if first["type"] in ("BadModel", "Unavailable"):
            raise (InputError if first["type"] == "BadModel" else CannotWork)(one_line(first["message"], 500))
        if first["type"] == "NotApplicable":
            raise NoVerdict(one_line(_headline(first["message"])))


def failure(
    reply: Reply, runner: Runner | None = None, names: Collection[str] = (), model_files: Collection[str] = ()
) -> Verdict:
    """`names` are those in the model, and `model_files` its source: neither belongs in a signature."""
    raise_if_not_a_verdict(reply)
    stage = Stage(next(reversed(reply.stages), "import"))

    def verdict(outcome: Outcome, message: str, /, **parts: Any) -> Verdict:
        return Verdict(Signature(outcome, stage, **parts), message, reply.log, reply.stages)

    def crash(name: str) -> Verdict:
        frames = [f for f in _STACK_DUMP_FRAME.findall(reply.log) if not _SIGNAL_HANDLING.search(f)]
        frame = frames[0] if frames else ""
        return verdict(Outcome.CRASH, f"killed by {name}" + (f" in {frame}" if frame else ""), kind=name, frame=frame)

    if reply.limit == "timeout":
        return verdict(Outcome.TIMEOUT, f"no result in {reply.seconds:.3g} s")
    if reply.limit == "memory":
        return verdict(Outcome.MEMORY, "went past the memory limit")
    if reply.code < 0:
        return crash(_signal_name(-reply.code))
    kind, message, frame, said = f"exit status {reply.code}", key_line(reply.log), "", reply.log
    if reply.error:
        first, root = reply.error["chain"][0], reply.error["chain"][-1]
        if first["ours"] and first["type"] == "Fallback":
            return verdict(Outcome.FALLBACK, first["message"], message=mask(first["message"], names))
        if operators := tuple(sorted(reply.error["operators"])):
            return verdict(Outcome.UNSUPPORTED, first["message"], operators=operators)
        if root["type"] == "CalledProcessError":
            if killed := _SIGNAL_OF_CHILD.search(root["message"]):
                return crash(killed[1])
            kind = "exit status " + root["message"].rstrip(".").rpartition(" ")[2]
            message = key_line(reply.log.rpartition("Traceback (most recent call last)")[0])
        else:
            kind, message, frame = root["type"], _headline(root["message"]), _frame(root, model_files)
            said = "\n".join(link["message"] for link in reply.error["chain"])
            if runner and stage in runner.reason_in_log:
                reasons = re.findall(runner.reason_in_log[stage], reply.log, re.M)
                message, said = " ".join([message, *reasons[:1]]), "\n".join([said, *reasons])
    described = f"{kind}: {message}" if message else kind
    if operators := _refused(said, runner.refusals if runner else ()):
        return verdict(Outcome.UNSUPPORTED, described, operators=operators)
    if OUT_OF_MEMORY.search(described):
        return verdict(Outcome.MEMORY, described)
    return verdict(Outcome.ERROR, described, kind=kind, message=mask(_PREAMBLE.sub("", message), names), frame=frame)
