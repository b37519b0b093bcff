"""What LiteRT supports: its built-in ops, with the types that each takes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from keras_qdq._formats import Format, IntType
from keras_qdq._graph import OPS, Node
from keras_qdq._targets.target import Target

# The op version that a runtime needs for each type of operand, or a dash where it has no kernel.
_TABLE = """
    op                  built-in op             float32 int8 int16 int32 int64 bool uint8
    quantize            QUANTIZE                1       1    2     2     -     -    -
    dequantize          DEQUANTIZE              -       2    3     -     -     -    -
    cast                CAST                    1       3    1     1     1     1    1
    as_codes            CAST                    -       3    1     -     -     1    1
    reshape             RESHAPE                 1       1    1     1     1     1    1
    expand_dims         EXPAND_DIMS             1       1    1     1     1     1    1
    squeeze             SQUEEZE                 1       1    1     1     1     1    1
    transpose           TRANSPOSE               1       2    5     1     1     3    1
    concatenate         CONCATENATION           1       2    3     1     1     1    1
    stack               PACK                    1       2    3     1     1     -    1
    split               SPLIT                   1       2    4     3     1     -    1
    split               SPLIT_V                 1       2    1     1     1     -    1
    unstack             UNPACK                  1       2    4     1     -     3    2
    slice               STRIDED_SLICE           1       2    2     1     1     3    1
    crop                SLICE                   1       2    4     1     1     1    1
    update              DYNAMIC_UPDATE_SLICE    1       1    4     1     1     1    -
    pad                 PAD                     1       2    3     1     1     1    1
    pad                 PADV2                   1       2    3     1     1     1    1
    reflect             MIRROR_PAD              1       2    3     1     1     -    1
    tile                TILE                    1       3    3     1     1     1    1
    broadcast           BROADCAST_TO            2       3    3     2     2     2    2
    reverse             REVERSE_V2              1       3    3     1     1     2    1
    gather              GATHER                  1       2    4     1     1     3    1
    float_rows          EMBEDDING_LOOKUP        -       4    -     -     -     -    -
    resize_nearest      RESIZE_NEAREST_NEIGHBOR 1       2    4     -     -     -    1
    depth_to_space      DEPTH_TO_SPACE          1       2    -     1     1     -    1
    space_to_depth      SPACE_TO_DEPTH          1       2    -     1     1     -    1
    maximum             MAXIMUM                 1       2    4     1     1     -    1
    minimum             MINIMUM                 1       2    4     1     1     -    1
    select              SELECT_V2               1       1    1     1     1     1    1
    clamp               RELU                    1       2    3     -     -     -    -
    clamp               RELU6                   1       2    3     -     -     -    -
    max_pool            MAX_POOL_2D             1       2    3     -     -     -    1
    reduce_max          REDUCE_MAX              1       2    3     1     1     -    1
    reduce_min          REDUCE_MIN              1       2    3     1     1     -    1
    average_pool        AVERAGE_POOL_2D         1       2    3     -     -     -    -
    resize_bilinear     RESIZE_BILINEAR         1       2    4     -     -     -    -
    add                 ADD                     1       2    3     1     4     -    -
    subtract            SUB                     1       2    5     1     4     -    -
    multiply            MUL                     1       2    4     1     5     -    -
    matmul              BATCH_MATMUL            1       2    3     -     -     -    -
    mean                MEAN                    1       2    3     1     1     -    -
    sum                 SUM                     1       2    2     1     1     -    -
    softmax             SOFTMAX                 1       2    3     -     -     -    -
    sigmoid             LOGISTIC                1       2    3     -     -     -    -
    tanh                TANH                    1       2    3     -     -     -    -
    gelu                GELU                    1       2    -     -     -     -    -
    hard_silu           HARD_SWISH              1       1    -     -     -     -    -
    leaky_relu          LEAKY_RELU              1       1    2     -     -     -    -
    elu                 ELU                     1       -    -     -     -     -    -
    dense               FULLY_CONNECTED         1       4    7     -     -     -    -
    conv                CONV_2D                 1       3    4     -     -     -    -
    conv                CONV_3D                 1       -    -     -     -     -    -
    depthwise           DEPTHWISE_CONV_2D       2       3    5     -     -     -    -
    transposed          TRANSPOSE_CONV          4       4    4     -     -     -    -
    transposed          CONV_3D_TRANSPOSE       1       -    -     -     -     -    -
    shape               SHAPE                   1       1    1     1     1     1    1
    arg_max             ARG_MAX                 1       2    -     1     -     3    1
    arg_min             ARG_MIN                 1       2    -     1     -     3    1
    equal               EQUAL                   1       -    -     1     1     1    -
    not_equal           NOT_EQUAL               1       -    -     1     1     1    -
    less                LESS                    1       -    -     1     1     -    -
    less_equal          LESS_EQUAL              1       -    -     1     1     -    -
    greater             GREATER                 1       -    -     1     1     -    -
    greater_equal       GREATER_EQUAL           1       -    -     1     1     -    -
    divide              DIV                     1       -    -     1     -     -    -
    floor_divide        FLOOR_DIV               2       -    -     1     -     -    -
    modulo              FLOOR_MOD               1       -    -     1     1     -    -
    power               POW                     1       -    -     1     -     -    -
    squared_difference  SQUARED_DIFFERENCE      1       -    -     1     -     -    -
    abs                 ABS                     1       -    -     5     -     -    -
    negative            NEG                     1       -    -     1     1     -    -
    sign                SIGN                    1       -    -     2     -     -    -
    round               ROUND                   1       -    -     -     -     -    -
    floor               FLOOR                   1       -    -     -     -     -    -
    ceil                CEIL                    1       -    -     -     -     -    -
    exp                 EXP                     1       -    -     -     -     -    -
    log                 LOG                     1       -    -     -     -     -    -
    sqrt                SQRT                    1       -    -     -     -     -    -
    rsqrt               RSQRT                   1       -    -     -     -     -    -
    square              SQUARE                  1       -    -     -     -     -    -
    sin                 SIN                     1       -    -     -     -     -    -
    cos                 COS                     1       -    -     -     -     -    -
    log_softmax         LOG_SOFTMAX             1       -    -     -     -     -    -
    cumsum              CUMSUM                  1       -    -     1     1     -    -
    prod                REDUCE_PROD             1       -    -     1     1     -    -
    range               RANGE                   1       -    -     1     2     -    -
    logical_and         LOGICAL_AND             -       -    -     -     -     1    -
    logical_or          LOGICAL_OR              -       -    -     -     -     1    -
    logical_not         LOGICAL_NOT             -       -    -     -     -     1    -
    any                 REDUCE_ANY              -       -    -     -     -     1    -
    all                 REDUCE_ALL              -       -    -     -     -     1    -
    while               WHILE                   -       -    -     1     -     -    -
