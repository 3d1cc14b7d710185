"""Each rewrite computes the same as the op that it replaces, for drawn attributes, sizes and opsets."""

import functools

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper
from small_graphs import STORE, InProcessReferences

from nnrepro.core.errors import Invalid
from nnrepro.forms.onnx.fragment import OnnxFragment
from nnrepro.forms.onnx.rewrites import RULES
from nnrepro.forms.onnx.rewrites.applying import mender
from nnrepro.forms.onnx.rewrites.formulas import FORMULAS
from nnrepro.hosts.client import Reply
from nnrepro.reducer.fix.draft import Draft
from nnrepro.reducer.ir.dialect import GraphRequest

SEEDS = 10


def run(model, inputs, names=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(STORE.folder))
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(names, inputs)


class OnnxRuntime(InProcessReferences):
    def call(self, fragment, job, **arguments):
        model = onnx.ModelProto.FromString(fragment.model.SerializeToString())
        names = [name for node in model.graph.node for name in node.output if name]
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        try:
            return Reply(value=dict(zip(names, run(model, fragment.inputs), strict=True)), returned=True)
        except Exception as error:
            raise Invalid(str(error)) from error


class Drawn:
    """Draws one op with its operands. The first operand goes through an Identity, and has a dynamic batch at times."""

    def __init__(self, seed):
        self.rng, self.is_dynamic = np.random.RandomState(seed), seed % 3 == 0

    def one(self, *choices):
        return choices[self.rng.randint(len(choices))]

    def ints(self, low, high, count):
        return self.rng.randint(low, high + 1, count).tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def model(self, op, x, *constants, opset=19, inputs=0, outputs=1, has_batch=False, **attributes):
        """The first so many `inputs` of the `constants` are inputs too."""
        names = ["" if array is None else f"c{number}" for number, array in enumerate(constants)]
        self.inputs = {"x": x, **dict(zip(names[:inputs], constants, strict=False))}
        ports = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in self.inputs.items()
        ]
        self.is_dynamic &= has_batch
        if self.is_dynamic:
            ports[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        results = [f"y{number}" for number in range(outputs)]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        nodes = [helper.make_node("Identity", ["x"], ["t"]), helper.make_node(op, ["t", *names], results, **attributes)]
        weights = [
            numpy_helper.from_array(np.asarray(a), n)
            for n, a in zip(names, constants, strict=True)
            if n and n not in self.inputs
        ]
        graph = helper.make_graph(nodes, "g", ports, [onnx.ValueInfoProto(name=name) for name in results], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)

    def window(self, is_pool=False):
        axes = self.one(1, 2, 2, 3)
        kernel = self.ints(2 if is_pool else 1, 4, axes)
        options = {"strides": self.one(None, self.ints(1, 3, axes)), "kernel_shape": kernel if is_pool else None}
        if self.one(True, False, False):
            options["auto_pad"] = self.one("SAME_UPPER", "SAME_LOWER", "VALID")
            options["strides"] = options["strides"] and np.minimum(options["strides"], kernel).tolist()
        else:
            options["pads"] = self.one(None, self.ints(0, 1 if is_pool else 3, 2 * axes))
            options["dilations"] = self.one(None, None, self.ints(1, 2, axes))
        return self.ints(7, 12, axes), kernel, options

    def conv(self):
        (sizes, kernel, options), groups = self.window(), self.one(1, 2)
        x, weight = self.floats(2, 2 * groups, *sizes), self.floats(3 * groups, 2, *kernel)
        bias = self.one(None, self.floats(3 * groups))
        return self.model("Conv", x, weight, bias, group=groups, has_batch=True, opset=self.one(11, 19), **options)

    def conv_transpose(self):
        (sizes, kernel, options), groups = self.window(), self.one(1, 2)
        if "pads" in options and options["strides"]:
            options["output_padding"] = self.one(None, [stride - 1 for stride in options["strides"]])
        x, weight = self.floats(1, 2 * groups, *sizes), self.floats(2 * groups, 3, *kernel)
        return self.model("ConvTranspose", x, weight, self.floats(3 * groups), group=groups, has_batch=True, **options)

    def pool(self):
        sizes, _, options = self.window(is_pool=True)
        op = self.one("MaxPool", "AveragePool")
        options["count_include_pad"] = self.one(0, 1) if op == "AveragePool" else None
        options["ceil_mode"] = self.one(0, 1) if "pads" in options else None
        if op == "MaxPool" and self.one(True, False):
            options |= {"outputs": 2, "storage_order": self.one(0, 1)}
        return self.model(op, self.floats(1, 2, *sizes), has_batch=True, **options)

    def wide_pool(self):
        radii = self.ints(2, 4, 2)
        return self.model("MaxPool", self.floats(1, 2, 6, 7), kernel_shape=[2 * r + 1 for r in radii], pads=radii * 2)

    def resize(self):
        mode, x = self.one("nearest", "linear", "cubic"), self.floats(1, 2, *self.ints(3, 6, 2))
        scales, sizes = np.float32([self.one(0.5, 1.5, 2), self.one(1, 3)]), np.int64(self.ints(2, 9, 2))
        way = self.one("half_pixel", "asymmetric", "pytorch_half_pixel")
        amounts = self.one((scales, None), (None, sizes))
        options = {"mode": mode, "coordinate_transformation_mode": way, "nearest_mode": self.one("floor", None)}
        return self.model("Resize", x, self.one(None, np.float32([])), *amounts, axes=[2, 3], **options)

    def pad(self):
        mode = self.one("constant", "constant", "edge", "reflect", "wrap")
        pads, value = np.int64(self.ints(-1 if mode == "constant" else 0, 2, 4)), self.one(None, np.float32(1.5))
        return self.model("Pad", self.floats(2, 3, 4, 5), pads, value, np.int64([-1, 2]), mode=mode, has_batch=True)

    def moving(self):
        x, places = self.floats(3, 4), np.int64(self.rng.permutation(4)[:3, None] - self.one(0, 4))
        return self.one(
            lambda: self.model("GatherElements", x, places, axis=-1, inputs=self.one(0, 1)),
            lambda: self.model("GatherElements", x, places[:2], axis=1),
            lambda: self.model("Reshape", x, np.int64([2, -1]), allowzero=1),
            lambda: self.model("Softmax", x[:2], axis=0),
            lambda: self.model("Gather", x, places, axis=1, inputs=self.one(0, 1)),
            lambda: self.model(
                "ScatterElements", x, places, self.floats(3, 1), axis=1, reduction=self.one("add", None)
            ),
            lambda: self.model(
                "ScatterND", x, np.int64([[-1], [0]]), self.floats(2, 4), reduction=self.one("add", None)
            ),
            lambda: self.model("DepthToSpace", self.floats(1, 8, 2, 3), blocksize=2, mode=self.one("CRD", "DCR")),
            lambda: self.model("OneHot", places[:, 0], np.int64(4), np.float32([0, 1])),
        )()

    def lstm(self):
        direction = self.one("forward", "reverse", "bidirectional")
        ways = 1 + (direction == "bidirectional")
        weights = self.floats(ways, 8, 3), self.floats(ways, 8, 2), self.one(None, self.floats(ways, 16))
        lengths, start = self.one(None, np.int32([2, 2])), self.one(None, self.floats(ways, 2, 2))
        options = {"direction": direction, "activations": self.one(None, ["Sigmoid", "Relu", "Tanh"] * ways)}
        x = self.floats(3, 2, 3)
        return self.model("LSTM", x, *weights, lengths, start, start, outputs=self.one(1, 3), hidden_size=2, **options)

    def products(self):
        equation = self.one("bhid,bhjd->bhij", "b h i j, b h d j -> b d h i")
        return self.one(
            lambda: self.model("MatMul", self.floats(2, 3, 4), self.floats(4), inputs=self.one(0, 1)),
            lambda: self.model("MatMul", self.floats(4), self.floats(2, 4, 3)),
            lambda: self.model("MatMul", self.floats(4), self.floats(4), inputs=self.one(0, 1)),
            lambda: self.chain("y0 = MatMul(w, t)", self.floats(2, 4, 3), w=self.floats(*self.one([5, 4], [2, 5, 4]))),
            lambda: self.model("Einsum", self.floats(2, 3, 4, 5), self.floats(2, 3, 6, 5), equation=equation),
        )()

    def others(self):
        x, quantised = self.floats(2, 3), np.int8(self.ints(-128, 127, 4))
        return self.one(
            lambda: self.model(self.one("Max", "Mean", "Sum"), x, self.floats(3), self.floats(2, 1), inputs=1),
            lambda: self.model(
                self.one("ReduceMean", "ReduceMax"),
                self.floats(2, 3, 4, 5),
                np.int64([-1, -2]),
                keepdims=self.one(0, 1),
            ),
            lambda: self.model("Cast", quantised, to=onnx.TensorProto.FLOAT),
            lambda: self.model("DequantizeLinear", quantised, np.float32(0.1)),
            lambda: self.model("LpNormalization", 300 * x, axis=self.one(0, -1)),
        )()

    def elementwise(self):
        x = self.floats(2, 3, 4)
        return self.one(
            lambda: self.chain("n = Neg(t) c = Concat<axis = 1>(t, n) y0 = LeakyRelu<alpha = 0.25>(c)", x),
            lambda: self.model(self.one("Add", "Div"), x, self.floats(*self.one([4], [3, 1])), has_batch=True),
            lambda: self.model("Slice", x, np.int64([1]), np.int64([self.one(1, 2)]), np.int64([1]), has_batch=True),
            lambda: self.model("Concat", x[..., None], self.floats(2, 2, 4, 1), axis=self.one(1, -3), inputs=1),
            lambda: self.model("Shape", x, has_batch=True),
            lambda: self.model(self.one("Erf", "Sigmoid", "Tanh"), 20 * x, has_batch=True, opset=self.one(9, 19)),
        )()

    def on_nan(self):
        x = self.floats(2, 3, 4)
        return self.model(self.one("Exp", "Tanh"), np.where(x > 1, np.nan, x), has_batch=True)

    def formula(self, op):
        x, row = self.one(1, 200) * self.floats(2, 3, 4), self.floats(4)
        whole = np.int32(self.ints(-20, 20, 8)), np.int32([self.one(-3, 2, 7)])
        reduction = {"axes": self.one(None, [-1], [0, 2]), "keepdims": self.one(0, 1), "opset": 13}
        operands, options = {
            "BatchNormalization": ((x, row[:3], row[1:], row[:3], np.abs(row[1:])), {}),
            "Clip": ((x, np.float32(self.one(-1, 2)), self.one(None, np.float32(1))), {}),
            "Div": (whole, {}),
            "Elu": ((x,), {"alpha": self.one(None, 3.0)}),
            "Gelu": ((x,), {"approximate": self.one("none", "tanh"), "opset": 20}),
            "Gemm": ((x[0].T, x[1].T, row[:3]), {"transA": 1, "alpha": 0.5, "beta": self.one(None, 2.0)}),
            "InstanceNormalization": ((x, row[:3], row[1:]), {}),
            "LayerNormalization": ((x, x[0], self.one(None, x[1])), {"axis": -2}),
            "Max": ((x, self.one(row, np.float32(0.5))), {"opset": self.one(8, 19)}),
            "Min": ((x, self.one(row, np.float32(0.5))), {}),
            "Mod": (whole, {}),
            "Pow": ((np.abs(x), np.float32(self.one(0.5, 2, 3))), {}),
            "PRelu": ((x, row), {}),
            "Softmax": ((x,), {"axis": 1, "opset": self.one(11, 13)}),
            "Sub": ((x, row), {}),
        }.get(op, ((x,), reduction if op.startswith("Reduce") else {}))
        return self.model(op, *operands, **options)

    def computed_weight(self):
        model = self.model("MatMul", self.floats(2, 4), np.int8(self.ints(-9, 9, 4)))
        model.graph.initializer.append(numpy_helper.from_array(np.float32(0.1), "scale"))
        model.graph.node[1].input[1] = "w"
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["c0", "scale"], ["w"]))
        return model

    def chain(self, body, x, **weights):
        """The body goes from `t` to `y0`, and its last op is the one that is rewritten."""
        model = self.model("Identity", x, opset=17)
        del model.graph.node[1]
        model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node)
        used = {name: array for name, array in weights.items() if any(name in node.input for node in model.graph.node)}
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), n) for n, a in used.items())
        return model

    def unbalanced(self):
        sizes, wide = np.float32([1, 0.01, 0.1, 1]), 50 * self.floats(4, 4)
        weights = {"w": self.floats(4, 4, 3, 3) * sizes[:, None, None, None], "b": self.floats(4) * sizes}
        weights |= {"m": self.floats(4, 4) * sizes, "k": sizes[:, None, None], "small": np.float32(0.01), "n": wide}
        weights |= {"v": self.floats(2, 4, 1, 1), "u": self.floats(6, 4, 1, 1)}
        body = self.one(
            "a = Conv(t, w, b) r = LeakyRelu(a) p = MaxPool<kernel_shape = [2, 2]>(r) y0 = Conv(p, v)",
            "s = Sigmoid(t) a = Mul(s, small) c = Concat<axis = 1>(t, a) y0 = Conv<group = 2>(c, u)",
            "a = Mul(t, k) c = Conv<pads = [1, 1, 1, 1]>(t, w) d = Sub(a, c) e = Add(d, k) y0 = Conv(e, v)",
            "a = Mul(t, k) r = Relu(a) c = Concat<axis = -1>(a, r) y0 = Conv(c, v)",
            "a = MatMul(t, m) r = Relu(a) y0 = MatMul(r, n)",
        )
        return self.chain(body, self.floats(1, 4, 4, 4), **weights)

    def overflowing(self):
        body = self.one(
            "p = Pow(t, two) m = ReduceMean<axes = [-1]>(p) a = Add(m, epsilon) y0 = Sqrt(a)",
            "p = Mul(t, t) s = ReduceSum(p) y0 = Sqrt(s)",
            "p = MatMul(t, t) y0 = Div(p, two)",
        )
        return self.chain(body, 300 * self.floats(4, 4), two=np.float32(2), epsilon=np.float32(900))


