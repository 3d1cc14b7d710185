"""Files that declare more than they hold, nest without end, or point elsewhere."""

import io
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from in_process import refusal
from onnx import TensorProto, helper
from support import RELU, load_torch, write_onnx, write_torch

from nnrepro.core import limits
from nnrepro.core.errors import InputError
from nnrepro.entries.adding import target_folder
from nnrepro.entries.entry import load_entry
from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Case
from nnrepro.load.loading import load_file
from nnrepro.runners.worker import torch_models

WEIGHT = np.array([3, 4], "f4")
HEAD = '<ir_version: 10, opset_import: ["": 18]>\n'


@pytest.fixture
def model(tmp_path):
    return onnx.load(write_onnx(tmp_path, "g (float[2] x) => (float[2] y) { y = Add(x, w) }"))


def stored(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def refused(path, words, **arguments):
    with pytest.raises(InputError, match=words):
        load_file(path, **arguments)


def external(location, dims=(2,), **more):
    tensor = TensorProto(name="w", dims=dims, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **more}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def test_a_file_past_protobufs_size(tmp_path):
    os.truncate(path := write_onnx(tmp_path, RELU), 3 << 30)
    assert "3 GiB, past the limit of 2 GiB; save its weights as external data" in refusal(
        "check", path, "-c", "onnxruntime"
    )


def test_a_language_model_of_a_terabyte_is_within_the_limits(tmp_path, model):
    experts = (256, 7168, 4096)
    size = 4 * int(np.prod(experts))
    model.graph.initializer.extend(external("weights", experts, offset=i * size, length=size) for i in range(40))
    model.graph.node.extend(helper.make_node("Abs", ["x"], [f"v{i}"]) for i in range(20_000))
    (tmp_path / "weights").touch()
    os.truncate(tmp_path / "weights", 40 * size)  # a hole, which takes no space
    assert load_file(path := stored(tmp_path / "big.onnx", model)).path == path


def test_nodes_are_counted(tmp_path, model, monkeypatch):
    monkeypatch.setattr(limits, "NODES", 3)
    model.graph.node.extend([model.graph.node[0]] * 2)
    assert load_file(stored(tmp_path / "m.onnx", model))
    model.graph.node.append(model.graph.node[0])
    refused(stored(tmp_path / "m.onnx", model), "limit of 3 nodes")


@pytest.mark.parametrize(("calls", "last", "words"), [(10, "Abs", "1,000,000 nodes"), (1, "f0", "nests")])
def test_functions_count_at_each_call(tmp_path, model, calls, last, words):
    for number, callee in enumerate([f"f{i}" for i in range(1, 12)] + [last]):
        body = [helper.make_node(callee, ["a"], ["b"])] * calls
        model.functions.append(helper.make_function("", f"f{number}", ["a"], ["b"], body, []))
    model.graph.node.append(helper.make_node("f0", ["x"], ["z"]))
    refused(stored(tmp_path / "m.onnx", model), words)


@pytest.mark.parametrize("depth", [limits.NESTING, limits.NESTING + 1, 200])
def test_subgraphs_may_nest_up_to_the_limit(tmp_path, model, depth):
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="Loop").attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.name = "body"
    if depth > limits.NESTING:
        refused(stored(tmp_path / "m.onnx", model), "nests subgraphs or functions past the limit of 30")
    else:
        assert load_file(stored(tmp_path / "m.onnx", model)).model == model


@pytest.mark.parametrize("opening", ["y = If(c) <then_branch = g () => () {", "y = Optional<type = seq("])
def test_text_that_would_overflow_the_parsers_stack(tmp_path, opening):
    (tmp_path / "m.onnxtxt").write_text(f"{HEAD}g () => () {{" + opening * 50_000)
    refused(tmp_path / "m.onnxtxt", "nest more than 100 deep")


