"""How the time and memory of `check`, `reduce` and `fix` grow with a model: `python benchmarks/scale.py [ROW...]`.

Each model is a chain of residual layers. `check` gets it as it is. The others get it with the wrong values of
`ort_layernorm_any_exponent` a third of the way along, so no message says where to look.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from measure import BIN, measure
from onnx import TensorProto, helper, numpy_helper
from tabulate import tabulate

ROWS = {"ops": [(300, 16), (3000, 16)], "weights": [(60, 648), (60, 2048)]}
"""Two models each, as their layers and their width. The second has ten times the ops, or the weights."""
BUG = """bug () => () <float four = {4}, float epsilon = {0.001}, int64[1] last = {-1}> {
    mean = ReduceMean(INPUT, last)
    centred = Sub(INPUT, mean)
    powers = Pow(centred, four)
    spread = ReduceMean(powers, last)
    shifted = Add(spread, epsilon)
    root = Sqrt(shifted)
    unit = Div(centred, root)
    scaled = Mul(unit, gain)
    normed = Add(scaled, gain)
}"""


def chain(folder, layers, width, has_bug):
    """Write the model with its weights as external data."""
    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    folder.mkdir()
    with open(folder / "weights.bin", "wb") as data:
        for layer in range(layers):
            array = rng.standard_normal((width, width), np.float32) / np.float32((width * layers) ** 0.5)
            weights.append(TensorProto(name=f"w{layer}", dims=array.shape, data_type=1, data_location=1))
            for key, value in (("location", "weights.bin"), ("offset", data.tell()), ("length", array.nbytes)):
                weights[-1].external_data.add(key=key, value=str(value))
            data.write(array.data)
            nodes.append(helper.make_node("MatMul", [last, f"w{layer}"], [f"m{layer}"]))
            nodes.append(helper.make_node("Tanh", [f"m{layer}"], [f"t{layer}"]))
            nodes.append(helper.make_node("Add", [last, f"t{layer}"], [last := f"a{layer}"]))
            if has_bug and layer == layers // 3:
                bug, last = onnx.parser.parse_graph(BUG.replace("INPUT", last)), "normed"
                nodes += bug.node
                weights += [*bug.initializer, numpy_helper.from_array(np.ones(width, np.float32), "gain")]
    x, y = (helper.make_tensor_value_info(name, 1, [1, 16, width]) for name in ("x", last))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])
    (folder / "chain.onnx").write_bytes(model.SerializeToString())
    return folder / "chain.onnx"


def timed(command, layers, width):
    """Return the model's megabytes, and the measurement."""
    with tempfile.TemporaryDirectory() as scratch:
        model = chain(Path(scratch, "model"), layers, width, has_bug=command != "check")
        size = sum(file.stat().st_size for file in model.parent.iterdir())
        output = [] if command == "check" else ["-o", Path(scratch, "result")]
        run = measure([BIN / "nnrepro", command, model, "-c", "onnxruntime", *output], Path(scratch, "log"))
        assert run.code == 0, Path(scratch, "log").read_text()
        return size / 1e6, run


def main(names):
    rows = []
    for name in names or ROWS:
        for command in ("check", "reduce", "fix"):
            (_, small), (size, large) = (timed(command, *model) for model in ROWS[name])
            seconds = [small.seconds, large.seconds, large.seconds / small.seconds]
            rows.append([name, command, *seconds, *map(round, (size, large.peak / 1e6, large.together / 1e6))])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Ten times the", "Command", "Seconds", "Then", "Times as long", "Model MB", "Peak MB", "All processes"]
    print(tabulate(rows, header, "github", intfmt=",", floatfmt=".1f"))


if __name__ == "__main__":
    main(sys.argv[1:])
