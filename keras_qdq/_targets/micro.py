"""TFLite Micro, which has the reference kernels for some of LiteRT's ops."""

import dataclasses
from collections.abc import Mapping

from keras_qdq._targets import litert
from keras_qdq._targets.arithmetic.kernels import Kernel
from keras_qdq._targets.arithmetic.reference import ReferenceKernels
from keras_qdq._targets.litert import Versions

_OPS = """Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs
    BroadcastTo Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize
    Div DynamicUpdateSlice Elu EmbeddingLookup Equal EthosU Exp ExpandDims Fill Floor FloorDiv
    FloorMod FullyConnected Gather GatherNd Greater GreaterEqual HardSwish L2Normalization
    LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D
    Maximum Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReduceAll
    ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round
    Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square
    SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose TransposeConv Unpack While
    ZerosLike"""

ONLY_8_BITS = ("GATHER", "GATHER_ND", "MIRROR_PAD", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR")
INPUT_TYPES = ("float32", "int32", "int16", "int8", "uint8", "bool")
LARGEST_RANKS = {"STRIDED_SLICE": 4, **dict.fromkeys(("SLICE", "PAD", "PADV2", "TRANSPOSE"), 5)}
MOST_CONCATENATED = 10
MOST_CLASSES = 4095
"""Of a softmax of 8-bit values. It sums their exps in 12 whole bits."""


def _narrowed(ops: Mapping[str, Versions]) -> dict[str, Versions]:
    return {op: v._replace(int16=None) if op in ONLY_8_BITS else v for op, v in ops.items()}


TARGET = dataclasses.replace(
    litert.TARGET,
    name="micro",
    runtime="TFLite Micro",
    kernels=ReferenceKernels(),
    is_microcontroller=True,
    lacks=frozenset({(Kernel.BILINEAR, 16)}),
    keeps_transposed=True,
    narrow_sum_products=(),
    multiplies_symmetric_faster=False,
    most_keys_at_8_bits=32,
    moving=_narrowed(litert.TARGET.moving),
    interpolating=_narrowed(litert.TARGET.interpolating),
    functions={
        **{name: entry for name, entry in litert.TARGET.functions.items() if name != "gelu"},
        "elu": ("ELU", Versions(1, None)),
        "hard_sigmoid": ("HARD_SIGMOID", Versions(1, 1)),
    },
    wide_functions={"hard_silu": "GATED_HARD_SWISH"},
    float_tables=(),
    packed_products=("dense", "conv", "depthwise"),
    methods=tuple(f"Add{name}" for name in _OPS.split()),
)
