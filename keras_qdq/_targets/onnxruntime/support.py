"""What a runtime that reads ONNX files supports."""

import dataclasses

from keras_qdq._formats import Format, IntType
from keras_qdq._graph import Node
from keras_qdq._targets.target import Sizes, Target

_OPERATORS = """
    quantize:QuantizeLinear dequantize:DequantizeLinear cast:Cast as_codes:Cast barrier:Sum
    reshape:Reshape expand_dims:Unsqueeze squeeze:Squeeze transpose:Transpose concatenate:Concat
    split:Split slice:Slice pad:Pad reflect:Pad tile:Tile broadcast:Expand gather:Gather
    resize_nearest:Resize depth_to_space:DepthToSpace space_to_depth:SpaceToDepth maximum:Max
    minimum:Min select:Where clamp:Relu max_pool:MaxPool reduce_max:ReduceMax reduce_min:ReduceMin
    average_pool:AveragePool resize_bilinear:Resize resize_bicubic:Resize add:Add subtract:Sub
    multiply:Mul matmul:MatMul mean:ReduceMean sum:ReduceSum softmax:Softmax table:Gather
    sigmoid:Sigmoid tanh:Tanh hard_silu:HardSwish leaky_relu:LeakyRelu elu:Elu dense:Gemm conv:Conv
    depthwise:Conv transposed:ConvTranspose shape:Shape arg_max:ArgMax arg_min:ArgMin equal:Equal
    less:Less less_equal:LessOrEqual greater:Greater greater_equal:GreaterOrEqual modulo:Mod
    divide:Div power:Pow logical_and:And logical_or:Or logical_not:Not abs:Abs negative:Neg
    sign:Sign round:Round floor:Floor ceil:Ceil exp:Exp log:Log sqrt:Sqrt sin:Sin cos:Cos erf:Erf
    softplus:Softplus softsign:Softsign selu:Selu
    log_softmax:LogSoftmax cumsum:CumSum prod:ReduceProd range:Range loop:Scan top_k:TopK
    attention:GroupQueryAttention rotary:RotaryEmbedding rms_norm:SimplifiedLayerNormalization
"""
OPERATORS = dict(pair.split(":") for pair in _OPERATORS.split())
"""The ONNX operator for each op of the graph."""
_FUSED_GROUP_SIZES = (16, 32, 64, 128, 256)
_EXACT_AT_16_BITS = """move function add subtract multiply einsum masked_mean mean_of_squares
    sum_of_squares"""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class OnnxTarget(Target):
    """A runtime that reads ONNX files, and chooses the kernels between their quantizers itself."""

    signed: bool
    """Whether 8-bit tensors are stored as int8, and not as uint8."""
    has_integer_bias: bool
    """Whether its DequantizeLinear takes int32."""

    def has(self, op: str, dtype: str | None = None) -> bool:
        return op in OPERATORS

    def name_of(self, node: Node) -> str:
        return OPERATORS.get(node.op, node.op)

    def lacks(self, node: Node) -> str | None:
        return None if node.op in (*OPERATORS, "island") else f"the op {node.op}"

    def why_not_exact(self, op: str, element: IntType) -> str | None:
        if element.num_bits > 8 and op not in _EXACT_AT_16_BITS.split():
            return "computes it in float at 16 bits"
        return None

    def packs(self, product: str | None, shape: Sizes, weights: IntType, x: IntType) -> bool:
        """Returns whether weights of at most 4 bits are packed.

        ONNX Runtime casts a linear layer's packed weights to int8 as it loads the file. TensorRT
        does not, so such weights stay unpacked for it.
        """
        return weights.num_bits <= 4 and not (self.signed and product)

    def dynamic_format(
        self, product: str, shape: Sizes, weights: Format, wanted: IntType
    ) -> Format | None:
        """Returns the format of a dynamic input, or None for floats.

        The runtime kernel for groups of 4-bit weights rounds its input in the same groups.
        """
        fmt = super().dynamic_format(product, shape, weights, wanted)
        fits = weights.element.num_bits <= 4 and wanted.num_bits == 8
        if fmt and fits and weights.group_size in _FUSED_GROUP_SIZES:
            return Format(IntType(-127, 127, symmetric=True), 0, weights.group_size)
        return fmt
