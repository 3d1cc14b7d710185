"""Applies a rule to a graph, and puts the rewritten nodes into the user's own model."""

import contextlib
import itertools
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx
import onnx.printer
from onnx import numpy_helper

from nnrepro.core.files import write_npz
from nnrepro.core.fragment import Fragment
from nnrepro.forms.onnx.dialect.bodies import copied
from nnrepro.forms.onnx.dialect.convert import marked_structural
from nnrepro.forms.onnx.dialect.dialect import PROTOBUF_BYTES, OnnxDialect, graphs
from nnrepro.forms.onnx.fragment import OnnxFragment
from nnrepro.forms.onnx.rewrites import FOR_LOSSES, RULES
from nnrepro.forms.onnx.rewrites.site import Knowledge, Site, Unfit
from nnrepro.reducer.fix.mender import Mender
from nnrepro.reducer.fix.values import Values
from nnrepro.reducer.ir.dialect import GraphRequest
from nnrepro.reducer.ir.edits import pruned
from nnrepro.reducer.ir.graph import Graph, Node


def _spliced(model: onnx.ModelProto, original: Graph, graph: Graph) -> onnx.ModelProto:
    """Return the user's model with the nodes of `graph`. All else stays: names, notes, dimensions and storage."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    body, read = result.graph, {*graph.consumers, *graph.outputs}
    unread = original.sources.keys() - read - {value.name for value in body.input}
    constants = [node for node in model.graph.node if node.output[0] in original.sources.keys() - unread]
    del body.node[:]
    body.node.extend(constants)
    for node in graph.nodes:
        proto = copied(node.call.proto)
        proto.input[:], proto.output[:] = node.inputs[: node.call.arity], node.outputs
        body.node.append(proto)
    gone = unread | (original.producer.keys() - graph.producer.keys())
    for tensor in [tensor for tensor in body.initializer if tensor.name in gone]:
        body.initializer.remove(tensor)
    for value in [value for value in body.value_info if value.name in gone]:
        body.value_info.remove(value)
    new = {name: source.array for name, source in graph.sources.items() if name not in original.sources}
    body.initializer.extend(numpy_helper.from_array(array, name) for name, array in new.items())
    result.ir_version = max(result.ir_version, 4)  # before that, each initializer had to be an input too
    return result


class OnnxMender(Mender):
    fragment: OnnxFragment
    dialect: OnnxDialect
    for_losses, for_constants = FOR_LOSSES, "store its result"

    def rewritten(self, graph: Graph, rule: str, keys: Collection[int], values: Values) -> Graph:
        ops, rewrite, _ = RULES[rule]
        knowledge = Knowledge(values, self.dialect.style)
        new_keys = itertools.count(1 + max(*self.graph.keys, *values.whole.keys, *graph.keys))
        nodes: list[Node] = []
        sources = dict(graph.sources)
        for node in graph.nodes:
            replacement = [node]
            if node.key in keys and (node.op in ops or not ops):
                with contextlib.suppress(Unfit):
                    site = Site(graph, node, knowledge, new_keys)
                    replacement = site.finished(rewrite(site))
                    sources |= site.sources
            nodes += replacement
        if tuple(nodes) == graph.nodes:
            return graph
        result = pruned(graph.edited(nodes=tuple(nodes), sources=sources))
        return marked_structural(result, self.dialect.style.opsets, unshare=False)

    def text_of(self, path: Path) -> str:
        """The dialect saves no text of a piece whose tensors are stored raw, as exporters store them."""
        return onnx.printer.to_text(onnx.load(path.with_suffix(".onnx")))

    def save(self, graph: Graph, folder: Path) -> Fragment:
        fragment, path = self.fragment, folder / "model.onnx"
        model = _spliced(fragment.model, self.graph, graph)
        if fragment.files_beside() or sum(source.array.nbytes for source in graph.sources.values()) > PROTOBUF_BYTES:
            import onnx_ir  # it takes over a second

            loaded = onnx_ir.from_proto(model)
            onnx_ir.external_data.set_base_dir(loaded.graph, fragment.path.absolute().parent)
            onnx_ir.save(loaded, path, external_data="model.onnx.data", size_threshold_bytes=1024)
            model = onnx.load(path, load_external_data=False)
        else:
            path.write_bytes(model.SerializeToString())
        write_npz(path.with_suffix(".npz"), fragment.inputs)
        return replace(fragment, path=path, model=model, is_exported=False)


def mender(fragment: OnnxFragment, request: GraphRequest) -> Mender:
    """The last graph is the most faithful one: it has the user's names, and stores tensors as they do."""
    *_, (dialect, graph) = graphs(fragment, request)
    return OnnxMender(fragment, dialect, graph)
