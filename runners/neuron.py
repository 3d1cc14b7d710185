"""AWS Neuron for Inf1: torch-neuron and neuron-cc. It compiles with no device."""

from __future__ import annotations

import glob
import logging
import logging.handlers
import os
import re
import shutil
import subprocess
import sys
import warnings
from typing import Any, Callable

from nnrepro.runners.interface import Fallback, NotApplicable, Runner, Unavailable, Unsupported, stage

NO_RUNTIME = re.compile(r"Neuron runtime (cannot|could not) be initialized", re.I)


def prepare(kind: str) -> None:
    import torch_neuron  # noqa: F401


def require_program(name: str) -> None:
    """The SDK looks for its compiler on the PATH, which lacks an environment that was not activated."""
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
    if not shutil.which(name):
        raise Unavailable(f"{name} is not on the PATH or beside {sys.executable}; install it there")


def on_device(traced: Any, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
    """Without a runtime, a model may only warn, and return tensors of the right shape that nothing calculated."""
    from nnrepro.runners.torch_models import tensors_in, to_numpy

    if not glob.glob("/dev/neuron*"):
        return None
    stage("run")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            traced(*[tensor.clone() for tensor in inputs])
        except RuntimeError as error:
            if NO_RUNTIME.search(str(error)):
                return None
            raise
    if any(NO_RUNTIME.search(str(warning.message)) for warning in warned):
        return None
    return lambda *inputs: [to_numpy(tensor) for tensor in tensors_in(traced(*inputs))]


def _require_compiled(records: list[logging.LogRecord]) -> bool:
    """Raises what the log tells of: a subgraph's failure is only logged. Returns whether it counted the operators."""
    log = "\n".join(record.getMessage() for record in records)
    if "falling back to native python function call" in log:
        for status in map(int, re.findall(r"Compile command returned: (-?\d+)", log)):
            if status < 0:
                raise subprocess.CalledProcessError(status, "neuron-cc")
            if status > 0:
                raise RuntimeError(f"neuron-cc failed with {status}")
        errors = [record for record in records if record.levelno >= logging.ERROR]
        swallowed = errors[0].exc_info[1] if errors and errors[0].exc_info else None
        raise swallowed or RuntimeError(errors[0].getMessage() if errors else "torch.neuron.trace failed")
    if refused := re.findall(r"=> (\S+): \d+ \[not supported\]", log):
        raise Unsupported(*sorted(set(refused)))
    counts = re.search(r"\(post-compilation\) before = (\d+), compiled = (\d+)", log)
    if counts and int(counts[2]) < max(int(counts[1]), 1):
        raise Fallback(f"Neuron compiled {counts[2]} of {counts[1]} operators, and left the rest to the CPU")
    return bool(counts)


def compile_torch(module: Any, inputs: tuple[Any, ...], partition: str) -> Callable[..., Any] | None:
    import torch_neuron

    require_program("neuron-cc")
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("Neuron").addHandler(log)
    logging.getLogger("Neuron").setLevel(logging.INFO)
    flags: dict[str, Any] = {"compiler_workdir": os.path.abspath("neuron"), "strict": False}
    if partition == "forced":
        flags.update(minimum_segment_size=1, single_fusion_ratio_threshold=1.0)
    stage("compile")
    try:
        traced = torch_neuron.trace(module, tuple(tensor.clone() for tensor in inputs), **flags)
    except RuntimeError as error:
        if "No operations were successfully partitioned" not in str(error):
            raise
        _require_compiled(log.buffer)
        raise Fallback("Neuron left every operator to the CPU") from None
    if not _require_compiled(log.buffer):
        raise NotApplicable("Neuron's log does not say how many operators it compiled")
    return on_device(traced, inputs)


RUNNER = Runner(
    name="neuron",
    distribution="torch-neuron",
    modules=["torch_neuron.convert"],  # the package of this name on PyPI is an empty placeholder
    install="torch-neuron and neuron-cc, from AWS",
    on_pypi=False,
    prepare=prepare,
    compile_torch=compile_torch,
    options={"partition": ["forced", "default"]},
    reason_in_log={"compile": r"\[neuron-cc\]: +Error (?:message|class): +(\S.*)"},
    takes_torchscript=True,
    precision="bfloat16",  # neuron-cc casts float32 to it
    tried=False,
)
