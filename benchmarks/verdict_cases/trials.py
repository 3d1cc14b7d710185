"""Checks one model on healthy compilers, and then with each planted fault."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from nnrepro.core.arrays import is_float
from nnrepro.core.errors import NoVerdict
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file
from nnrepro.reducer.driver.pieces import check_closely
from verdict_cases import onnx_models
from verdict_cases.catalogue import NOT_HEALTHY
from verdict_cases.faults import SMALL_FACTOR, KernelFault, Output, OutputFault, factor_fault, last_ops, output_faults

HERE = Path(__file__).parent
OUTPUT_FAULTS = 3
"""How many gross faults, and how many subtle ones, are drawn for the outputs of each model in each dtype."""
PAST_RESOLUTION = 1.05
"""A stated resolution is tested with a factor this much larger."""


@dataclass(frozen=True)
class Trial:
    name: str
    dtype: str
    kind: str
    """healthy, gross, subtle, or resolution for a factor that is just past the stated resolution."""
    outcomes: dict[str, str]
    """By judge: nnrepro and its peers."""
    message: str
    resolution: float | None
    is_promised: bool = False
    """Whether the fault is a factor that is larger than the resolution of the healthy run."""


def _bytes_of(runs):
    return [array.tobytes() for run in runs for part in ("outputs", "inputs", "state") for array in run.get(part, [])]


class Bench:
    """Runs the trials of one model in one dtype. The judge's workers are a `Rig`."""

    def __init__(self, judge, name, dtype, fragment, peers=None):
        self._judge = judge
        self._name = name
        self._dtype = dtype
        self._peers = peers
        self.fragment = fragment
        self.healthy = {}
        """The runs and the resolution of each compiler that raised no alarm."""
        judge.workers.replies.clear()

    def _check(self, compiler, fault):
        rig = self._judge.workers
        rig.begin(fault)
        try:
            verdict = check_closely(self._judge, Case(self.fragment, parse_compiler(compiler)))
            outcome, message, resolution = str(verdict.outcome), verdict.message, verdict.resolution
        except NoVerdict as error:
            outcome, message, resolution = "no verdict", str(error), None
        runs = rig.whole.value if rig.whole else None
        outcomes = {"nnrepro": outcome}
        if self._peers and runs:
            outcomes |= self._peers.outcomes(runs)
        return runs, outcomes, message, resolution

    def without_fault(self, compiler):
        runs, outcomes, message, resolution = self._check(compiler, None)
        if outcomes["nnrepro"] in ("pass", "inconclusive"):  # after an alarm, any fault would count as caught
            self.healthy[compiler] = runs, resolution
        return Trial(f"{self._name} {self._dtype} on {compiler}", self._dtype, "healthy", outcomes, message, resolution)

    def with_fault(self, compiler, fault, kind=None):
        """Yield the trial, unless the fault leaves the results as they were."""
        healthy_runs, stated = self.healthy[compiler]
        runs, outcomes, message, resolution = self._check(compiler, fault)
        if runs and _bytes_of(runs) == _bytes_of(healthy_runs):
            return
        name, is_promised = f"{self._name} {self._dtype} on {compiler}: {fault.name}", False
        if isinstance(fault, OutputFault):
            name += f" in {fault.part}[{fault.position}]"
            is_promised = None not in (fault.factor, stated) and abs(fault.factor - 1) > stated
        kind = kind or ("gross" if fault.is_gross else "subtle")
        yield Trial(name, self._dtype, kind, outcomes, message, resolution, is_promised)

    def with_bad_torch_kernel(self, fault):
        _, outcomes, message, resolution = self._check(f"{HERE / 'bad_kernel.py'}:fault={fault}", None)
        kind = "gross" if fault.endswith("@swap") else "subtle"
        return Trial(f"{self._name} {self._dtype} on eager: {fault}", self._dtype, kind, outcomes, message, resolution)

    def outputs(self, compiler):
        runs, _ = self.healthy[compiler]
        for position, array in enumerate(runs[0]["outputs"]):
            op = last_ops(self.fragment.model)[position] if self.fragment.kind == "onnx" else ""
            yield Output(position, array, op)


