"""What ONNX's operators mean to quantization."""

from typing import Any

import onnx

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"

BARRIER = "Sum"
"""With one input it is a copy, and one that ONNX Runtime neither removes nor fuses across."""

INTEGER_BARRIER = "Max"
"""Likewise a copy. It keeps ONNX Runtime from an integer kernel that other runtimes may use."""

AT_RUN_TIME = "/at:run_time"
"""Ends the scope of the nodes of a layer that rounds its input at run time."""

PRODUCTS = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1, "Gemm": 0}
"""Those whose second input may be a kernel, with the axis of its output channels as we write it."""

CLAMPS = {"Relu", "Clip"}

RESHAPING = {"Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}

MOVING = RESHAPING | {
    *("Concat", "DepthToSpace", "Expand", "Pad", "SpaceToDepth", "Split", "Tile"),
    *("Gather", "GatherElements", "GatherND"),
}
SELECTING = {"GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Relu", "Where"}

COMBINING = PRODUCTS.keys() | {
    *("AveragePool", "CumSum", "Einsum", "GlobalAveragePool", "LogSoftmax", "Softmax"),
    *("ReduceL2", "ReduceLogSumExp", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
}
"""They compute each result from many values. An integer kernel does that once."""

LOOPING = {"GRU", "LSTM", "Loop", "RNN", "Scan"}

_NEAREST = ("Resize", b"nearest")
_SOURCES = {
    **dict.fromkeys(("Concat", "Max", "Min"), slice(None)),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def is_dynamic(node: onnx.NodeProto) -> bool:
    return node.name.rpartition("/")[0].endswith(AT_RUN_TIME)


def sources(node: onnx.NodeProto) -> list[str]:
    """The inputs whose values make up the result, if `node` only moves or selects values."""
    kind = node.op_type
    if kind not in MOVING | SELECTING and (kind, attributes(node).get("mode")) != _NEAREST:
        return []
    return [tensor for tensor in node.input[_SOURCES.get(kind, slice(1))] if tensor]


def nested(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """`node`, and all nodes in its branches or its loop's body."""
    return [node, *(n for entry in node.attribute for inner in entry.g.node for n in nested(inner))]


def reads(node: onnx.NodeProto) -> list[str]:
    """The tensors that `node` uses. A subgraph uses outer ones without listing them."""
    return [tensor for inner in nested(node) for tensor in inner.input if tensor]
