"""Tables in a form that is quick to read. ONNX Runtime's Gather makes a call for each entry."""

import onnx

from keras_qdq._export.onnx.building import OnnxBuilder

_FEWEST_ENTRIES = 256


def flatten_look_ups(builder: OnnxBuilder) -> None:
    """GatherElements takes a tenth of the time, and wants its indices in a vector."""
    nodes, builder.nodes = builder.nodes, []
    for node in nodes:
        table = builder.constants.get(node.input[0]) if node.op_type == "Gather" else None
        if table is not None and len(table.dims) == 1 and table.dims[0] >= _FEWEST_ENTRIES:
            scope, indices = node.name, node.input[1]
            flat = builder.reshape(scope, indices, [-1])
            entries = builder.emit("GatherElements", scope, [table.name, flat])
            inputs = [entries, builder.emit("Shape", scope, [indices])]
            node = onnx.helper.make_node("Reshape", inputs, node.output, node.name, allowzero=1)
        builder.add(node)
