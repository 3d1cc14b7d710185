"""Small ONNX models that are awkward to judge. Each function takes a random generator and returns a `Graph`."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
import onnx.parser


@dataclass
class Graph:
    """Nodes in ONNX's text form. Arrays of float64, and Python floats, stand for the dtype under test."""

    nodes: str
    inputs: dict
    constants: dict = field(default_factory=dict)
    outputs: str = "y"


def _typed(value, dtype, widen):
    array = np.asarray(value)
    if array.dtype == np.float64:
        array = array.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
        if widen:
            array = array.astype(np.float64)
    return array


def build(graph, dtype, widen=False):
    """Return the model and its inputs. With `widen`, the same values are held and computed in float64."""
    floats = dtype if "float" in dtype else "float32"
    opset = 22 if dtype == "bfloat16" else 20  # few ops took bfloat16 before
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} main () => () {{ {graph.nodes} }}")
    inputs = {name: _typed(value, floats, widen) for name, value in graph.inputs.items()}
    for name, array in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    for name, value in graph.constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(_typed(value, floats, widen), name))
    for name in graph.outputs.split():
        model.graph.output.add(name=name)
    return onnx.shape_inference.infer_shapes(model), inputs


def _weights(rng, *shape, fan_in=None):
    return rng.normal(size=shape) / np.sqrt(fan_in or shape[0])


def long_sum(rng):
    rows = rng.random((6, 20_000)) * np.linspace(0.5, 3, 6)[:, None]
    return Graph("y = ReduceSum(x, axes)", {"x": rows}, {"axes": [1]})


def long_mean_down_columns(rng):
    return Graph("y = ReduceMean(x, axes)", {"x": rng.random((8192, 8)) * np.arange(1, 9)}, {"axes": [0]})


def long_dot(rng):
    return Graph("y = MatMul(x, w)", {"x": rng.normal(size=(4, 4096))}, {"w": _weights(rng, 4096, 12)})


def running_sum(rng):
    return Graph("y = CumSum(x, axis)", {"x": rng.normal(size=(3, 1000))}, {"axis": 1})


def variance_by_cancellation(rng):
    nodes = """square = Mul(x, x)  second = ReduceMean(square, axes)
               mean = ReduceMean(x, axes)  first = Mul(mean, mean)  y = Sub(second, first)"""
    return Graph(nodes, {"x": rng.normal(size=(16, 128)) * rng.uniform(0.5, 2, (16, 1)) + 3}, {"axes": [1]})


def added_and_taken_away(rng):
    nodes = "raised = Add(x, large)  back = Sub(raised, large)  y = Mul(back, x)"
    return Graph(nodes, {"x": rng.normal(size=(8, 64))}, {"large": 20.0})


def masked_scores(rng):
    constants = {"w": _weights(rng, 16, 16), "mask": np.triu(np.full((16, 16), -1e9), 1)}
    return Graph("scores = MatMul(x, w)  y = Add(scores, mask)", {"x": rng.normal(size=(2, 16, 16))}, constants)


def masked_softmax(rng):
    nodes = "scores = Where(seen, x, hidden)  y = Softmax(scores)"
    constants = {"seen": np.tri(24, dtype=bool), "hidden": -1e9}
    return Graph(nodes, {"x": rng.normal(size=(2, 24, 24)) * 3}, constants)


def tiny_scale(rng):
    constants = {"w": _weights(rng, 32, 16), "scale": 1e-6}
    return Graph("h = MatMul(x, w)  y = Mul(h, scale)", {"x": rng.normal(size=(8, 32))}, constants)


def rows_of_many_scales(rng):
    rows = rng.normal(size=(7, 32)) * np.logspace(-3, 3, 7)[:, None]
    return Graph("y = MatMul(x, w)", {"x": rows}, {"w": _weights(rng, 32, 16)})


def wide_softmax(rng):
    return Graph("y = Softmax(x)", {"x": rng.normal(size=(2, 8000))})


def sharp_log_softmax(rng):
    return Graph("y = LogSoftmax(x)", {"x": rng.normal(size=(4, 2000)) * 8})


