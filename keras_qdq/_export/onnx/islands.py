"""Translating TensorFlow ops that the graph does not know, with tf2onnx."""

import copy
from typing import Any

import onnx
import tensorflow as tf

from keras_qdq._export.backend import Island
from keras_qdq._export.onnx.building import OPSET, OnnxBuilder, nested
from keras_qdq._export.quiet import without_native_logs, without_python_logs
from keras_qdq._export.result import ConversionError, require_packages

_COMPUTE_NOTHING = ("Cast", "Identity", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze")


def translate(function: Any, specs: list[tf.TensorSpec], layer: str) -> Island:
    require_packages(f"Layer {layer!r} has ops of TensorFlow's own, so its export", "tf2onnx")
    import tf2onnx

    try:
        with without_python_logs(), without_native_logs():
            graph = tf2onnx.convert.from_function(function, specs, opset=OPSET)[0].graph
    except Exception as error:  # Its errors have no common class.
        cause = f"Layer {layer!r} is more than tf2onnx can take: {str(error)[-300:]}."
        raise ConversionError(cause) from error
    ops = [inner.op_type for node in graph.node for inner in nested(node)]
    for op in (op for op in ops if not onnx.defs.has(op)):
        raise ConversionError(f"Layer {layer!r} needs the op {op}, which tf2onnx cannot convert.")
    ends = [*graph.input, *graph.output]
    has_floats = any(end.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for end in ends)
    floats = [n.op_type for n in graph.node if has_floats and n.op_type not in _COMPUTE_NOTHING]
    return Island((graph, [spec.name for spec in specs]), ops, floats)


def splice(builder: OnnxBuilder, island: Island, inputs: list[str]) -> list[str]:
    """Copies the island's nodes, and returns its outputs. tf2onnx's own names vary between runs."""
    graph, input_names = island.model
    names = {"": "", **dict(zip(input_names, inputs, strict=True))}

    def renamed(old: str) -> str:
        return names[old] if old in names else names.setdefault(old, builder.name("converted"))

    def rename(graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            names[tensor.name] = builder.constant(onnx.numpy_helper.to_array(tensor))
        for field in ("initializer", "value_info", "doc_string"):
            graph.ClearField(field)
        for node in graph.node:
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
            node.name = builder.name(node.op_type)
            for entry in node.attribute:
                if entry.HasField("t"):
                    entry.t.name = ""
                elif entry.HasField("g"):
                    entry.g.name = entry.name
                    rename(entry.g)
        for end in (*graph.input, *graph.output):
            end.name = renamed(end.name)
            for size in end.type.tensor_type.shape.dim:
                size.ClearField("dim_param")

    rename(graph := copy.deepcopy(graph))
    builder.nodes += graph.node
    return [end.name for end in graph.output]
