"""The TensorFlow ops that tf2onnx does not convert, or not into what quantization needs.

A handler gets tf2onnx's graph, and a node to turn into ONNX in place.
"""

from typing import Any

import numpy as np
import onnx
from tf2onnx.onnx_opset import controlflow, nn, reduction, tensor

from keras_qdq._internals.tf_api import MARKER_ATTRIBUTE, MARKER_OP

ANCHORED = "_marker"
"""The attribute with the number of a marker that is written as an IdentityN."""

_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _marker(graph: Any, node: Any, *_: Any) -> None:
    """Takes the anchor off a marker."""
    if (number := node.get_attr_value(ANCHORED)) is None:
        tensor.IdentityN.version_1(graph, node)
        return
    x, y = node.input[0], node.output[0]
    types = {"shapes": [graph.get_shape(y)], "dtypes": [graph.get_dtype(y)]}
    graph.remove_node(node.name)
    graph.make_node(
        MARKER_OP, [x], {MARKER_ATTRIBUTE: number}, outputs=[y], name=node.name, **types
    )


def _select(graph: Any, node: Any, *_: Any) -> None:
    """Floats get a Where, which keeps them on their grid, and not a sum of products."""
    node.set_attr("handles_nan", graph.get_dtype(node.output[0]) == onnx.TensorProto.FLOAT)
    controlflow.Select.version_9(graph, node)


def _transposed_convolution(graph: Any, node: Any, *_: Any) -> None:
    """With explicit padding it is one operator. tf2onnx would work out the sizes at run time."""
    if node.get_attr_str("padding") != "EXPLICIT":
        nn.ConvTranspose.version_11(graph, node)
        return
    kernel = node.inputs[1].get_tensor_value(as_list=False).transpose(3, 2, 0, 1)
    image = _inner(graph, node, "Transpose", node.input[2], perm=_CHANNELS_FIRST)
    top, bottom, left, right = node.get_attr_value("explicit_paddings")[2:6]
    geometry = {name: node.get_attr_value(name)[1:3] for name in ("strides", "dilations")}
    inputs = image, _constant(graph, node, kernel)
    y = _inner(graph, node, "ConvTranspose", *inputs, pads=[top, left, bottom, right], **geometry)
    _become(graph, node, "Transpose", y, perm=_CHANNELS_LAST)


def _mean(graph: Any, node: Any, *_: Any) -> None:
    """Over an image it is a GlobalAveragePool, which has an integer kernel."""
    axes = node.inputs[1].get_tensor_value() if node.inputs[1].is_const() else None
    if graph.get_rank(node.input[0]) != 4 or axes != [1, 2]:
        node.type = "ReduceMean"
        reduction.ReduceOpBase.version_18(graph, node)
        return
    image = _inner(graph, node, "Transpose", node.input[0], perm=_CHANNELS_FIRST)
    pooled = _inner(graph, node, "GlobalAveragePool", image)
    if node.get_attr_value("keep_dims"):
        _become(graph, node, "Transpose", pooled, perm=_CHANNELS_LAST)
    else:
        _become(graph, node, "Flatten", pooled)


def _resize(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx writes factors, and rounding one that is not whole can lose a row or move it."""
    old = (graph.get_shape(node.input[0]) or [-1] * 4)[1:3]
    new = node.inputs[1].get_tensor_value() if node.inputs[1].is_const() else None
    is_centred = node.get_attr_value("half_pixel_centers")
    if new is None or min(old) < 0 or not (is_centred and np.mod(new, old).any()):
        nn.Resize.version_11(graph, node)
    elif node.type == "ResizeNearestNeighbor":
        rows, columns = (
            _indices(graph, node, axis, (np.arange(n, dtype="f") + 0.5) * (np.float32(m) / n))
            for axis, m, n in zip(("rows", "columns"), old, new, strict=True)
        )
        image = _inner(graph, node, "Gather", node.input[0], rows, axis=1)
        _become(graph, node, "Gather", image, columns, axis=2)
    else:
        image = _inner(graph, node, "Transpose", node.input[0], perm=_CHANNELS_FIRST)
        kept, sizes = _inner(graph, node, "Shape", image, end=2), _indices(graph, node, "size", new)
        shape = _inner(graph, node, "Concat", kept, sizes, axis=0)
        resized = _inner(graph, node, "Resize", image, "", "", shape, mode="linear")
        _become(graph, node, "Transpose", resized, perm=_CHANNELS_LAST)


def _any(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx would add floats."""
    flags = _inner(graph, node, "Cast", node.input[0], to=onnx.TensorProto.INT32)
    axes = _indices(graph, node, "axes", np.ravel(node.inputs[1].get_tensor_value()))
    options = {"keepdims": int(node.get_attr_value("keep_dims")), "noop_with_empty_axes": 1}
    largest = _inner(graph, node, "ReduceMax", flags, axes, **options)
    _become(graph, node, "Cast", largest, to=onnx.TensorProto.BOOL)


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    _become(graph, node, "Sub", _constant(graph, node, 1), _inner(graph, node, "Erf", *node.input))


def _expm1(graph: Any, node: Any, *_: Any) -> None:
    _become(graph, node, "Sub", _inner(graph, node, "Exp", *node.input), _constant(graph, node, 1))


def _log1p(graph: Any, node: Any, *_: Any) -> None:
    _become(graph, node, "Log", _inner(graph, node, "Add", *node.input, _constant(graph, node, 1)))


def _constant(graph: Any, node: Any, values: Any) -> str:
    return str(graph.make_const(f"{node.name}/constant", np.array(values, np.float32)).output[0])


def _indices(graph: Any, node: Any, name: str, values: Any) -> str:
    return str(graph.make_const(f"{node.name}/{name}", np.array(values).astype(np.int64)).output[0])


def _inner(graph: Any, node: Any, kind: str, *inputs: str, **attributes: Any) -> str:
    return str(graph.make_node(kind, [*inputs], attributes, name=f"{node.name}/{kind}").output[0])


def _become(graph: Any, node: Any, kind: str, *inputs: str, **attributes: Any) -> None:
    graph.replace_inputs(node, [*inputs])
    node.type = kind
    for name, value in attributes.items():
        node.set_attr(name, value)


HANDLERS = {
    "Any": _any,
    "Conv2DBackpropInput": _transposed_convolution,
    "Erfc": _erfc,
    "Expm1": _expm1,
    "IdentityN": _marker,
    "Log1p": _log1p,
    "Mean": _mean,
    "ResizeBilinear": _resize,
    "ResizeNearestNeighbor": _resize,
    "SelectV2": _select,
}
