"""A stand-in compiler: eager PyTorch, with a fault in the convolution or linear kernel for one size of weight."""

from nnrepro.runners.interface import Runner


def prepare(kind):
    import torch  # noqa: F401


def compile_torch(module, inputs, fault):
    """`fault` is SHAPE@KIND, as in 64x32@swap or 8x3x3x3@x1.01."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes, kind = fault.split("@")
    shape = tuple(int(size) for size in sizes.split("x"))
    weight_positions = {"convolution": 1, "mm": 1, "addmm": 2}

    class BadKernel(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **keywords or {})
            position = weight_positions.get(op.overloadpacket.__name__)
            if position is None or arguments[position].shape != shape:
                return result
            if kind == "swap":
                return result.index_select(1, torch.tensor([1, 0, *range(2, result.shape[1])]))
            return result * float(kind[1:])

    def run(*inputs):
        with BadKernel():
            return module(*inputs)

    return run


RUNNER = Runner(
    name="bad-kernel",
    distribution="torch",
    install="pip install torch",
    on_pypi=False,
    prepare=prepare,
    compile_torch=compile_torch,
    options={"fault": ["none"]},
    keeps_structure=True,
)