def layer_norm_with_large_mean(rng):
    constants = {"gain": rng.uniform(0.5, 1.5, 256), "bias": rng.normal(size=256)}
    return Graph("y = LayerNormalization(x, gain, bias)", {"x": rng.normal(size=(6, 256)) + 100}, constants)


def instance_norm(rng):
    constants = {"gain": rng.uniform(0.5, 1.5, 3), "bias": rng.normal(size=3)}
    return Graph("y = InstanceNormalization(x, gain, bias)", {"x": rng.random((1, 3, 96, 96)) + 2}, constants)


def activation_tails(rng):
    nodes = "y = Sigmoid(x)  t = Tanh(x)  g = Gelu(x)  s = Softplus(x)"
    return Graph(nodes, {"x": rng.normal(size=(8, 128)) * 5}, outputs="y t g s")


def near_poles(rng):
    nodes = "h = MatMul(x, w)  y = Reciprocal(h)"
    return Graph(nodes, {"x": rng.normal(size=(16, 8))}, {"w": _weights(rng, 8, 16)})


def rotary_angles(rng):
    nodes = "angle = Mul(position, rate)  c = Cos(angle)  s = Sin(angle)  a = Mul(x, c)  y = Add(a, s)"
    inputs = {"x": rng.normal(size=(64, 16)), "position": np.arange(64.0)[:, None]}
    return Graph(nodes, inputs, {"rate": np.logspace(0, -4, 16)})


def half_side_output(rng):
    return Graph("y = Tanh(x)  h = Cast<to=10>(x)", {"x": rng.normal(size=(4, 16))}, outputs="y h")


def floor_after_product(rng):
    return Graph("h = Mul(x, ten)  y = Floor(h)", {"x": rng.integers(-300, 300, (16, 64)) / 10}, {"ten": 10.0})


def round_after_division(rng):
    return Graph("h = Div(x, step)  y = Round(h)", {"x": rng.integers(-200, 200, (16, 64)) * 0.15}, {"step": 0.3})


def threshold_after_matmul(rng):
    constants = {"w": _weights(rng, 32, 64), "limit": 0.1}
    return Graph("h = MatMul(x, w)  y = Greater(h, limit)", {"x": rng.normal(size=(32, 32))}, constants)


def argmax_with_ties(rng):
    """Sums of tenths tie in exact arithmetic, and rounding breaks the tie either way."""
    inputs = {"x": rng.integers(0, 3, (48, 8)) / 10}
    return Graph("h = MatMul(x, w)  y = ArgMax<axis=1, keepdims=0>(h)", inputs, {"w": rng.integers(0, 3, (8, 40)) / 10})


def top_classes(rng):
    nodes = "h = MatMul(x, w)  p = Softmax(h)  y, index = TopK(p, k)"
    return Graph(nodes, {"x": rng.normal(size=(4, 16))}, {"w": _weights(rng, 16, 1000), "k": [5]}, "y index")


def unsorted_top(rng):
    nodes = "h = Mul(x, x)  y, index = TopK<sorted=0>(h, k)"
    return Graph(nodes, {"x": rng.normal(size=(4, 60))}, {"k": [8]}, "y index")


def nonzero_after_sigmoid(rng):
    nodes = "p = Sigmoid(x)  kept = Greater(p, limit)  y = NonZero(kept)"
    return Graph(nodes, {"x": rng.normal(size=(6, 20)) * 2}, {"limit": 0.7})


def resize_and_pool(rng):
    nodes = """large = Resize<mode="linear">(x, , scales)
               y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(large)"""
    return Graph(nodes, {"x": rng.normal(size=(1, 3, 8, 8))}, {"scales": np.float32([1, 1, 2, 2])})


