"""Everything that keras_qdq needs from tf2onnx, little of which is public."""

import collections
import traceback
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from keras_qdq._internals.tf2onnx_handlers import ANCHORED, HANDLERS
from keras_qdq._internals.tf_api import MARKER_ATTRIBUTE, MARKER_OP

OPSET = 18
AXES_ATTRIBUTE = "keras_axes"
"""Of a marker: the transposition that gives its tensor the layout that it has in Keras."""


def convert(function: tf.types.experimental.ConcreteFunction, names: list[str]) -> onnx.GraphProto:
    """A float graph that still has the markers, and whose inputs have `names`."""
    inputs = [x.name for x in function.inputs[: len(names)]]
    outputs = [y.name for y in function.outputs]
    frozen = tf_loader.from_function(function, inputs, outputs)
    _anchor_markers(frozen, function.inputs[0])
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        converted = tfonnx.process_tf_graph(
            graph,
            opset=OPSET,
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=dict(zip(inputs, names, strict=True)),
            custom_op_handlers={op: (handler, []) for op, handler in HANDLERS.items()},
        )
        return optimizer.optimize_graph(converted, False, _OPTIMIZERS).make_model("").graph


def failed_node(error: Exception) -> str:
    """The name of the node that tf2onnx was at, which its errors seldom give."""
    nodes = [frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return " ".join(str(getattr(node, "name", "")) for node in nodes)


def _anchor_markers(graph: tf.compat.v1.GraphDef, anchor: tf.Tensor) -> None:
    """Makes each marker depend on an input, because tf2onnx folds away those on constants."""
    for node in (node for node in graph.node if node.op == MARKER_OP):
        number, dtype = node.attr[MARKER_ATTRIBUTE].i, node.attr["T"].type
        node.op, node.input[:] = "IdentityN", [node.input[0], anchor.name]
        node.ClearField("attr")
        node.attr["T"].list.type[:] = [dtype, anchor.dtype.as_datatype_enum]
        node.attr[ANCHORED].i = number


class _Transposes(optimizer.TransposeOptimizer):
    """Moves transposes through markers too, so that those between convolutions cancel."""

    def _initialize_handlers(self) -> None:
        super()._initialize_handlers()
        self._handler_map[MARKER_OP] = self._through_marker

    def _through_marker(self, transpose: Any, marker: Any) -> bool:
        order = transpose.get_attr_value("perm")
        axes = marker.get_attr_value(AXES_ATTRIBUTE, range(len(order)))
        if moved := self._switch_transpose_and_node(marker, transpose):
            marker.set_attr(AXES_ATTRIBUTE, [order[axis] for axis in axes])
        return bool(moved)


# Not ReshapeOptimizer: the zeros that it puts in shapes go wrong when two reshapes are merged.
_OPTIMIZERS = collections.OrderedDict(
    transposes=_Transposes,
    constants=optimizer.ConstFoldOptimizer,
    loops=optimizer.LoopOptimizer,
    duplicates=optimizer.MergeDuplicatedNodesOptimizer,
    identities=optimizer.IdentityOptimizer,
    pairs=optimizer.BackToBackOptimizer,
)
