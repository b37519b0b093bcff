"""The inputs and the options of each built-in op."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import TYPES
from keras_qdq._graph import shapes
from keras_qdq._graph.graph import Node, Value, constant

_ACTIVATIONS = {None: "NONE", (0, np.inf): "RELU", (0, 6): "RELU6"}


def _indices(values: Any) -> Value:
    return constant(np.asarray(values, np.int32))


def arguments(name: str, node: Node) -> tuple[list[Value], Any]:
    """Returns what the built-in op `name` takes to compute `node`."""
    inputs, attrs = list(node.inputs), node.attrs
    x, axis = inputs[0], attrs.get("axis")
    match name:
        case "EXPAND_DIMS":
            return [x, _indices(axis)], None
        case "SQUEEZE":
            return inputs, schema.SqueezeOptionsT(list(attrs["axes"]))
        case "TRANSPOSE":
            return [x, _indices(attrs["axes"])], None
        case "CONCATENATION":
            return inputs, schema.ConcatenationOptionsT(axis)
        case "PACK":
            return inputs, schema.PackOptionsT(len(inputs), axis)
        case "UNPACK":
            return inputs, schema.UnpackOptionsT(len(node.types), axis)
        case "SPLIT":
            return [_indices(axis), x], schema.SplitOptionsT(len(node.types))
        case "SPLIT_V":
            return [x, _indices(attrs["sizes"]), _indices(axis)], schema.SplitVOptionsT(
                len(node.types)
            )
        case "STRIDED_SLICE":
            return _strided_slice(node)
        case "PAD":
            return inputs[:2], None
        case "MIRROR_PAD":
            return inputs, schema.MirrorPadOptionsT(schema.MirrorPadMode.REFLECT)
        case "REVERSE_V2":
            return [x, _indices([axis])], None
        case "GATHER":
            return inputs, schema.GatherOptionsT(axis)
        case "EMBEDDING_LOOKUP":
            return inputs[::-1], None
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return inputs, _options(name)(attrs.get("align", False), attrs["half_pixel"])
        case "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH":
            return inputs, _options(name)(attrs["size"])
        case (
            "MEAN"
            | "SUM"
            | "REDUCE_MAX"
            | "REDUCE_MIN"
            | "REDUCE_PROD"
            | "REDUCE_ANY"
            | "REDUCE_ALL"
        ):
            return [x, _indices(attrs["axes"])], schema.ReducerOptionsT(attrs["keepdims"])
        case "ARG_MAX" | "ARG_MIN":
            return [x, _indices(attrs["axes"][0])], _options(name)(TYPES["int32"])
        case "SHAPE":
            return inputs, schema.ShapeOptionsT(TYPES["int32"])
        case "CUMSUM":
            return [x, _indices(axis)], schema.CumsumOptionsT()
        case "ADD" | "SUB":
            return inputs, _options(name)(_activation(node), potScaleInt16=not node.grid)
        case "MUL" | "DIV":
            return inputs, _options(name)(_activation(node))
        case "BATCH_MATMUL":
            return inputs, schema.BatchMatMulOptionsT(adjY=bool(attrs.get("transpose_b")))
        case "SOFTMAX":
            return inputs, schema.SoftmaxOptionsT(beta=1.0)
        case "GELU":
            return inputs, schema.GeluOptionsT(attrs["approximate"])
        case "LEAKY_RELU":
            return inputs, schema.LeakyReluOptionsT(attrs["slope"])
        case "FULLY_CONNECTED":
            options = schema.FullyConnectedOptionsT(_activation(node), **_sums(node))
            options.keepNumDims = node.output.rank > 2
            options.asymmetricQuantizeInputs = "dynamic" in attrs
            return inputs, options
    if "window" not in attrs:
        return inputs, None
    if node.op == "transposed":
        inputs = [inputs[3], inputs[1], x, inputs[2]]
    return inputs, _window_options(name, node)


def _options(name: str) -> Any:
    return getattr(schema, f"{name.title().replace('_', '')}OptionsT")


def _activation(node: Node) -> int:
    return getattr(schema.ActivationFunctionType, _ACTIVATIONS[node.attrs.get("clamp")])


def _sums(node: Node) -> dict[str, int]:
    return {"quantizedBiasType": TYPES["int32"]} if node.attrs.get("has_narrow_sums") else {}


def _window_options(name: str, node: Node) -> Any:
    attrs = node.attrs
    axes = "DHW"[-len(attrs["window"]) :]
    padding = schema.Padding.SAME if attrs["padding"] == "same" else schema.Padding.VALID
    options = {"padding": padding, "fusedActivationFunction": _activation(node)}
    options |= {f"stride{axis}": n for axis, n in zip(axes, attrs["strides"], strict=True)}
    if name.endswith("POOL_2D"):
        height, width = attrs["window"]
        return schema.Pool2DOptionsT(**options, filterHeight=height, filterWidth=width)
    if name == "TRANSPOSE_CONV":
        return schema.TransposeConvOptionsT(**options, **_sums(node))
    options |= {
        f"dilation{a}Factor": n for a, n in zip(axes, attrs.get("dilations", ()), strict=False)
    }
    if name == "DEPTHWISE_CONV_2D":
        multiplier = (node.output.shape[-1] or 0) // (node.inputs[0].shape[-1] or 1)
        return schema.DepthwiseConv2DOptionsT(**options, depthMultiplier=multiplier)
    if name == "CONV_2D":
        return schema.Conv2DOptionsT(**options, **_sums(node))
    return schema.Conv3DOptionsT(**options)


def _strided_slice(node: Node) -> tuple[list[Value], Any]:
    """LiteRT marks an open end with a bit of a mask."""
    (x, *bounds), strides, dropped = node.inputs, node.attrs["strides"], node.attrs["dropped"]
    open_ends = np.transpose(
        [(0, shapes.LAST) if n > 0 else (shapes.LAST, shapes.FIRST) for n in strides]
    )
    masks = []
    for n, (bound, ends) in enumerate(zip(list(bounds), open_ends, strict=True)):
        is_open = np.equal(shapes.entries(bound), ends) & ~np.isin(range(x.rank), dropped)
        masks.append(sum(1 << axis for axis in np.flatnonzero(is_open).tolist()))
        bounds[n] = bound if bound.data is None else _indices(np.where(is_open, 0, bound.data))
    options = schema.StridedSliceOptionsT(*masks, shrinkAxisMask=sum(1 << axis for axis in dropped))
    return [x, *bounds, _indices(strides)], options