def small_cnn(rng):
    nodes = """a = Conv<pads=[1,1,1,1]>(x, w1, b1)  b = Relu(a)
               c = Conv<pads=[1,1,1,1], group=8>(b, w2)  d = Relu(c)
               e = Conv(d, w3)  f = Add(e, b)
               g = MaxPool<kernel_shape=[2,2], strides=[2,2]>(f)
               h = Conv<pads=[1,1,1,1]>(g, w4)  i = Relu(h)
               j = GlobalAveragePool(i)  k = Flatten(j)  y = MatMul(k, w5)"""
    constants = {
        "w1": _weights(rng, 8, 3, 3, 3, fan_in=14),
        "b1": rng.normal(size=8) / 4,
        "w2": _weights(rng, 8, 1, 3, 3, fan_in=5),
        "w3": _weights(rng, 8, 8, 1, 1),
        "w4": _weights(rng, 16, 8, 3, 3, fan_in=36),
        "w5": _weights(rng, 16, 10),
    }
    return Graph(nodes, {"x": rng.normal(size=(2, 3, 12, 12))}, constants)


def transformer_block(rng):
    nodes = """n = LayerNormalization(x, gain, bias)
               q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)
               turned = Transpose<perm=[0,2,1]>(k)  raw = MatMul(q, turned)  scores = Mul(raw, scale)
               masked = Add(scores, mask)  p = Softmax(masked)  mixed = MatMul(p, v)
               o = MatMul(mixed, wo)  r = Add(x, o)
               m = LayerNormalization(r, gain, bias)
               up = MatMul(m, wu)  active = Gelu(up)  down = MatMul(active, wd)  y = Add(r, down)"""
    constants = {
        "gain": rng.uniform(0.5, 1.5, 32),
        "bias": rng.normal(size=32) / 4,
        "wq": _weights(rng, 32, 16),
        "wk": _weights(rng, 32, 16),
        "wv": _weights(rng, 32, 24),
        "wo": _weights(rng, 24, 32),
        "wu": _weights(rng, 32, 64),
        "wd": _weights(rng, 64, 32),
        "scale": 0.25,
        "mask": np.triu(np.full((12, 12), -1e4), 1),
    }
    return Graph(nodes, {"x": rng.normal(size=(1, 12, 32))}, constants)


def deep_residual(rng):
    """Each layer has its own width, so that a fault can be put into one alone."""
    nodes, constants = [], {"gain": np.ones(24)}
    for layer in range(8):
        nodes.append(f"""up{layer} = MatMul(x{layer}, wu{layer})  active{layer} = Tanh(up{layer})
                         down{layer} = MatMul(active{layer}, wd{layer})  sum{layer} = Add(x{layer}, down{layer})
                         x{layer + 1} = LayerNormalization(sum{layer}, gain)""")
        constants[f"wu{layer}"] = _weights(rng, 24, 32 + layer) * 3
        constants[f"wd{layer}"] = _weights(rng, 32 + layer, 24) * 2
    return Graph("\n".join(nodes), {"x0": rng.normal(size=(8, 24))}, constants, "x8")


def _through_8_bits(source, target, grid):
    return f"""{target}_q = QuantizeLinear({source}, {grid}_scale, {grid}_zero)
               {target} = DequantizeLinear({target}_q, {grid}_scale, {grid}_zero)"""


def _grid(name, scale, zero=128):
    return {f"{name}_scale": scale, f"{name}_zero": np.uint8(zero)}


def _int8_weights(rng, name, shape, fan_in):
    """The values fit 7 bits, since x86 kernels without VNNI saturate on 8, as ONNX Runtime documents."""
    values = np.clip(np.round(rng.normal(size=shape) * 24), -63, 63).astype(np.int8)
    return {f"{name}_q": values, f"{name}_scale": 1 / (24 * np.sqrt(fan_in)), f"{name}_zero": np.int8(0)}


def qdq_pool_on_ties(rng):
    """A quarter of the averages lie exactly between two steps."""
    nodes = f"""{_through_8_bits("x", "a", "io")}
                b = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)  {_through_8_bits("b", "y", "io")}"""
    return Graph(nodes, {"x": rng.random((1, 4, 16, 16))}, _grid("io", 0.004, 0))