FAMILIES = {name: getattr(Drawn, name) for name in ("conv", "conv_transpose", "pool", "wide_pool", "resize", "pad")}
FAMILIES |= {name: getattr(Drawn, name) for name in ("moving", "lstm", "products", "others", "computed_weight")}
FAMILIES |= {name: getattr(Drawn, name) for name in ("unbalanced", "overflowing", "elementwise", "on_nan")}
FAMILIES |= {op: functools.partial(Drawn.formula, op=op) for op in FORMULAS}


@functools.cache
def applied(family):
    """Apply each rule to each drawn model, and return the rules that fitted. The inputs that judge it are new to it."""
    fitted = set()
    for seed in range(SEEDS // 3 if family in FORMULAS else 2 * SEEDS):
        drawn = Drawn(seed)
        model = FAMILIES[family](drawn)
        inputs = dict(drawn.inputs)
        inputs["x"] = np.concatenate([inputs["x"]] * 3) if drawn.is_dynamic else inputs["x"]
        inputs["x"] = drawn.rng.permutation(inputs["x"].ravel()).reshape(inputs["x"].shape)
        wanted = run(model, inputs)
        fragment = OnnxFragment(STORE.folder / "drawn.onnx", model, inputs=drawn.inputs)
        draft = Draft.of(mender(fragment, GraphRequest(OnnxRuntime(), STORE)))
        for rule in RULES:
            graph = draft.mender.rewritten(draft.graph, rule, draft.graph.keys[-1:], draft.values)
            if graph is not draft.graph:
                fitted.add(rule)
                for one, got in zip(wanted, run(draft.mender.save(graph, STORE.folder).model, inputs), strict=True):
                    message = f"{rule}, seed {seed}: {onnx.printer.to_text(model.graph.node[-1])}"
                    limit = 2e-5 * np.nanmax(np.abs(one), initial=0)
                    np.testing.assert_allclose(got, one, rtol=0, atol=limit, err_msg=message, strict=True)
    return fitted


def test_every_rule_computes_the_same_and_fits_some_model():
    assert set().union(*map(applied, FAMILIES)) == set(RULES)
    assert [op for op in FORMULAS if "as a formula" not in applied(op)] == []
