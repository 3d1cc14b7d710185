"""How time grows with a model's ops, and memory with its weights: `python benchmarks/scale.py`.

Each model is a chain with a real ONNX Runtime bug buried a third of the way along.
"""

import tempfile
from pathlib import Path

import numpy as np
from measure import nnrepro_reduce
from onnx import TensorProto, helper, numpy_helper
from tabulate import tabulate


def chain(folder, layers, width):
    """Layers of MatMul and Tanh, with the weights as external data."""
    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    folder.mkdir()
    with open(folder / "weights.bin", "wb") as data:
        for layer in range(layers):
            array = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
            weights.append(TensorProto(name=f"w{layer}", dims=array.shape, data_type=1, data_location=1))
            for key, value in (("location", "weights.bin"), ("offset", data.tell()), ("length", array.nbytes)):
                weights[-1].external_data.add(key=key, value=str(value))
            data.write(array.data)
            nodes.append(helper.make_node("MatMul", [last, f"w{layer}"], [f"m{layer}"]))
            nodes.append(helper.make_node("Tanh", [f"m{layer}"], [last := f"t{layer}"]))
            if layer == layers // 3:
                nodes.append(helper.make_node("Cast", [last], ["same"], to=1))
                nodes.append(helper.make_node("Div", ["one", "d"], ["inverse"]))
                nodes.append(helper.make_node("Mul", ["same", "inverse"], [last := "product"]))
    x, d, y = (helper.make_tensor_value_info(name, 1, [1, width]) for name in ("x", "d", last))
    graph = helper.make_graph(nodes, "chain", [x, d], [y], [*weights, numpy_helper.from_array(np.float32(1), "one")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    (folder / "chain.onnx").write_bytes(model.SerializeToString())
    return folder / "chain.onnx"


def main():
    rows = []
    for layers, width in ((1000, 8), (10_000, 8), (150, 2048)):
        with tempfile.TemporaryDirectory() as scratch:
            model = chain(Path(scratch, "model"), layers, width)
            size = sum(file.stat().st_size for file in model.parent.iterdir())
            run, result = nnrepro_reduce(model, Path(scratch, "reduced"), "-c", "onnxruntime")
            counts = [result[key] for key in ("ops_before", "ops_after", "checks")]
            rows.append([round(size / 1e6, 1), *counts, round(run.seconds, 1), round(run.peak / 1e6)])
    print(tabulate(rows, ["Model MB", "Ops", "Reduced", "Checks", "Seconds", "Peak MB"], "github", intfmt=","))


if __name__ == "__main__":
    main()
