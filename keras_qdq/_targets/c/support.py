"""What the C kernels support: every op on codes, and a few on indices, flags and float inputs."""

import dataclasses

from keras_qdq._formats import Format, IntType
from keras_qdq._graph import OPS, Kind, Node
from keras_qdq._targets.target import Sizes, Target

_MOVES = """reshape expand_dims squeeze transpose slice reverse broadcast concatenate stack pad
    gather select barrier loop cast as_codes quantize dequantize"""
_ORDERING = "maximum minimum clamp reduce_max reduce_min top_k arg_max arg_min max_pool"
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"
_ON_CODES = """add subtract multiply einsum mean sum mean_of_squares sum_of_squares masked_mean
    softmax table dense conv depthwise average_pool resize_bilinear"""
_OPS = {
    "codes": f"{_MOVES} {_ORDERING} {_COMPARISONS} {_ON_CODES}",
    "int32": f"{_MOVES} {_ORDERING} {_COMPARISONS} add subtract multiply floor_divide modulo sum",
    "int16": f"{_MOVES} {_ORDERING}",
    "int8": f"{_MOVES} {_ORDERING}",
    "uint8": _MOVES,
    "int64": f"{_MOVES} {_COMPARISONS}",  # These are indices, which are held in 32 bits.
    "bool": f"{_MOVES} equal not_equal logical_and logical_or any all arg_max arg_min",
    "float32": f"{_MOVES} add subtract multiply divide maximum minimum clamp",
}
"""The ops for each type of operand."""
_CONSTANT_INPUTS = {"slice": slice(1, 3), "pad": slice(1, 2)}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CTarget(Target):
    def has(self, op: str, dtype: str | None = None) -> bool:
        return any(op in names.split() for names in _OPS.values())

    def name_of(self, node: Node) -> str:
        return node.op

    def lacks(self, node: Node) -> str | None:
        x, op = node.inputs[OPS[node.op].data][0], OPS[node.op]
        kind = "codes" if x.grid else x.dtype
        is_float_layer = kind == "float32" and not node.origin.is_exact
        if node.op not in _OPS.get(kind, "").split() or (is_float_layer and op.kind is Kind.KERNEL):
            return f"the op {node.op} on {x.dtype}"
        has_free_bounds = any(
            v.data is None for v in node.inputs[_CONSTANT_INPUTS.get(node.op, slice(0))]
        )
        if has_free_bounds or any(None in y.shape for y in node.outputs):
            return f"the op {node.op} with sizes or positions that depend on the data"
        if node.op == "dequantize" and x.grid.scale.ndim:
            return "floats from weights with a scale per channel"
        if node.op == "cast" and node.output.dtype in ("uint8", "int8", "int16", "bool"):
            return None if kind == "bool" else f"a cast from {x.dtype} to {node.output.dtype}"
        return None

    def packs(self, product: str | None, shape: Sizes, weights: IntType, x: IntType) -> bool:
        return weights.num_bits < 8

    def packed_bits(self, product: str | None, shape: Sizes, weights: Format) -> int:
        return weights.element.num_bits
