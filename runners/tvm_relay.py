"""Apache TVM's Relay, which ends with release 0.19, on LLVM."""

from __future__ import annotations

from typing import Any, Callable

from nnrepro.runners.interface import Runner, stage

REFUSALS = [
    r"operators are not supported for frontend ONNX: ([^\n]+)",
    r"The following operators are not implemented: \[([^\]]+)\]",
]


def prepare(kind: str) -> None:
    import tvm.relay  # noqa: F401

    if kind == "onnx":
        import onnx  # noqa: F401


def import_onnx(path: str, inputs: dict[str, Any]) -> Any:
    import onnx
    from tvm import relay

    return relay.frontend.from_onnx(onnx.load(path), shape={name: array.shape for name, array in inputs.items()})


def named_arrays(tensors: tuple[Any, ...]) -> dict[str, Any]:
    from nnrepro.runners.torch_models import to_numpy

    return {f"input_{position}": to_numpy(tensor) for position, tensor in enumerate(tensors)}


def import_torch(module: Any, inputs: tuple[Any, ...]) -> Any:
    from tvm import relay

    from nnrepro.runners.torch_trace import trace

    types = [(name, (array.shape, array.dtype.name)) for name, array in named_arrays(inputs).items()]
    return relay.frontend.from_pytorch(trace(module, inputs), types)


def run_graph(library: Any, inputs: dict[str, Any]) -> list[Any]:
    import tvm
    from tvm.contrib import graph_executor

    graph = graph_executor.GraphModule(library["default"](tvm.cpu()))
    for name, array in inputs.items():
        if graph.get_input_index(name) >= 0:  # an unused input is dropped
            graph.set_input(name, array)
    graph.run()
    return [graph.get_output(index).numpy() for index in range(graph.get_num_outputs())]


def _arrays(result: Any) -> list[Any]:
    return [result.numpy()] if hasattr(result, "numpy") else [array for item in result for array in _arrays(item)]


def _compile(module: Any, params: Any, executor: str) -> Callable[[dict[str, Any]], list[Any]]:
    import tvm
    from tvm import relay
    from tvm.runtime.vm import VirtualMachine

    stage("compile")
    with tvm.transform.PassContext(opt_level=3):
        if executor == "graph":
            library = relay.build(module, target="llvm", params=params)
            return lambda inputs: run_graph(library, inputs)
        executable = relay.vm.compile(module, target="llvm", params=params)
        return lambda inputs: _arrays(VirtualMachine(executable, tvm.cpu()).run(**inputs))


def compile_onnx(path: str, inputs: dict[str, Any], executor: str) -> Callable[..., Any]:
    imported, params = import_onnx(path, inputs)
    return _compile(imported, params, executor)


def compile_torch(module: Any, inputs: tuple[Any, ...], executor: str) -> Callable[..., Any]:
    imported, params = import_torch(module, inputs)
    run = _compile(imported, params, executor)
    return lambda *inputs: run(named_arrays(inputs))


RUNNER = Runner(
    name="tvm-relay",
    distribution="apache-tvm",
    modules=["tvm.relay"],
    install="TVM 0.19 or earlier, built from source",
    on_pypi=False,
    prepare=prepare,
    compile_onnx=compile_onnx,
    compile_torch=compile_torch,
    options={"executor": ["vm", "graph"]},  # the graph executor takes no dynamic shapes or control flow
    refusals=REFUSALS,
    takes_torchscript=True,
    tried=False,
)
