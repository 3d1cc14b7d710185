"""Sorts the ops of ONNX and PyTorch by the way in which they round."""

from enum import Enum, auto


class Kind(Enum):
    SHAPE = auto()
    """It reads no values."""
    MOVE = auto()
    """It copies or selects elements, and rounds only if it changes their type."""
    ARITHMETIC = auto()
    """It rounds once, correctly."""
    FUNCTION = auto()
    """An approximation, accurate against its result."""
    BOUNDED = auto()
    """An approximation, accurate against a range of about 1, and so not in its far tails."""
    GATED = auto()
    """Its input times a bounded function."""
    AFFINE = auto()
    """A few products and sums for each element, which may cancel."""
    SUM = auto()
    """Long sums of elements or of products, in any order."""
    SOFTMAX = auto()
    NORM = auto()
    """It subtracts a mean and divides by a deviation."""
    STEP = auto()
    """Its result jumps where its input crosses an edge."""
    CHOICE = auto()
    """It ranks elements, and may return their indices."""
    GENERAL = auto()
    """Any other op. It is allowed the errors of a long sum, against the typical size of its result."""


_NAMES = {
    Kind.SHAPE: "shape size zeroslike oneslike fulllike newzeros newones newfull eyelike",
    Kind.MOVE: """
        abs amax amin cast castlike cat centercroppad clamp clampmax clampmin clip clone col2im compress concat
        concatfromsequence constantpadnd copy depthtospace diagembed diagonalscatter dropout embedding expand fill
        flatten flip gather gatherelements gathernd globalmaxpool hardtanh identity im2col index indexcopy indexfill
        indexselect maskedfill maskedscatter maskedselect maximum maxunpool minimum neg onehot optional
        optionalgetelement pad pixelshuffle pixelunshuffle reducemax reducemin reflectionpad1d reflectionpad2d relu
        repeat replicationpad1d replicationpad2d reshape reversesequence roll selectscatter sequenceat
        sequenceconstruct sequenceerase sequenceinsert slice slicescatter spacetodepth split splittosequence squeeze
        stack tile tocopy transpose tril trilu triu unsqueeze upsamplenearest1d upsamplenearest2d where zero""",
    Kind.ARITHMETIC: "add arange constantofshape dequantizelinear div full leakyrelu mul prelu range rsub sqrt sub",
    Kind.FUNCTION: "cosh exp exp2 pow reciprocal rsqrt softsign tan",
    Kind.BOUNDED: """
        acos acosh asin asinh atan atanh celu cos elu erf erfc expm1 hardsigmoid log log10 log1p log2
        logsigmoidforward selu sigmoid sin sinh softplus tanh""",
    Kind.GATED: "fastgelu gelu hardswish mish quickgelu silu swish",
    Kind.AFFINE: """
        addcdiv addcmul batchnormalization indexput lerp nativebatchnorm nativebatchnormlegitnotraining scatter
        scatterelements scatternd""",
    Kind.SUM: """
        adaptiveavgpool2d addmm addmv averagepool avgpool2d avgpool3d baddbmm bmm conv convolution convtranspose cumsum
        dot einsum gemm globalaveragepool indexadd linalgvectornorm matmul mean mm mv reducel1 reducel2 reducemean
        reducesum reducesumsquare scatteradd sum""",
    Kind.SOFTMAX: "logsoftmax safesoftmax softmax",
    Kind.NORM: "groupnormalization instancenormalization layernormalization nativegroupnorm nativelayernorm",
    Kind.STEP: """
        ceil dynamicquantizelinear floor floordivide fmod frac hardshrink mod quantizelinear remainder round sgn
        shrink sign threshold thresholdedrelu trunc""",
    Kind.CHOICE: """
        adaptivemaxpool2d argmax argmin cummax cummin hardmax kthvalue max maxpool maxpool2dwithindices
        maxpool3dwithindices median min sort topk""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

FIXED_RANGES = {"sigmoid": (0.0, 1.0), "softmax": (0.0, 1.0), "safesoftmax": (0.0, 1.0), "tanh": (-1.0, 1.0)}
"""Quantisers give these ops their whole range, however little of it the values use."""

KEEP_THE_SCALE = ("pool", "mean", "resize", "upsample")
"""Ops with one of these in their names average their input, so quantisers often give the result the input's scale."""

POLES = {"div": -1, "reciprocal": 0, "rsqrt": 0}
"""For each op that divides, the position of the divisor among its operands."""

BIAS_FIRST = {"addmm", "addmv", "baddbmm"}
DOMAIN_EDGES = {"acos", "acosh", "asin", "atanh", "log1p"}
"""The domains of these end at 1 or -1."""

EQUALITIES = {"eq", "equal", "ne"}
WHOLE_STEPS = {"cast", "castlike", "ceil", "copy", "floor", "round", "tocopy", "trunc"}
"""These jump at whole numbers, or halfway between them."""


def plain_name(op: str) -> str:
    """Spell an op so that `LeakyRelu` and `leaky_relu_` are the same."""
    return op.lower().replace("_", "")


def kind_of(name: str) -> Kind:
    return _KINDS.get(name, Kind.GENERAL)
