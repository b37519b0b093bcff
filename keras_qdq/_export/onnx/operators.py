"""The inputs and the attributes of each ONNX operator, for the ops that need no special form."""

from typing import Any

import numpy as np

from keras_qdq._export.onnx.building import element_type
from keras_qdq._graph import Node, shapes

_RESIZE_MODES = {"resize_nearest": "nearest", "resize_bilinear": "linear"}


def arguments(writer: Any, node: Node, first: str) -> tuple[list[Any], dict[str, Any]]:
    """`first` is the name that the file has for the node's first input."""
    attrs, (x, *others) = node.attrs, node.inputs
    match node.op:
        case "cast":
            return [first], {"to": element_type(node.output.dtype)}
        case "reshape" | "tile" | "broadcast":
            return [first, writer.sizes(others[0])], {}
        case "expand_dims":
            return [first, [attrs["axis"]]], {}
        case "squeeze":
            return [first, np.int64(attrs["axes"])], {}
        case "transpose":
            return [first], {"perm": attrs["axes"]}
        case "split":
            return [first, np.int64(attrs["sizes"])], {"axis": attrs["axis"]}
        case "slice":
            steps = [range(x.rank), attrs["strides"]] if set(attrs["strides"]) != {1} else []
            return [first, *map(writer.sizes, others), *steps], {}
        case "pad" | "reflect":
            widths, *fill = others
            if widths.data is None:
                pads = writer.emit("Reshape", writer.emit("Transpose", writer.sizes(widths)), [-1])
            else:
                pads = np.int64(widths.data.T.ravel())
            fills = [writer.real(own) for own in fill if not own.is_zero]
            return [first, pads, *fills], {} if fill else {"mode": "reflect"}
        case "resize_nearest" | "resize_bilinear" | "resize_bicubic":
            options, pairs = _resize_attributes(node), zip(node.output.shape, x.shape, strict=True)
            factors = [new / old for new, old in list(pairs)[2:] if new and old and not new % old]
            if len(factors) == 2:
                return [first, "", np.array([1, 1, *factors], np.float32)], options
            kept = writer.emit("Shape", first, end=2)
            sizes = writer.emit("Concat", kept, writer.sizes(others[0]), axis=0)
            return [first, "", "", sizes], options
        case "depth_to_space" | "space_to_depth":
            return [first], {"blocksize": attrs["size"]}
        case "max_pool" | "average_pool":
            return [first], window_attributes(node)
        case "mean" | "sum" | "prod" | "reduce_max" | "reduce_min":
            return [first, np.int64(attrs["axes"])], {"keepdims": int(attrs["keepdims"])}
        case "arg_max" | "arg_min":
            return [first], {"axis": attrs["axes"][0], "keepdims": 0}
        case "cumsum":
            return [first, np.int64(attrs["axis"])], {}
        case "maximum" | "minimum" if others[0].is_zero and x.grid and not others[0].rank:
            return [first, np.float32(0)], {}
        case "leaky_relu":
            return [first], {"alpha": attrs["slope"]}
    axis = {"axis": attrs["axis"]} if "axis" in attrs else {}
    return [first, *map(writer.real, others)], axis


def window_attributes(node: Node) -> dict[str, Any]:
    attrs = node.attrs
    found = {"kernel_shape": attrs["window"], "strides": attrs["strides"]}
    if max(attrs.get("dilations", [1])) > 1:
        found["dilations"] = attrs["dilations"]
    widths = attrs.get("crops") or attrs["padding"]
    if (widths := shapes.same_padding(node) if widths == "same" else widths) is None:
        return found | {"auto_pad": "SAME_UPPER"}
    pads = np.transpose(widths)
    if pads.min() < 0:  # A transposed convolution adds these positions at the end.
        found["output_padding"] = np.maximum(-pads[1], 0).tolist()
    return found | ({"pads": np.maximum(pads, 0).ravel().tolist()} if pads.any() else {})


def _resize_attributes(node: Node) -> dict[str, Any]:
    """Follows the kernels in TensorFlow's `core/kernels/image/`."""
    is_centred, is_aligned = node.attrs["half_pixel"], node.attrs.get("align")
    places = "half_pixel" if is_centred else "align_corners" if is_aligned else "asymmetric"
    found = {"mode": _RESIZE_MODES.get(node.op, "cubic"), "coordinate_transformation_mode": places}
    if node.op == "resize_nearest":
        return found | {"nearest_mode": "floor" if places == "asymmetric" else "round_prefer_ceil"}
    if node.op == "resize_bicubic" and is_centred:
        return found | {"cubic_coeff_a": -0.5, "exclude_outside": 1}
    return found
