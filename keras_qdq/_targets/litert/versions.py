"""The version of each op in a file, and the oldest release of LiteRT that computes the file.

Releases go by TensorFlow's version numbers, as `min_runtime_version` does. The releases from 2.7
on were tested.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from keras_qdq._graph import OPS, Graph, Kind, Node
from keras_qdq._targets.litert.support import VERSIONS, built_in_op, operand_type

_OLDEST_RELEASE = "1.14.0"
# The releases that have added the op versions that we write.
_RELEASES = {
    "1.15.0": "DEQUANTIZE:3 HARD_SWISH:1 MUL:3 QUANTIZE:2 SUM:2 WHILE:1 DEPTH_TO_SPACE:1",
    "2.0.0": "FULLY_CONNECTED:5",
    "2.1.0": "RELU:2 STRIDED_SLICE:3",
    "2.2.0": "SELECT_V2:1 RESIZE_BILINEAR:3 UNPACK:3 REVERSE_V2:2",
    "2.3.0": """AVERAGE_POOL_2D:3 BATCH_MATMUL:1 BATCH_MATMUL:2 CONCATENATION:3 CONV_2D:4
        DEPTHWISE_CONV_2D:5 DEPTHWISE_CONV_2D:6 FULLY_CONNECTED:7 LEAKY_RELU:2 LOGISTIC:3
        MAX_POOL_2D:3 MAXIMUM:4 MINIMUM:4 MIRROR_PAD:2 MUL:4 PACK:3 SOFTMAX:3 SPLIT:4 SPLIT_V:2
        TANH:3 UNPACK:4 RESIZE_NEAREST_NEIGHBOR:3 STRIDED_SLICE:4 TRANSPOSE:4""",
    "2.4.0": """ADD:3 BATCH_MATMUL:3 CONV_2D:5 CUMSUM:1 GATHER:4 MEAN:3 PAD:3 PADV2:3
        RESIZE_NEAREST_NEIGHBOR:4 SLICE:4 SUB:4 SUB:5 TRANSPOSE:5""",
    "2.5.0": """BROADCAST_TO:2 BROADCAST_TO:3 CONV_3D:1 DEPTH_TO_SPACE:2 REDUCE_MAX:3 REDUCE_MIN:3
        RELU:3 RELU6:3 RESIZE_BILINEAR:4 REVERSE_V2:3 SLICE:5""",
    "2.6.0": "ADD:4 CONV_3D_TRANSPOSE:1 MUL:5 PAD:4 PADV2:4 REDUCE_ALL:1",
    "2.7.0": "DEQUANTIZE:5",
    "2.8.0": "CAST:3 TILE:3",
    "2.9.0": "ARG_MAX:3 ARG_MIN:3 CONV_2D:6 DYNAMIC_UPDATE_SLICE:1 GELU:1 GELU:2",
    "2.11.0": "SIGN:1",
    "2.12.0": "ABS:5 CONV_2D:7 SIGN:2 TRANSPOSE_CONV:4",
    "2.13.0": "DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10 MIRROR_PAD:3 TOPK_V2:3",
    "2.14.0": "RANGE:2",
    "2.15.0": "CONV_2D:8 FULLY_CONNECTED:11",
    "2.17.0": "FULLY_CONNECTED:12",
    "2.18.0": "DEQUANTIZE:6 EMBEDDING_LOOKUP:4",
    "2.20.0": "DYNAMIC_UPDATE_SLICE:4",
    "2.21.0": "DEQUANTIZE:7 FULLY_CONNECTED:14",
}
_FOR_FIVE_AXES = {"TRANSPOSE": 4, "STRIDED_SLICE": 4, "SLICE": 5, "PAD": 4, "PADV2": 4}
_DYNAMIC = {"dense": 12, "conv": 5, "depthwise": 6}
_PACKED = {"dense": 10, "conv": 7, "depthwise": 7}
_NARROW_SUMS = {"dense": 11, "conv": 8}


class LateFeature(NamedTuple):
    """A use of an op that needs a later release than the op's version implies."""

    release: str
    is_used_by: Callable[[Node], Any]
    guard: tuple[str, int] | None = None
    """An op and a version that no earlier release has, if those releases compute it wrongly.

    The file lists the guard among its op codes, and never uses it. A runtime ignores
    `min_runtime_version`, but it refuses a file with an op code that it does not know.
    """


