"""IREE on its LLVM CPU backend."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import Any, Callable

from nnrepro.runners.interface import Runner, plainly, stage

FLAGS = "--iree-hal-target-backends=llvm-cpu --iree-llvmcpu-target-cpu=host"


def prepare(kind: str) -> None:
    import iree.compiler.tools.binaries
    import iree.runtime

    if kind == "torch":
        import iree.turbine.aot

        from nnrepro.runners.torch_export import import_exporter

        import_exporter()
    else:
        import iree.compiler.tools.import_onnx.__main__  # noqa: F401


@plainly(lambda arrays, dtypes: arrays)
def _with_signs(arrays: list[Any], dtypes: list[str]) -> list[Any]:
    """IREE's integers have no sign: uint8 comes back as int8."""
    unsigned = {index for index, dtype in enumerate(dtypes) if dtype.startswith("uint")}
    return [a.view(f"u{a.itemsize}") if i in unsigned and a.dtype.kind == "i" else a for i, a in enumerate(arrays)]


def _compile(dtypes: list[str]) -> Callable[[list[Any]], list[Any]]:
    import iree.runtime
    import numpy as np
    from iree.compiler.tools.binaries import find_tool

    stage("compile")
    # Left alone, IREE narrows float64. The flag that stops it breaks some float32 models, so only these get it.
    wide = ["--iree-input-demote-f64-to-f32=false"] * (b",f64>" in Path("model.mlir").read_bytes())
    subprocess.run([find_tool("iree-compile"), "model.mlir", *FLAGS.split(), *wide, "-o", "model.vmfb"], check=True)
    stage("run")
    module = iree.runtime.load_vm_flatbuffer_file("model.vmfb", driver="local-task")
    names = [name for name in module.vm_module.function_names if not name.startswith("__") and "$" not in name]

    def run(arrays: list[Any]) -> list[Any]:
        results = module[names[0]](*arrays)
        results = results if isinstance(results, (tuple, list)) else [results]
        return _with_signs([np.array(result.to_host()) for result in results], dtypes)

    return run


def compile_onnx(path: str, inputs: dict[str, Any]) -> Callable[..., Any]:
    import onnx
    from iree.compiler.tools.import_onnx import __main__ as importer

    importer.main(importer.parse_arguments([path, "-o", "model.mlir"]))
    codes = [output.type.tensor_type.elem_type for output in onnx.load(path, load_external_data=False).graph.output]
    run = _compile([onnx.TensorProto.DataType.Name(code).lower() for code in codes])
    return lambda inputs: run(list(inputs.values()))


def compile_torch(module: Any, inputs: tuple[Any, ...]) -> Callable[..., Any]:
    from iree.turbine import aot

    from nnrepro.runners.torch_export import export
    from nnrepro.runners.torch_models import dtype_name, tensors_in, to_numpy

    program = export(module, inputs)  # only for its dtypes: given a program, Turbine would not decompose it
    results = [node.meta.get("val") for node in program.graph.output_node().args[0] if node is not None]
    aot.export(module, args=inputs).save_mlir("model.mlir")
    run = _compile([dtype_name(tensor) for tensor in tensors_in(results)])
    return lambda *inputs: run([to_numpy(tensor) for tensor in inputs])


RUNNER = Runner(
    name="iree",
    distribution="iree-base-compiler",
    install="pip install iree-base-compiler iree-base-runtime iree-turbine",
    requirements=lambda release: [f"iree-base-runtime=={release}"],
    prepare=prepare,
    compile_onnx=compile_onnx,
    compile_torch=compile_torch,
    refusals=[r"failed to legalize operation 'torch\.operator'[^\n]*?name = \"([\w.]+)\""],
)
