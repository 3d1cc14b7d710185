"""AWS Neuron for Inf1: torch-neuron and neuron-cc. It compiles with no device."""

from __future__ import annotations

import glob
import logging
import logging.handlers
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from typing import Any, Callable

from nnrepro.runners.interface import (
    COMPILE_ONLY,
    DEVICE,
    Fallback,
    IssueForm,
    NotApplicable,
    Runner,
    Unavailable,
    Unsupported,
    left_to_host,
    partly_on_host,
    stage,
)
from nnrepro.runners.worker.flags import as_arguments
from nnrepro.runners.worker.torch_trace import RUN_REASON

NO_RUNTIME = re.compile(r"Neuron runtime (cannot|could not) be initialized", re.I)
COUNTS = re.compile(r"\(post-compilation\) before = (\d+), compiled = (\d+)")
SIGNALS = {"(SIG_ABORT)": signal.SIGABRT, "(SEGFAULT)": signal.SIGSEGV}
"""When its compiler dies, Neuron logs one of these words, and no return code."""


def prepare(kind: str) -> None:
    import torch_neuron  # noqa: F401


def has_device() -> bool:
    return bool(glob.glob("/dev/neuron*"))


def require_program(name: str) -> None:
    """Put the SDK's compiler on the PATH, where it is missing if the environment was not activated."""
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
    if not shutil.which(name):
        raise Unavailable(f"{name} is not on the PATH or beside {sys.executable}; install it there")


def on_device(traced: Any, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
    """Return a function that runs the traced model, or None if there is no device or no runtime for it."""
    from nnrepro.runners.worker.torch_models import tensors_in, to_numpy

    if not has_device():
        return None
    stage("run")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            traced(*[tensor.clone() for tensor in inputs])
        except RuntimeError as error:
            if NO_RUNTIME.search(str(error)):
                return None
            if "NERR_RESOURCE_NC" in str(error):
                raise NotApplicable("the model compiles, but every NeuronCore is in use by another process") from None
            raise
    # Without a runtime, a model may only warn, and return tensors of the right shape that nothing calculated.
    if any(NO_RUNTIME.search(str(warning.message)) for warning in warned):
        return None
    return lambda *inputs: [to_numpy(tensor) for tensor in tensors_in(traced(*inputs))]


def _failure_of_subgraph(log: str, records: list[logging.LogRecord]) -> BaseException:
    """Return the exception that stands for a failure which Neuron caught and only logged."""
    if "Please check that neuron-cc is installed" in log:
        return Unavailable("torch-neuron cannot load neuron-cc; install neuron-cc[tensorflow] beside it")
    if "(SIG_KILL)" in log:
        return MemoryError("neuron-cc was killed, which is usually for lack of memory")
    statuses = [-number for word, number in SIGNALS.items() if word in log]
    statuses += map(int, re.findall(r"Compile command returned: (-?[1-9]\d*)", log))
    if statuses and statuses[0] < 0:
        return subprocess.CalledProcessError(statuses[0], "neuron-cc")
    if statuses:
        return RuntimeError(f"neuron-cc failed with {statuses[0]}")
    errors = [record for record in records if record.levelno >= logging.ERROR]
    if not errors:
        return RuntimeError("torch.neuron.trace failed")
    if errors[0].exc_info and errors[0].exc_info[1]:
        return errors[0].exc_info[1]
    return RuntimeError(errors[0].getMessage())


def _read_log(records: list[logging.LogRecord]) -> None:
    """Raise any failure that the log tells of. If only a part of the model is on Neuron, say so and carry on."""
    log = "\n".join(record.getMessage() for record in records)
    if "falling back to native python function call" in log:
        raise _failure_of_subgraph(log, records)
    refused = re.findall(r"=> (\S+): \d+ \[not supported\]", log)
    # That table comes only after a compilation. This line comes even if nothing is fused.
    for line in re.findall(r"that are not compiled by neuron-cc: (.*)", log):
        refused += re.findall(r"\w+::\w+", line)
    counts = COUNTS.search(log)
    if refused and not (counts and int(counts[2])):
        raise Unsupported(*sorted(set(refused)))
    if "No operator is placed on Neuron runtime" in log or (counts and not int(counts[2])):
        raise Fallback("Neuron left every operator to the CPU")
    if refused:
        left_to_host(refused)
    elif counts and int(counts[2]) < int(counts[1]):
        partly_on_host(f"Neuron compiled {counts[2]} of {counts[1]} operators, and left the rest to the CPU")


def compile_torch(
    module: Any, inputs: tuple[Any, ...], partition: str, flags: dict[str, Any]
) -> Callable[..., Any] | None:
    import torch_neuron

    require_program("neuron-cc")
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("Neuron").addHandler(log)
    logging.getLogger("Neuron").setLevel(logging.INFO)
    keywords: dict[str, Any] = {"compiler_workdir": os.path.abspath("neuron"), "strict": False}
    if partition == "forced":
        keywords.update(minimum_segment_size=1, single_fusion_ratio_threshold=1.0)
    if flags:
        keywords.update(compiler_args=as_arguments(flags))
    stage("compile")
    try:
        traced = torch_neuron.trace(module, tuple(tensor.clone() for tensor in inputs), **keywords)
    except RuntimeError as error:
        if "No operations were successfully partitioned" not in str(error):
            raise
        _read_log(log.buffer)
        raise Fallback("Neuron left every operator to the CPU") from None
    _read_log(log.buffer)
    if not any(COUNTS.search(record.getMessage()) for record in log.buffer):
        raise NotApplicable("Neuron's log does not say how many operators it compiled")
    return on_device(traced, inputs)


ISSUE_FORM = IssueForm(
    "aws-neuron/aws-neuron-sdk",
    {
        "Describe the bug": "{about}",
        "Model Name": "{model}",
        "Describe the workload type": "Inference",
        "Instance Type": "",
        "Release version": "{environment}",
        "Reproduction Steps": "{steps}",
        "Logs": "{log}",
    },
)

RUNNER = Runner(
    name="neuron",
    distribution="torch-neuron",
    modules=["torch_neuron.convert"],  # the package of this name on PyPI is an empty placeholder
    install="torch-neuron and neuron-cc, from AWS",
    on_pypi=False,
    prepare=prepare,
    compile_torch=compile_torch,
    options={"partition": ["forced", "default"]},
    reason_in_log={"compile": r"\[neuron-cc\]: +Error (?:message|class): +(\S.*)", "run": RUN_REASON},
    takes_torchscript=True,
    precision="bfloat16",  # neuron-cc casts float32 to it
    runs_on=lambda options: DEVICE if has_device() else COMPILE_ONLY,
    licence="AWS Neuron License Agreement",
    tried=False,
    variables=["NEURON_"],
    chip=lambda options: "Inf1",
    issue_form=ISSUE_FORM,
)