def test_brackets_in_strings_and_comments_do_not_nest(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(f'# {"(" * 200}\n<ir_version: 10, doc_string: "\\"{"{" * 200}">\n{RELU}')
    assert load_file(tmp_path / "m.onnxtxt").model.doc_string == '"' + "{" * 200


@pytest.mark.parametrize(
    ("dims", "words"),
    [
        ([1 << 30], "does not hold"),
        ([1 << 40], "elements"),
        ([0, 1 << 60], "elements"),
        ([-1], "negative"),
        ([1] * 99, "99 dim"),
    ],
)
def test_a_weight_that_is_only_declared(tmp_path, model, dims, words):
    model.graph.initializer.add(name="w", dims=dims, data_type=1)
    refused(stored(tmp_path / "m.onnx", model), words)


def test_a_sparse_weight_counts_as_dense(tmp_path, model):
    model.graph.sparse_initializer.add(dims=[1 << 30, 1 << 30])
    refused(stored(tmp_path / "m.onnx", model), "sparse tensor")


def test_inputs_that_are_too_large_to_generate(tmp_path):
    refused(write_onnx(tmp_path, RELU.replace("[2]", "[200000,200000]")), "past the limit")
    refused(write_onnx(tmp_path, RELU.replace("[2]", "[N]")), "past the limit", shapes={"x": (1 << 35,)})
    refused(write_torch(tmp_path, "pass"), "elements", shapes={"0": (10**9, 10**9)})


def test_an_npy_header_is_not_believed(tmp_path):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (1 << 35,)}
    )
    (tmp_path / "x.npy").write_bytes(file.getvalue())
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", file.getvalue())
    for name in ("x.npy", "x.npz"):
        refused(write_onnx(tmp_path, RELU), "declares 128 GiB", inputs=tmp_path / name)


