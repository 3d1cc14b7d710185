"""A private compiler. This one is ONNX Runtime at a chosen level, so that the example runs anywhere."""

from nnrepro.runners.interface import Runner, stage


def prepare(kind):
    import onnxruntime  # noqa: F401


def compile_onnx(path, inputs, level):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level.upper()}")
    stage("compile")
    session = ort.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)


RUNNER = Runner(
    name="acme",
    distribution="onnxruntime",
    install="pip install onnxruntime",
    prepare=prepare,
    compile_onnx=compile_onnx,
    options={"level": ["extended", "basic"]},
    refusals=[r"Could not find an implementation for (\w+)"],
)