def _prepare(judge, model, dtype, seed, folder, with_peers):
    peers = None
    if with_peers:
        from verdict_cases.peers import Peers  # importing PyTorch takes seconds
    if model.is_torch:
        path = folder / f"{model.name}_{dtype}.py"
        entry = f"\n\ndef build():\n    return make({model.name!r}, {dtype!r}, {seed})\n"
        path.write_text((HERE / "torch_models.py").read_text() + entry)
        fragment = load_file(path)
        if with_peers:
            peers = Peers.for_torch(model.name, dtype, seed)
    else:
        graph = model.source(np.random.default_rng(seed))
        built, inputs = onnx_models.build(graph, dtype)
        path = folder / f"{model.name}_{dtype}.onnx"
        onnx.save(built, path)
        fragment = load_file(path, inputs=inputs)
        if with_peers:
            peers = Peers.for_onnx(graph, dtype)
    return Bench(judge, model.name, dtype, fragment, peers)


def _faults_in_outputs(bench, model, dtype, rng):
    for is_gross in (True, False):
        compiler = str(rng.choice(list(bench.healthy)))
        faults = [
            fault
            for output in bench.outputs(compiler)
            for fault in output_faults(output, model, dtype)
            if fault.is_gross == is_gross
        ]
        for index in rng.permutation(len(faults))[:OUTPUT_FAULTS]:
            yield from bench.with_fault(compiler, faults[index])


def _faults_in_kernels(bench, model, dtype):
    for kernel in model.kernels:
        for kind in ("swap", f"x{SMALL_FACTOR[dtype]}"):
            if model.is_torch:
                yield bench.with_bad_torch_kernel(f"{kernel}@{kind}")
            else:
                yield from bench.with_fault(next(iter(bench.healthy)), KernelFault(f"{kernel}@{kind}"))


def _faults_in_calls(bench, model, dtype, seed):
    """Lose a PyTorch model's write, or go wrong only after the first runs."""
    from verdict_cases.torch_models import make, to_array

    module, inputs = make(model.name, dtype, seed)
    faults = [OutputFault("zeros from the third run", True, np.zeros_like, first_run=2)]
    if model.name == "WritesToInput":
        faults.append(OutputFault("lost write", True, lambda array: to_array(inputs[0]), part="inputs"))
    if model.name == "WritesToBuffer":
        faults.append(OutputFault("lost write", True, lambda array: to_array(module.average), part="state"))
    for fault in faults:
        yield from bench.with_fault("torchscript", fault)


def _past_the_resolution(bench, rng):
    compiler = str(rng.choice(list(bench.healthy)))
    _, stated = bench.healthy[compiler]
    for output in bench.outputs(compiler):
        if stated and is_float(output.array):
            factor = 1 + rng.choice([-1, 1]) * PAST_RESOLUTION * stated
            yield from bench.with_fault(compiler, factor_fault(float(factor), output), "resolution")


def trials_of(judge, model, dtype, seed, folder, only_on=None, with_peers=True):
    """Yield every trial of a model in one dtype. The seed decides its values, and which faults are drawn."""
    compilers = [
        compiler
        for compiler in model.compilers(dtype)
        if (model.name, dtype, compiler) not in NOT_HEALTHY and (not only_on or compiler in only_on)
    ]
    if not compilers:
        return
    bench = _prepare(judge, model, dtype, seed, folder, with_peers)
    for compiler in compilers:
        yield bench.without_fault(compiler)
    if not bench.healthy:
        return
    rng = np.random.default_rng([seed, zlib.crc32(f"{model.name} {dtype}".encode())])
    yield from _faults_in_outputs(bench, model, dtype, rng)
    yield from _faults_in_kernels(bench, model, dtype)
    if "torchscript" in bench.healthy:
        yield from _faults_in_calls(bench, model, dtype, seed)
    yield from _past_the_resolution(bench, rng)


def trials_of_whole_model(judge, path, faults, folder):
    """Yield the trials of a full-size float32 model, after converting it to float16. No peer judges these."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    onnx.save(half, folder / path.name)
    bench = Bench(judge, path.stem, "float16", load_file(folder / path.name, inputs=load_file(path).inputs))
    yield bench.without_fault("onnxruntime")
    if bench.healthy:
        for fault in faults:
            yield from bench.with_fault("onnxruntime", KernelFault(fault))