def claiming(path, names):
    """An archive whose members each say that they unpack to nearly 4 GiB."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, b"1234567")
    path.write_bytes(path.read_bytes().replace(struct.pack("<II", 7, 7), struct.pack("<II", 7, 0xFFFFFF00)))
    return path


def test_archives_are_refused_before_they_are_unpacked(tmp_path):
    refused(claiming(tmp_path / "m.pt", ["m/constants.pkl"]), "unpacked, is 4 GiB")
    refused(claiming(tmp_path / "m.pt2", ["m/archive_format"]), "unpacked, is 4 GiB")
    refused(write_onnx(tmp_path, RELU), "unpacked, is 40 GiB", inputs=claiming(tmp_path / "x.npz", "abcdefghij"))


def test_torch_inputs_that_hold_themselves(tmp_path):
    path = write_torch(tmp_path, "pass", "((x := []).append(x), x)")
    with pytest.raises(torch_models.BadModel, match="nest too deeply"):
        load_torch(str(path))


@pytest.mark.parametrize(
    ("text", "words"),
    [("a = " + "[" * 50_000, "nests"), ("a." * 50_000 + "a = 1", "nests"), ("#" * (2 << 20), "limit of 1 MiB")],
    ids=["arrays", "keys", "size"],
)
def test_an_entry_toml_without_end(tmp_path, text, words):
    (tmp_path / "entry.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_entry(tmp_path)


@pytest.mark.parametrize("name", ["..", "../x", "/x", "a/../../x", "a\\..", ".hidden", "", "a\n"])
def test_a_name_cannot_leave_the_corpus(tmp_path, name):
    with pytest.raises(InputError, match="cannot name an entry"):
        target_folder(tmp_path, name)


PLACES = {
    "initializer": lambda m: m.graph.initializer.add(),
    "sparse": lambda m: m.graph.sparse_initializer.add().indices,
    "attribute": lambda m: m.graph.node[0].attribute.add().t,
    "attribute list": lambda m: m.graph.node[0].attribute.add().tensors.add(),
    "sparse attribute": lambda m: m.graph.node[0].attribute.add().sparse_tensor.values,
    "subgraph": lambda m: m.graph.node[0].attribute.add().graphs.add().node.add().attribute.add().g.initializer.add(),
    "function": lambda m: m.functions.add(name="f").node.add().attribute.add().t,
    "function default": lambda m: m.functions.add().attribute_proto.add().t,
    "training": lambda m: m.training_info.add().algorithm.initializer.add(),
}


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_checked_wherever_it_is(tmp_path, model, place):
    WEIGHT.tofile(tmp_path / "private")
    PLACES[place](model).CopyFrom(external("../private"))
    refused(stored(tmp_path / "model/m.onnx", model), "outside the model's folder")


@pytest.mark.parametrize("location", ["{}/private", "sub/../../private", "..\\private", "link", "up/private"])
def test_external_data_cannot_leave_the_folder(tmp_path, model, location):
    WEIGHT.tofile(tmp_path / "private")
    model.graph.initializer.append(external(location.format(tmp_path)))
    path = stored(tmp_path / "model/m.onnx", model)
    (tmp_path / "model/link").symlink_to("../private")
    (tmp_path / "model/up").symlink_to("..")
    refused(path, "outside the model's folder")


def test_odd_external_records(tmp_path, model):
    WEIGHT.tofile(tmp_path / "w")
    twice = external("../private")
    twice.external_data.add(key="location", value="w")
    for tensor, words in [(twice, "damaged"), (external("w", offset=-1), "damaged"), (external("w", [3]), "truncated")]:
        model.graph.ClearField("initializer")
        model.graph.initializer.append(tensor)
        refused(stored(tmp_path / "m.onnx", model), words)
    model.graph.initializer[0].CopyFrom(external("../private", [0]))
    model.graph.initializer[0].data_location = TensorProto.DEFAULT
    assert not load_file(stored(tmp_path / "m.onnx", model)).model.graph.initializer[0].external_data


def runs(judge, path):
    fragment = load_file(path)
    assert onnx.numpy_helper.to_array(onnx.load(fragment.path).graph.initializer[0]).tolist() == WEIGHT.tolist()
    return judge.check(Case(fragment, parse_compiler("onnxruntime"))).outcome == "pass"


def test_onnx_text_with_external_data(judge, tmp_path):
    text = HEAD + 'g (float[2] x) => (float[2] y) <float[2] w = ["location": "LOCATION"]> { y = Add(x, w) }'
    WEIGHT.tofile(tmp_path / "w")
    (path := tmp_path / "m.onnxtxt").write_text(text.replace("LOCATION", "w"))
    assert runs(judge, path)
    path.write_text(text.replace("LOCATION", str(tmp_path / "w")))
    refused(path, "outside the model's folder")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_hugging_face_snapshot(judge, tmp_path, model, is_shared):
    repository = tmp_path / "hub/models--acme--net"
    model.graph.initializer.append(external("model.onnx_data"))
    stored(repository / "blobs/1111", model)
    if is_shared:  # newer caches keep large files once for all repositories
        (tmp_path / "hub/blobs/ab").mkdir(parents=True)
        (repository / "blobs/2222").symlink_to("../../blobs/ab/abcd")
    WEIGHT.tofile(repository / "blobs/2222")
    (folder := repository / "snapshots/0123/onnx").mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1111")
    (folder / "model.onnx_data").symlink_to("../../../blobs/2222")
    assert runs(judge, folder / "model.onnx")
    WEIGHT.tofile(tmp_path / "token")
    (repository / "blobs/2222").unlink()
    (repository / "blobs/2222").symlink_to(tmp_path / "token")
    refused(folder / "model.onnx", "outside the model's folder")


def test_a_linked_model_and_hard_linked_data(judge, tmp_path, model):
    model.graph.initializer.append(external("./w"))
    real = stored(tmp_path / "store/m.onnx", model)
    WEIGHT.tofile(tmp_path / "store/w")
    (tmp_path / "link.onnx").symlink_to(real)
    assert load_file(tmp_path / "link.onnx").path == real.resolve()  # nothing is copied
    Path(tmp_path / "backup").hardlink_to(tmp_path / "store/w")
    assert runs(judge, real)
