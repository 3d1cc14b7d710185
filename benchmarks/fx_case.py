"""The FX minifier's case: YOLO on a simulated compiler that drops any `copy_` without users.

As a runner file it is that compiler, for nnrepro. As a script it runs PyTorch's minifier against the
same fault, and prints its figures as JSON. The fault is a stand-in, not a real bug.
"""

import contextlib
import io
import json

from nnrepro.runners.interface import Runner


def drop_dead_copies(module):
    import torch

    for node in reversed(module.graph.nodes):
        if node.target is torch.ops.aten.copy_.default and not node.users:
            module.graph.erase_node(node)
    module.recompile()
    return module


def prepare(kind):
    import torch._dynamo
    import torch.fx.experimental.proxy_tensor  # noqa: F401


def compile_torch(module, inputs):
    from torch.fx.experimental.proxy_tensor import make_fx

    return drop_dead_copies(make_fx(module)(*inputs))


RUNNER = Runner(
    name="drops-copies",
    distribution="torch",
    install="pip install torch",
    prepare=prepare,
    compile_torch=compile_torch,
    keeps_structure=True,
)


def minify():
    import copy

    import hosts
    import torch
    from torch._functorch.fx_minifier import minifier
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._pytree import tree_leaves

    model, inputs = hosts.yolo()
    state = dict(model.state_dict())

    def flat(*tensors):
        return tree_leaves(torch.func.functional_call(model, dict(zip(state, tensors[1:], strict=True)), tensors[:1]))

    checks = 0

    def fails(module, inputs):
        nonlocal checks
        checks += 1
        expected = tree_leaves(module(*[tensor.clone() for tensor in inputs]))
        actual = tree_leaves(drop_dead_copies(copy.deepcopy(module))(*[tensor.clone() for tensor in inputs]))
        return not all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))

    arguments = [*inputs, *state.values()]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        module, inputs = minifier(make_fx(flat)(*arguments), arguments, fails, dump_state=lambda *_: None)
    calls = [n for n in module.graph.nodes if n.op == "call_function" and "getitem" not in str(n.target)]
    size = len(module.code) + sum(tensor.nbytes for tensor in inputs)
    print(json.dumps({"ops": len(calls), "bytes": size, "checks": checks}))


if __name__ == "__main__":
    minify()
