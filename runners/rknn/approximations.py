"""Where RKNN-Toolkit2 departs from a model by design. `benchmarks/approximations.py` measured the size."""

from nnrepro.runners.interface import Approximation

APPROXIMATIONS = (
    # A tensor whose zero point lies in the middle of its range gets 128/127 of the model's scale.
    *(
        Approximation("the scale of a QDQ tensor by 128/127 of it", [op], steps=1.01)
        for op in ("QuantizeLinear", "DequantizeLinear")
    ),
)