"""
_HEAD, *_ROWS = (line.split() for line in _TABLE.strip().splitlines())
_BUILT_INS = {op: name for op, name, *_ in reversed(_ROWS)}
VERSIONS = {
    name: {dtype: int(n) for dtype, n in zip(_HEAD[3:], versions, strict=True) if n != "-"}
    for op, name, *versions in _ROWS
    if op != "as_codes"
}
TYPES = {name: set(versions) for name, versions in VERSIONS.items()}

_FEWEST_PACKED_TAPS = 4096
"""XNNPACK takes no packed convolution. A smaller kernel is not worth the slower, built-in op."""
_FEWEST_DYNAMIC_TERMS = 64
"""In each sum of a convolution. With fewer, rounding the input takes longer than it saves."""


def built_in_op(node: Node) -> str | None:
    """Returns LiteRT's name for the op of `node`."""
    x, attrs = next(iter(node.inputs), node.output), node.attrs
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
    """Returns the dtype that selects the kernel for `node`."""
    is_pixels = node.op == "as_codes" and node.inputs[0].dtype == "uint8"
    return "int8" if is_pixels else node.inputs[OPS[node.op].data][0].dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class LiteRTTarget(Target):
    """A runtime that reads LiteRT files."""

    types: Mapping[str, set[str]]
    """The built-in ops that it has, each with the dtypes of its operands."""
    largest_ranks: Mapping[str, int] = dataclasses.field(
        default_factory=lambda: {"MAX_POOL_2D": 4, "AVERAGE_POOL_2D": 4}
    )
    largest_rescaling: float = 255.9
    """The most by which a linear kernel multiplies its sums. XNNPACK refuses 256."""
    reads_op_versions: bool = True
    """Whether it refuses an op of a later version than it knows."""

    def has(self, op: str, dtype: str | None = None) -> bool:
        types = self.types.get(_BUILT_INS.get(op, ""), set())
        return dtype in types if dtype else bool(types)

    def name_of(self, node: Node) -> str:
        return built_in_op(node) or node.op

    def lacks(self, node: Node) -> str | None:
        if not node.inputs or node.op == "island":
            return None
        name, dtype = self.name_of(node), operand_type(node)
        if name not in self.types:
            return f"the op {name}"
        if node.inputs[0].rank > self.largest_ranks.get(name, math.inf):
            return f"{name} on more than {self.largest_ranks[name]} axes"
        return None if dtype in self.types[name] else f"{name} on {dtype}"

    def packs(
        self, product: str | None, shape: Sequence[int], weights: IntType, x: IntType
    ) -> bool:
        """XNNPACK takes 4-bit weights only in a dense layer, with an even number of inputs."""
        if weights.num_bits > 4 or x.num_bits > 8 or product not in ("dense", "conv"):
            return False
        return shape[-2] % 2 == 0 if product == "dense" else math.prod(shape) >= _FEWEST_PACKED_TAPS

    def packs_for_floats(
        self, product: str | None, shape: Sequence[int], weights: Format, is_dynamic: bool
    ) -> bool:
        if is_dynamic:
            return bool(weights.group_size) or (product == "dense" and shape[-2] % 2 == 0)
        return weights.element.symmetric  # Dequantizing reads any such tensor.

    def dynamic_format(
        self, product: str, shape: Sequence[int], weights: Format, wanted: IntType
    ) -> Format | None:
        is_thin = product == "conv" and math.prod(shape[:-1]) < _FEWEST_DYNAMIC_TERMS
        if is_thin and weights.element.num_bits > 4:  # Packed ones would be unpacked on each run.
            return None
        return super().dynamic_format(product, shape, weights, wanted)

    def multiplies_pointwise(self, shape: Sequence[int], weights: IntType, x: IntType) -> bool:
        return self.packs("dense", shape, weights, x)

    def objection_to_groups(self, fmt: Format, is_dynamic: bool) -> str | None:
        element, size = fmt.element, fmt.group_size or 0
        if element.num_bits > 4 or not element.symmetric:
            lack = f"groups of {element.num_bits}-bit weights"
            lack += "" if element.symmetric else " with a zero point"
            cure = "symmetric ones of at most 4 bits, as the scheme 'weights-int4-g32' does"
        elif size % (unit := 32 if is_dynamic else 2):
            lack = f"groups of {size} weights{' and dynamic ranges' * is_dynamic}"
            cure = f"a `group_size` that is a multiple of {unit}"
        else:
            return None
        return f"{lack}, which {self.runtime} does not have. Use {cure}, or export to ONNX."