def qdq_add(rng):
    nodes = f"""{_through_8_bits("x", "a", "in")}  {_through_8_bits("other", "b", "in")}
                c = Add(a, b)  {_through_8_bits("c", "y", "out")}"""
    inputs = {"x": rng.normal(size=(8, 64)), "other": rng.normal(size=(8, 64))}
    return Graph(nodes, inputs, _grid("in", 0.025) | _grid("out", 0.05))


def qdq_softmax(rng):
    nodes = f"""{_through_8_bits("x", "a", "in")}  b = Softmax(a)  {_through_8_bits("b", "y", "out")}"""
    return Graph(nodes, {"x": rng.normal(size=(16, 10))}, _grid("in", 0.03) | _grid("out", 1 / 256, 0))


def qdq_cnn(rng):
    nodes, constants = [_through_8_bits("x", "h0", "all")], _grid("all", 0.03)
    for layer, (before, after) in enumerate([(3, 8), (8, 12), (12, 6)]):
        nodes.append(f"""w{layer} = DequantizeLinear(w{layer}_q, w{layer}_scale, w{layer}_zero)
                         c{layer} = Conv<pads=[1,1,1,1]>(h{layer}, w{layer})
                         {_through_8_bits(f"c{layer}", f"h{layer + 1}", "all")}""")
        constants |= _int8_weights(rng, f"w{layer}", (after, before, 3, 3), 9 * before)
    return Graph("\n".join(nodes), {"x": rng.normal(size=(1, 3, 10, 10))}, constants, "h3")


def qdq_perceptron(rng):
    nodes = f"""{_through_8_bits("x", "a", "all")}
                u = DequantizeLinear(u_q, u_scale, u_zero)  b = MatMul(a, u)  c = Relu(b)
                {_through_8_bits("c", "d", "positive")}
                v = DequantizeLinear(v_q, v_scale, v_zero)  e = MatMul(d, v)  {_through_8_bits("e", "y", "all")}"""
    constants = _grid("all", 0.03) | _grid("positive", 0.015, 0)
    constants |= _int8_weights(rng, "u", (64, 48), 64) | _int8_weights(rng, "v", (48, 16), 24)
    return Graph(nodes, {"x": rng.normal(size=(8, 64))}, constants)


def qlinear_conv(rng):
    nodes = "y = QLinearConv<pads=[1,1,1,1]>(x, io_scale, io_zero, w_q, w_scale, w_zero, io_scale, io_zero)"
    constants = _grid("io", 0.03) | _int8_weights(rng, "w", (8, 4, 3, 3), 72)
    return Graph(nodes, {"x": rng.integers(0, 256, (1, 4, 8, 8), np.uint8)}, constants)


def qlinear_matmuls(rng):
    nodes = """h = QLinearMatMul(x, io_scale, io_zero, u_q, u_scale, u_zero, io_scale, io_zero)
               y = QLinearMatMul(h, io_scale, io_zero, v_q, v_scale, v_zero, io_scale, io_zero)"""
    constants = _grid("io", 0.03) | _int8_weights(rng, "u", (64, 32), 200) | _int8_weights(rng, "v", (32, 16), 32)
    return Graph(nodes, {"x": rng.integers(0, 256, (8, 64), np.uint8)}, constants)


def integer_matmul(rng):
    constants = {"w": rng.integers(-63, 64, (256, 12), np.int8)}
    return Graph("y = MatMulInteger(x, w)", {"x": rng.integers(0, 256, (6, 256), np.uint8)}, constants)


def integer_arithmetic(rng):
    nodes = "a = Mul(x, x)  b = Div(a, seven)  c = Mod(x, seven)  y = Sub(b, c)"
    return Graph(nodes, {"x": rng.integers(0, 3000, (8, 32), np.int32)}, {"seven": np.int32(7)})


def large_integers(rng):
    """Neighbours here are one float32."""
    return Graph("y = Add(x, large)", {"x": rng.integers(0, 1000, (8, 16))}, {"large": 2**30})


def lookup_and_count(rng):
    nodes = "rows = Gather(table, x)  y = CumSum(rows, axis)"
    return Graph(nodes, {"x": rng.integers(0, 50, 12)}, {"table": rng.integers(-99, 99, (50, 8)), "axis": 1})
