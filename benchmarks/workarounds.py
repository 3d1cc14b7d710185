"""Runners that execute a workaround's printed text, as a user who pastes it would. They use none of blame's hooks."""

import dataclasses

from nnrepro.runners.interface import stage
from nnrepro.runners.worker.jobs import load_runner


def executed(code, **names):
    exec(code, names)
    return names


def onnxruntime_onnx(path, inputs, code):
    import onnxruntime

    session = executed(code, onnxruntime=onnxruntime, path=path)["session"]
    return lambda inputs: session.run(None, inputs)


def openvino_compiled(code, core, **names):
    import openvino

    names = executed(code, openvino=openvino, core=core, **names)
    return names.get("compiled") or core.compile_model(names["model"], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def openvino_onnx(path, inputs, code):
    import openvino

    core = openvino.Core()
    compiled = openvino_compiled(code, core, model=core.read_model(path))
    return lambda inputs: compiled(inputs).to_tuple()


def openvino_torch(module, inputs, code):
    import openvino

    model = openvino.convert_model(module, example_input=inputs, input=[list(x.shape) for x in inputs])
    compiled = openvino_compiled(code, openvino.Core(), model=model, module=module, inputs=inputs)
    return lambda *inputs: compiled([x.numpy() for x in inputs]).to_tuple()


def tvm_run(code, fuse, **names):
    import tvm
    from tvm import relax

    from nnrepro.runners.tvm import _arrays

    target = tvm.target.Target("llvm")
    pipeline = relax.get_default_pipeline(target) if fuse else "default"
    names = executed(code, tvm=tvm, target=target, pipeline=pipeline, **names)
    built = names.get("built") or tvm.compile(names["module"], target, relax_pipeline=pipeline)
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    return lambda arrays: _arrays(main(*map(tvm.runtime.tensor, arrays)))


def tvm_onnx(path, inputs, code, fuse):
    import onnx
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    run = tvm_run(code, fuse, module=relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(path))))
    return lambda inputs: run(inputs.values())


def tvm_torch(module, inputs, code, fuse, decompose):
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    program = torch.export.export(module, inputs)
    imported = None if "module =" in code else from_exported_program(program, run_ep_decomposition=decompose)
    run = tvm_run(code, fuse, program=program, module=imported)
    return lambda *inputs: run([x.contiguous().numpy() for x in inputs])


def runner_for(name):
    """Return the compiler's own runner, with one more option: the `code` to execute."""
    real = load_runner(name)

    def inductor_torch(module, inputs, flags, code, dynamic_axes=(), several_calls=False, backward=False, **options):
        import torch

        stage("compile")
        facts = {"dynamic_axes": dynamic_axes, "several_calls": several_calls, "backward": backward}
        if "compiled =" in code:
            return executed(code, torch=torch, model=module)["compiled"]
        executed(code)
        return real.compile_torch(module, inputs, flags=flags, **facts, **options)

    compile_onnx, compile_torch = {
        "onnxruntime": (onnxruntime_onnx, None),
        "openvino": (openvino_onnx, openvino_torch),
        "tvm": (tvm_onnx, tvm_torch),
        "inductor": (None, inductor_torch),
    }[name]
    options = {**real.options, "code": ["none"]}
    return dataclasses.replace(real, compile_onnx=compile_onnx, compile_torch=compile_torch, options=options)
