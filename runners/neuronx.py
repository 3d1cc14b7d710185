"""AWS Neuron for Inf2 and Trainium: torch-neuronx and neuronx-cc. It compiles with no device."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from typing import Any, Callable

from nnrepro.runners.interface import Fallback, Runner, stage
from nnrepro.runners.neuron import on_device, require_program


def prepare(kind: str) -> None:
    import torch_neuronx  # noqa: F401


def compile_torch(module: Any, inputs: tuple[Any, ...], target: str) -> Callable[..., Any] | None:
    import torch_neuronx

    require_program("neuronx-cc")
    flags: dict[str, Any] = {"compiler_workdir": os.path.abspath("neuronx")}
    if target != "local":
        flags.update(cpu_backend=True, compiler_args=["--target", target])
    elif not glob.glob("/dev/neuron*"):
        flags.update(cpu_backend=True, compiler_args=["--target", "trn1"])
    stage("compile")
    try:
        # With no partitioner, the graph is compiled whole or not at all.
        traced = torch_neuronx.trace(module, tuple(tensor.clone() for tensor in inputs), **flags)
    except RuntimeError as error:
        if killed := re.search(r"neuronx-cc failed with (-\d+)", str(error)):
            raise subprocess.CalledProcessError(int(killed[1]), "neuronx-cc") from None
        raise
    if "neuron::forward" not in str(traced.inlined_graph):
        raise Fallback("the traced model holds no Neuron graph")
    return None if "cpu_backend" in flags else on_device(traced, inputs)


RUNNER = Runner(
    name="neuronx",
    distribution="torch-neuronx",
    modules=["torch_neuronx.xla_impl"],  # the package of this name on PyPI is an empty placeholder
    install="torch-neuronx and neuronx-cc, from AWS",
    on_pypi=False,
    prepare=prepare,
    compile_torch=compile_torch,
    options={"target": ["local"]},
    reason_in_log={"compile": r"(?:\[neuronx-cc\]: +Error (?:message|class): +|(?=\[[A-Z_]{3,}\d{3}\] ))(\S.*)"},
    precision="bfloat16",  # whether neuronx-cc casts float32 to it by default depends on the release
    tried=False,
)
