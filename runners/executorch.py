"""ExecuTorch, with the XNNPACK delegate or with its portable kernels alone."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable

from nnrepro.runners.interface import Fallback, Runner, stage


def import_lowering() -> None:
    from nnrepro.runners.torch_export import import_exporter

    import_exporter()
    import executorch.exir.passes.sym_shape_eval_pass  # noqa: F401

    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # dozens a check, and they bury the log


def prepare(kind: str) -> None:
    import_lowering()
    import executorch.backends.xnnpack.partition.xnnpack_partitioner  # noqa: F401

    # XNNPACK's passes export their patterns on first use, which would otherwise cost every check seconds.
    with contextlib.suppress(ImportError, AttributeError):
        from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa

        bilinear_2d.get_graphs_dict()
        sdpa.get_graphs()


def require_delegated(edge: Any, delegate: str) -> None:
    """A partitioner that takes nothing is no error to ExecuTorch."""
    if not any("call_delegate" in str(node.target) for node in edge.exported_program().graph.nodes):
        raise Fallback(f"no operator was delegated to {delegate}")


def compile_torch(module: Any, inputs: tuple[Any, ...], delegate: str) -> Callable[..., Any]:
    from executorch.exir import to_edge_transform_and_lower

    from nnrepro.runners.torch_export import export

    program = export(module, inputs)
    stage("compile")
    if delegate == "xnnpack":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        require_delegated(edge, "XNNPACK")
    else:
        edge = to_edge_transform_and_lower(program)
    edge.to_executorch().save("model.pte")
    stage("run")
    from executorch.runtime import Runtime  # it starts a thread pool, so it cannot be imported before the fork

    from nnrepro.runners.torch_models import tensors_in, to_numpy

    method = Runtime.get().load_program("model.pte").load_method("forward")
    return lambda *inputs: [to_numpy(tensor) for tensor in tensors_in(method.execute(inputs))]


RUNNER = Runner(
    name="executorch",
    distribution="executorch",
    install="pip install executorch",
    prepare=prepare,
    compile_torch=compile_torch,
    options={"delegate": ["xnnpack", "portable"]},
    refusals=[
        r"Operator torch\._ops\.([\w.]+) is not in Core ATen opset",
        r"Missing operator: \[\d+\] ([\w:.]+)",
        r"Missing out variants: \{([^}]+)\}",
        r"should be (contiguous or channels-last)",
    ],
    reason_in_log={"run": r"^\[(?!cpuinfo|threadpool)\w+\.(?:cpp|h):\d+\] (.+)"},
)
