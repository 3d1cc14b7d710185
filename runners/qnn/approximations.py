"""The functions that QNN takes from tables. Qualcomm states no sizes: `benchmarks/approximations.py` measured these.

Most are at their coarsest when they are fused into the convolution or the product before them.
"""

from nnrepro.runners.interface import Approximation

_GELU = 0.004
APPROXIMATIONS = (
    Approximation("GELU", ["Gelu"], _GELU),
    # Exporters write GELU around Erf or Tanh, with its factor of 0.5 in any place.
    *(Approximation("GELU", [op, "Add", *["Mul"] * count], _GELU) for op in ("Erf", "Tanh") for count in (1, 2)),
    Approximation("Sigmoid, also inside SiLU", ["Sigmoid"], 0.0035),
    Approximation("Tanh", ["Tanh"], 0.007),
    Approximation("Softplus, also inside Mish", ["Softplus"], 0.013),
    Approximation("Mish", ["Mish"], 0.025),
    Approximation("LSTM", ["LSTM"], 0.01),
    # ONNX Runtime's quantiser gives weights uint8 with any zero point, and the HTP's kernels hold them as int8.
    Approximation("weights that do not fit int8 around their zero point", ["DequantizeLinear"], drops_a_bit=True),
)
