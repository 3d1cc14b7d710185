"""Reduces a sum of many parallel ops, of which 8 together are a planted fault: `python benchmarks/wide.py [WIDTH...]`.

As a runner file it is the compiler with that fault: ONNX Runtime, but wrong where all 8 are present.
"""

import sys
import tempfile
from pathlib import Path

import onnx

from nnrepro.runners.interface import Runner, stage

CULPRITS, CULPRIT_SLOPE = 8, 0.75


def prepare(kind):
    import onnxruntime  # noqa: F401


def compile_onnx(path, inputs):
    import onnxruntime

    stage("compile")
    slopes = [attribute.f for node in onnx.load(path).graph.node for attribute in node.attribute]
    error = int(slopes.count(CULPRIT_SLOPE) >= CULPRITS)
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: [output + error for output in session.run(None, inputs)]


RUNNER = Runner(
    name="eight-together",
    distribution="onnxruntime",
    install="pip install onnxruntime",
    prepare=prepare,
    compile_onnx=compile_onnx,
)


def wide_model(width):
    culprits = range(width // 20, width, width // CULPRITS)[:CULPRITS]
    lines = [f"t{n} = LeakyRelu<alpha = {CULPRIT_SLOPE if n in culprits else 0.125}>(x)" for n in range(width)]
    lines.append(f"y = Sum({', '.join(f't{n}' for n in range(width))})")
    header = '<ir_version: 9, opset_import: ["": 20]> wide (float[4] x) => (float[4] y)'
    return onnx.parser.parse_model(header + "{" + "\n".join(lines) + "}")


def measured(width, scratch):
    from measure import compiler_share, nnrepro_reduce

    model, folder = scratch / f"{width}.onnx", scratch / str(width)
    onnx.save(wide_model(width), model)
    run, result = nnrepro_reduce(model, folder, "-c", __file__)
    figures = [result[key] for key in ("ops_after", "checks", "explain_checks")]
    return [width, *figures, run.seconds, compiler_share(folder, run.seconds)]


def main(widths):
    from tabulate import tabulate

    Path("out").mkdir(exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="wide-", dir="out"))
    rows = [measured(width, scratch) for width in widths]
    header = ["Width", "Reduced", "Checks", "To explain", "Seconds", "Compiler"]
    print(tabulate(rows, header, "github", intfmt=",", floatfmt=".1f"))


if __name__ == "__main__":
    main([int(width) for width in sys.argv[1:]] or [200, 2000])
