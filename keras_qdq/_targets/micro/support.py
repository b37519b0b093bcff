"""What TFLite Micro supports: a subset of LiteRT's ops, for a subset of their types."""

import dataclasses
import functools

from keras_qdq._formats import IntType
from keras_qdq._graph import OPS, Graph, Kind, Node
from keras_qdq._targets.litert import support as litert
from keras_qdq._targets.micro.cmsis_nn import fault_met_by
from keras_qdq._targets.target import Sizes

_METHODS = """Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs
    BroadcastTo Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize
    Div DynamicUpdateSlice Elu EmbeddingLookup Equal EthosU Exp ExpandDims Fill Floor FloorDiv
    FloorMod FullyConnected Gather GatherNd Greater GreaterEqual HardSwish L2Normalization
    LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D
    Maximum Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReduceAll
    ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round
    Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square
    SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose TransposeConv Unpack While
    ZerosLike"""
"""The ops that `MicroMutableOpResolver` can register."""

# For each dtype, the ops that take it in LiteRT and not in TFLite Micro.
_MISSING = {
    "int16": "GATHER MIRROR_PAD REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR",
    "int32": """ABS ARG_MAX ARG_MIN CUMSUM DEPTH_TO_SPACE EXPAND_DIMS FLOOR_DIV FLOOR_MOD GATHER
        MEAN MIRROR_PAD NEG REDUCE_MAX REDUCE_MIN SELECT_V2 SPACE_TO_DEPTH SUM TRANSPOSE""",
    "bool": """ARG_MAX ARG_MIN DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER PAD PADV2 SELECT_V2
        TRANSPOSE UNPACK""",
}
_FOR_ANY_TYPE = """BROADCAST_TO EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL RESHAPE
    REVERSE_V2 SHAPE SQUEEZE"""
"""The only ops of TFLite Micro that exported files use on int64 and uint8."""
LARGEST_RANKS = dict.fromkeys(("STRIDED_SLICE", "MAX_POOL_2D", "AVERAGE_POOL_2D"), 4)
LARGEST_RANKS |= dict.fromkeys(("SLICE", "PAD", "PADV2", "TRANSPOSE", "BROADCAST_TO"), 5)
MOST_CONCATENATED = 10
MOST_CLASSES = 4095
"""The most classes in an 8-bit softmax. The runtime kernel sums the exps with 12 integer bits."""


@functools.cache
def method_for(op: str) -> str | None:
    """Returns the method of the resolver that registers a built-in op, if there is one."""
    wanted = op.replace("_", "").replace("-", "").upper()
    return next((f"Add{name}" for name in _METHODS.split() if name.upper() == wanted), None)


TYPES = {
    op: {dtype for dtype in types if op not in _MISSING.get(dtype, "").split()}
    - (set() if op in _FOR_ANY_TYPE.split() else {"int64", "uint8"})
    for op, types in litert.TYPES.items()
    if method_for(op) and op != "EMBEDDING_LOOKUP"
} | {"ELU": {"float32", "int8"}}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MicroTarget(litert.LiteRTTarget):
    packed_products: tuple[str, ...] = ("dense", "conv")

    def lacks(self, node: Node) -> str | None:
        if node.op == "island":
            missing = [op for op in node.attrs["island"].ops if not method_for(op)]
            return f"the op {missing[0]}" if missing else None
        if node.op == "dequantize" and node.inputs[0].grid.format.per_channel:
            return "floats from weights with a scale per channel"
        return super().lacks(node)

    def would_misread(self, graph: Graph) -> bool:
        """Returns whether TFLite Micro would load a file for LiteRT, and compute it wrongly."""
        nodes = list(graph.all_operations())
        islands = [node.attrs["island"] for node in nodes if node.op == "island"]
        ops = [self.name_of(node) for node in nodes if node.op != "island"]
        ops += [op for island in islands for op in island.ops]
        return all(map(method_for, ops)) and any(map(self._misreads, nodes))

    def _misreads(self, node: Node) -> bool:
        if node.grid and fault_met_by(node):
            return True
        if OPS[node.op].kind is Kind.LINEAR:
            x, kernel, *_ = node.inputs
            has_scales = node.op == "dense" and kernel.grid and kernel.grid.format.per_channel
            is_hybrid = kernel.grid and not x.grid
            return bool(is_hybrid or kernel.is_packed or (has_scales and x.dtype == "int16"))
        if node.op == "softmax" and node.inputs[0].dtype == "int8":
            return (node.output.shape[-1] or 0) > MOST_CLASSES
        return bool(self.lacks(node))

    def packs(self, product: str | None, shape: Sizes, weights: IntType, x: IntType) -> bool:
        return weights.num_bits <= 4 and x.num_bits <= 8 and product in self.packed_products

    def multiplies_pointwise(self, shape: Sizes, weights: IntType, x: IntType) -> bool:
        return False
