"""The inputs and the options of each built-in op."""

import functools
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import TYPES
from keras_qdq._graph import Node, Value, constant, shapes

_ACTIVATIONS = {None: "NONE", (0, np.inf): "RELU", (0, 6): "RELU6"}
_ONLY_OPTION = {"GELU": "approximate", "LEAKY_RELU": "slope", "GATHER": "axis"}
_ONLY_OPTION |= {"DEPTH_TO_SPACE": "size", "SPACE_TO_DEPTH": "size", "CONCATENATION": "axis"}


def _indices(values: Any) -> Value:
    return constant(np.asarray(values, np.int32))


def arguments(name: str, node: Node) -> tuple[list[Value], Any]:
    """Returns the inputs and the options that the built-in op `name` takes to compute `node`."""
    x, attrs, count = node.inputs[0], node.attrs, len(node.types)
    inputs, axis, options = list(node.inputs), attrs.get("axis"), functools.partial(_options, name)
    match name:
        case "EXPAND_DIMS":
            return [x, _indices(axis)], None
        case "SQUEEZE":
            return inputs, options(list(attrs["axes"]))
        case "TRANSPOSE":
            return [x, _indices(attrs["axes"])], None
        case "PACK" | "UNPACK":
            return inputs, options(max(len(inputs), count), axis)
        case "SPLIT":
            return [_indices(axis), x], options(count)
        case "SPLIT_V":
            return [x, _indices(attrs["sizes"]), _indices(axis)], options(count)
        case "STRIDED_SLICE":
            return _strided_slice(node)
        case "PAD":
            return inputs[:2], None
        case "MIRROR_PAD":
            return inputs, options(schema.MirrorPadMode.REFLECT)
        case "REVERSE_V2":
            return [x, _indices([axis])], None
        case "EMBEDDING_LOOKUP":
            return inputs[::-1], None
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return inputs, options(attrs.get("align", False), attrs["half_pixel"])
        case "ARG_MAX" | "ARG_MIN":
            return [x, _indices(attrs["axes"][0])], options(TYPES["int32"])
        case "SHAPE":
            return inputs, options(TYPES["int32"])
        case "TOPK_V2":
            return [x, _indices(attrs["k"])], None
        case "CUMSUM":
            return [x, _indices(axis)], options()
        case "ADD" | "SUB":
            return inputs, options(_activation(node), potScaleInt16=not node.grid)
        case "MUL" | "DIV":
            return inputs, options(_activation(node))
        case "BATCH_MATMUL":
            return inputs, schema.BatchMatMulOptionsT(adjY=bool(attrs.get("transpose_b")))
        case "SOFTMAX":
            return inputs, options(beta=1.0)
        case "FULLY_CONNECTED":
            own = {"keepNumDims": node.output.rank > 2, **_sums(node)}
            own["asymmetricQuantizeInputs"] = "dynamic" in attrs
            return inputs, options(_activation(node), **own)
        case "TRANSPOSE_CONV" | "CONV_3D_TRANSPOSE":
            inputs = [inputs[3], inputs[1], x, inputs[2]]
    if "keepdims" in attrs:
        return [x, _indices(attrs["axes"])], schema.ReducerOptionsT(attrs["keepdims"])
    if name in _ONLY_OPTION:
        return inputs, options(attrs[_ONLY_OPTION[name]])
    return inputs, _window_options(name, node) if "window" in attrs else None


def _options(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(schema, f"{name.title().replace('_', '')}OptionsT")(*args, **kwargs)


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
    dilations = zip(axes, attrs.get("dilations", ()), strict=False)
    options |= {f"dilation{axis}Factor": n for axis, n in dilations}
    if name == "DEPTHWISE_CONV_2D":
        multiplier = (node.output.shape[-1] or 0) // (node.inputs[0].shape[-1] or 1)
        return schema.DepthwiseConv2DOptionsT(**options, depthMultiplier=multiplier)
    if name == "CONV_2D":
        return schema.Conv2DOptionsT(**options, **_sums(node))
    return schema.Conv3DOptionsT(**options)


def _strided_slice(node: Node) -> tuple[list[Value], Any]:
    """Returns the inputs and options of STRIDED_SLICE, which marks open ends in bit masks."""
    (x, *bounds), strides, dropped = node.inputs, node.attrs["strides"], node.attrs["dropped"]
    open_ends, masks = np.transpose(list(map(shapes.open_ends, strides))), []
    for n, (bound, ends) in enumerate(zip(list(bounds), open_ends, strict=True)):
        is_open = np.equal(shapes.entries(bound), ends) & ~np.isin(range(x.rank), dropped)
        masks.append(sum(1 << axis for axis in np.flatnonzero(is_open).tolist()))
        bounds[n] = bound if bound.data is None else _indices(np.where(is_open, 0, bound.data))
    options = schema.StridedSliceOptionsT(*masks, shrinkAxisMask=sum(1 << axis for axis in dropped))
    # XNNPACK reads an end of 0 as open. A stride of 2 makes it leave that empty slice to LiteRT.
    ends = zip(shapes.entries(node.inputs[2]), strides, strict=True)
    strides = [2 if own == (0, 1) and a not in dropped else own[1] for a, own in enumerate(ends)]
    return [x, *bounds, _indices(strides)], options