def _is_packed_dense(node: Node) -> bool:
    return node.op == "dense" and node.inputs[1].is_packed


def _has_second_zero_point(node: Node) -> bool:
    """Returns whether `node` is an int8 matrix product whose second operand has a zero point.

    From ai-edge-litert 2.0 to 2.1.2, XNNPACK accepts such a product and ignores the zero point.
    """
    return node.op == "matmul" and node.output.dtype == "int8" and node.inputs[1].grid.zero_point


def _widens(node: Node) -> bool:
    return node.op == "quantize" and (node.inputs[0].dtype, node.output.dtype) == ("int8", "int16")


_LATE_FEATURES = [
    LateFeature("2.19.0", _is_packed_dense),
    LateFeature("2.20.0", lambda node: node.op == "sum" and node.output.dtype == "int16"),
    LateFeature(
        "2.20.0", lambda node: any(x.is_grouped for x in node.inputs), ("DYNAMIC_UPDATE_SLICE", 4)
    ),
    LateFeature("2.22.0", _has_second_zero_point, ("UNPACK", 5)),
    LateFeature("2.22.0", _widens),
    LateFeature("2.22.0", lambda node: node.op == "tile" and node.output.dtype == "int16"),
]


def late_features(graph: Graph) -> list[LateFeature]:
    return [own for own in _LATE_FEATURES if any(map(own.is_used_by, graph.all_operations()))]


def op_version(node: Node, marks_scales: bool) -> int:
    """Follows `GetBuiltinOperatorVersion` in `tools/versioning/op_version.cc`.

    Old runtimes would read only the first of a dense layer's scales. With `marks_scales`, such a
    layer gets a later version than it needs, so that they refuse it.
    """
    name, x = built_in_op(node) or "", node.inputs[0]
    needed = [VERSIONS[name].get(operand_type(node), 1), _FOR_FIVE_AXES.get(name, 1) * (x.rank > 4)]
    if node.op == "quantize":
        needed.append(2 if node.output.grid.is_wide else 1)
    elif node.op == "dequantize":
        needed.append({2: 7, 4: 6}.get(x.packed_bits or 8, 5 if x.grid.format.per_channel else 1))
    elif node.op.startswith("resize") and (node.attrs.get("half_pixel") or node.attrs.get("align")):
        needed.append(3)
    elif node.op == "multiply" and node.grid:  # Version 3 may scale its products up.
        needed.append(3 if x.grid.scale * node.inputs[1].grid.scale >= node.grid.scale else 1)
    elif OPS[node.op].kind is Kind.LINEAR:
        kernel, is_dense = node.inputs[1], node.op == "dense"
        fmt = kernel.grid and kernel.grid.format
        needed += [
            5 * (is_dense and node.output.rank > 2),
            6 * (name == "CONV_2D" and kernel.shape[-1] != x.shape[-1]),
            10 * bool(is_dense and marks_scales and fmt and fmt.per_channel),
            14 * bool(fmt and (fmt.group_size or kernel.packed_bits == 2)),
            _DYNAMIC[node.op] if "dynamic" in node.attrs else 1,
            _PACKED[node.op] if kernel.is_packed else 1,
            _NARROW_SUMS.get(node.op, 1) if node.attrs.get("has_narrow_sums") else 1,
        ]
    return max(needed)


def oldest_runtime(ops: Iterable[tuple[str, int]], at_least: Iterable[str]) -> str:
    """Returns the first release that has all of these ops, at their versions."""
    used = {f"{name}:{version}" for name, version in ops}
    needed = [release for release, new in _RELEASES.items() if used.intersection(new.split())]
    releases = [_OLDEST_RELEASE, *filter(None, at_least), *needed]
    return max(releases, key=lambda release: tuple(map(int, release.split("."))))
