"""What LiteRT supports: its built-in ops, with the types that each takes."""

import dataclasses
import math
from collections.abc import Mapping

from keras_qdq._formats import Format, IntType
from keras_qdq._graph import OPS, Node
from keras_qdq._targets.target import Sizes, Target

# For the built-in ops on each row: the op version that a runtime needs for each type of operand,
# or a dash where it has no kernel.
_TABLE = """
    float32 int8 int16 int32 int64 bool uint8
    -       -    -     -     -     1    -     LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY
    -       -    -     -     -     1    -     REDUCE_ALL
    -       -    -     1     -     -    -     WHILE
    -       2    3     -     -     -    -     DEQUANTIZE
    -       4    -     -     -     -    -     EMBEDDING_LOOKUP
    1       -    -     -     -     -    -     ELU CONV_3D CONV_3D_TRANSPOSE ROUND FLOOR CEIL EXP LOG
    1       -    -     -     -     -    -     SQRT RSQRT SQUARE SIN COS LOG_SOFTMAX
    1       -    -     1     -     -    -     DIV POW SQUARED_DIFFERENCE
    1       -    -     1     1     -    -     LESS LESS_EQUAL GREATER GREATER_EQUAL FLOOR_MOD NEG
    1       -    -     1     1     -    -     CUMSUM REDUCE_PROD
    1       -    -     1     1     1    -     EQUAL NOT_EQUAL
    1       -    -     1     2     -    -     RANGE
    1       -    -     2     -     -    -     SIGN
    1       -    -     5     -     -    -     ABS
    1       1    -     -     -     -    -     HARD_SWISH
    1       1    1     1     1     1    1     RESHAPE EXPAND_DIMS SQUEEZE SELECT_V2 SHAPE
    1       1    2     -     -     -    -     LEAKY_RELU
    1       1    2     2     -     -    -     QUANTIZE
    1       1    4     1     1     1    -     DYNAMIC_UPDATE_SLICE
    1       2    -     -     -     -    -     GELU
    1       2    -     1     -     3    1     ARG_MAX ARG_MIN
    1       2    -     1     1     -    1     DEPTH_TO_SPACE SPACE_TO_DEPTH
    1       2    1     1     1     -    1     SPLIT_V
    1       2    2     1     1     -    -     SUM
    1       2    2     1     1     3    1     STRIDED_SLICE
    1       2    3     -     -     -    -     RELU RELU6 AVERAGE_POOL_2D BATCH_MATMUL SOFTMAX
    1       2    3     -     -     -    -     LOGISTIC TANH
    1       2    3     -     -     -    1     MAX_POOL_2D
    1       2    3     1     1     -    -     MEAN
    1       2    3     1     1     -    1     PACK MIRROR_PAD REDUCE_MAX REDUCE_MIN
    1       2    3     1     1     -    1     TOPK_V2
    1       2    3     1     1     1    1     CONCATENATION PAD PADV2
    1       2    3     1     4     -    -     ADD
    1       2    4     -     -     -    -     RESIZE_BILINEAR
    1       2    4     -     -     -    1     RESIZE_NEAREST_NEIGHBOR
    1       2    4     1     -     3    2     UNPACK
    1       2    4     1     1     -    1     MAXIMUM MINIMUM
    1       2    4     1     1     1    1     SLICE
    1       2    4     1     1     3    1     GATHER
    1       2    4     1     5     -    -     MUL
    1       2    4     3     1     -    1     SPLIT
    1       2    5     1     1     3    1     TRANSPOSE
    1       2    5     1     4     -    -     SUB
    1       3    1     1     1     1    1     CAST
    1       3    3     1     1     1    1     TILE
    1       3    3     1     1     2    1     REVERSE_V2
    1       3    4     -     -     -    -     CONV_2D
    1       4    7     -     -     -    -     FULLY_CONNECTED
    2       -    -     1     -     -    -     FLOOR_DIV
    2       3    3     2     2     2    2     BROADCAST_TO
    2       3    5     -     -     -    -     DEPTHWISE_CONV_2D
    4       4    4     -     -     -    -     TRANSPOSE_CONV
"""
_DTYPES, *_ROWS = (line.split() for line in _TABLE.strip().splitlines())
VERSIONS = {
    name: {dtype: int(n) for dtype, n in zip(_DTYPES, row, strict=False) if n != "-"}
    for row in _ROWS
    for name in row[len(_DTYPES) :]
}
# Any other op of the graph has a built-in op of the same name, or none.
_RENAMED = """
    as_codes:CAST concatenate:CONCATENATION stack:PACK unstack:UNPACK slice:STRIDED_SLICE crop:SLICE
    update:DYNAMIC_UPDATE_SLICE reflect:MIRROR_PAD broadcast:BROADCAST_TO reverse:REVERSE_V2
    float_rows:EMBEDDING_LOOKUP resize_nearest:RESIZE_NEAREST_NEIGHBOR select:SELECT_V2 clamp:RELU
    max_pool:MAX_POOL_2D average_pool:AVERAGE_POOL_2D subtract:SUB multiply:MUL matmul:BATCH_MATMUL
    sigmoid:LOGISTIC hard_silu:HARD_SWISH dense:FULLY_CONNECTED conv:CONV_2D
    depthwise:DEPTHWISE_CONV_2D transposed:TRANSPOSE_CONV divide:DIV floor_divide:FLOOR_DIV
    modulo:FLOOR_MOD power:POW negative:NEG prod:REDUCE_PROD any:REDUCE_ANY all:REDUCE_ALL
    top_k:TOPK_V2
"""
_BUILT_INS = {op: op.upper() for op in OPS if op.upper() in VERSIONS}
_BUILT_INS |= dict(pair.split(":") for pair in _RENAMED.split())
TYPES = {name: set(versions) for name, versions in VERSIONS.items()}

_FEWEST_PACKED_TAPS = 4096
"""The fewest weights for which a convolution is packed.

XNNPACK takes no packed convolution, and fewer weights are not worth the slower, built-in op.
"""
_FEWEST_DYNAMIC_TERMS = 64
"""The fewest terms in each sum of a convolution with a dynamic input.

With fewer terms, rounding the input takes longer than it saves.
"""


def built_in_op(node: Node) -> str | None:
    """Returns LiteRT's name for the op of `node`."""
    x, attrs = node.inputs[0], node.attrs
    match node.op:
        case "as_codes" if x.dtype == "uint8":
            return "QUANTIZE"
        case "split" if len(set(attrs["sizes"])) > 1:
            return "SPLIT_V"
        case "pad" if not node.inputs[2].is_zero:
            return "PADV2"
        case "clamp" if attrs["clamp"][1] == 6:
            return "RELU6"
        case "conv" | "transposed" if x.rank == 5:
            return "CONV_3D" if node.op == "conv" else "CONV_3D_TRANSPOSE"
    return _BUILT_INS.get(node.op)


def operand_type(node: Node) -> str:
    """Returns the dtype that selects the runtime kernel for `node`."""
    is_pixels = node.op == "as_codes" and node.inputs[0].dtype == "uint8"
    return "int8" if is_pixels else node.inputs[OPS[node.op].data][0].dtype


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LiteRTTarget(Target):
    """A runtime that reads LiteRT files."""

    types: Mapping[str, set[str]]
    """The runtime's built-in ops, each with the dtypes that its operands may have."""
    largest_ranks: Mapping[str, int]
    largest_rescaling: float = 255.9
    """The largest factor by which a linear op may rescale its sums. XNNPACK refuses 256."""
    one_scale_products: tuple[str, ...] = ()
    """The linear ops that take packed weights with a single scale."""
    reads_int2: bool = False
    reads_op_versions: bool = True
    """Whether the runtime refuses an op of a later version than it knows."""

    def has(self, op: str, dtype: str | None = None) -> bool:
        types = self.types.get(_BUILT_INS.get(op, ""), set())
        return dtype in types if dtype else bool(types)

    def name_of(self, node: Node) -> str:
        return built_in_op(node) or node.op

    def lacks(self, node: Node) -> str | None:
        if node.op == "island":
            return None
        name, dtype = self.name_of(node), operand_type(node)
        if name not in self.types:
            return f"the op {name}"
        if node.inputs[0].rank > self.largest_ranks.get(name, math.inf):
            return f"{name} on more than {self.largest_ranks[name]} axes"
        return None if dtype in self.types[name] else f"{name} on {dtype}"

    def packs(self, product: str | None, shape: Sizes, weights: IntType, x: IntType) -> bool:
        """Returns whether weights of at most 4 bits are packed in an integer layer.

        XNNPACK takes 4-bit weights only in a dense layer with an even number of inputs. Large
        convolutions are packed too, and run in the built-in op.
        """
        if weights.num_bits > 4 or x.num_bits > 8 or product not in ("dense", "conv"):
            return False
        return shape[-2] % 2 == 0 if product == "dense" else math.prod(shape) >= _FEWEST_PACKED_TAPS

    def packs_for_floats(
        self, product: str | None, shape: Sizes, weights: Format, is_dynamic: bool
    ) -> bool:
        if is_dynamic:
            return bool(weights.group_size) or (product == "dense" and shape[-2] % 2 == 0)
        return weights.element.symmetric  # Dequantizing reads any such tensor.

    def packed_bits(self, product: str | None, shape: Sizes, weights: Format) -> int:
        """Returns 2 where XNNPACK takes 2-bit weights, and otherwise 4.

        XNNPACK takes them in a dense layer whose rows fill whole bytes.
        """
        is_narrow = weights.element.num_bits <= 2 and not weights.group_size
        return (
            2 if self.reads_int2 and is_narrow and product == "dense" and shape[-2] % 4 == 0 else 4
        )

    def dynamic_format(
        self, product: str, shape: Sizes, weights: Format, wanted: IntType
    ) -> Format | None:
        is_thin = product == "conv" and math.prod(shape[:-1]) < _FEWEST_DYNAMIC_TERMS
        if is_thin and weights.element.num_bits > 4:  # Packed weights would be unpacked each run.
            return None
        return super().dynamic_format(product, shape, weights, wanted)

    def multiplies_pointwise(self, shape: Sizes, weights: IntType, x: IntType) -> bool:
        return self.packs("dense", shape, weights, x)

    def objection_to_groups(self, fmt: Format, is_dynamic: bool) -> str | None:
        element, size = fmt.element, fmt.group_size or 0
        if element.num_bits > 4 or not element.symmetric:
            lack = f"groups of {element.num_bits}-bit weights"
            lack += "" if element.symmetric else " with a zero point"
            cure = "symmetric weights of at most 4 bits, as the scheme 'weights-int4-g32' does"
        elif size % (unit := 32 if is_dynamic else 2):
            lack = f"groups of {size} weights{' and dynamic ranges' * is_dynamic}"
            cure = f"a `group_size` that is a multiple of {unit}"
        else:
            return None
        return f"{lack}, which {self.runtime} does not have. Use {cure}, or export to ONNX."
