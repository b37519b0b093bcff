"""The inputs and attributes of each ONNX operator, and the integer forms of dynamic layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from keras_qdq._export.onnx.building import UNSIGNED_OFFSET, element_type
from keras_qdq._graph import Node, Value, shapes

_RESIZE_MODES = {"resize_nearest": "nearest", "resize_bilinear": "linear"}


def arguments(writer: Any, node: Node, first: str) -> tuple[list[Any], dict[str, Any]]:
    """Returns the inputs and attributes of the node's operator. `first` names its first input."""
    attrs, (x, *others) = node.attrs, node.inputs
    match node.op:
        case "cast":
            return [first], {"to": element_type(node.output.dtype)}
        case "reshape" | "tile" | "broadcast":
            is_empty = node.op == "reshape" and 0 in node.output.shape
            return [first, writer.sizes(others[0])], {"allowzero": 1} if is_empty else {}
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
            if node.op == "resize_bicubic":
                # ONNX Runtime would move the channels last, where its kernel can't shrink an image.
                # This Reshape changes no size, but ONNX Runtime moves no Transpose across it.
                first = writer.emit("Reshape", first, np.zeros(4, np.int64))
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
        case "top_k":
            return [first, [attrs["k"]]], {}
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
    """Returns Resize attributes that match the ops in TensorFlow's `core/kernels/image/`."""
    is_centred, is_aligned = node.attrs["half_pixel"], node.attrs.get("align")
    places = "half_pixel" if is_centred else "align_corners" if is_aligned else "asymmetric"
    found = {"mode": _RESIZE_MODES.get(node.op, "cubic"), "coordinate_transformation_mode": places}
    if node.op == "resize_nearest":
        return found | {"nearest_mode": "floor" if places == "asymmetric" else "round_prefer_ceil"}
    if node.op == "resize_bicubic" and is_centred:
        return found | {"cubic_coeff_a": -0.5, "exclude_outside": 1}
    return found


def dense_in_groups(writer: Any, x: str, node: Node, bias: str) -> str:
    """Writes a dense layer with scales per group, in a form that becomes a MatMulNBits.

    ONNX Runtime does that fusion, and its MatMulNBits quantizes `x`.
    """
    grid = (kernel := node.inputs[1]).grid.along(-1)
    codes = writer.constant(kernel.data.T, "kernel", TensorProto.INT4)
    parameters = writer.parameters(grid, TensorProto.INT4)
    layout = {"axis": 0, "block_size": grid.format.group_size}
    weights = writer.emit("DequantizeLinear", codes, *parameters, **layout)
    # With Add in place of Sum, ONNX Runtime would fuse this into a Gemm.
    return writer.emit("Sum", writer.emit("MatMul", x, weights), bias)


def dense_by_rows(writer: Any, x: str, node: Node, bias: str) -> str:
    """Writes a dense layer that quantizes each row of `x` to its own range, as in training.

    DynamicQuantizeLinear takes one range for the whole batch, so a sample's result would depend on
    the other samples. With `x = (codes - zero_point) * scale`, the result is

        codes @ kernel * scale + (-zero_point * scale) * sum(kernel) + bias
    """
    op, kernel, zero, last = writer.emit, node.inputs[1], np.float32(0), np.array([1])
    low, high = op("Min", op("ReduceMin", x, last), zero), op("Max", op("ReduceMax", x, last), zero)
    scale = op("Max", op("Div", op("Sub", high, low), np.float32(255)), np.finfo(np.float32).tiny)
    signed_zero = op("Round", op("Sub", np.float32(-UNSIGNED_OFFSET), op("Div", low, scale)))
    zero_point = op("Add", signed_zero, np.float32(UNSIGNED_OFFSET))
    zero_codes = op("Cast", op("Squeeze", zero_point, last), to=TensorProto.UINT8)
    codes = op("QuantizeLinear", x, op("Squeeze", scale, last), zero_codes, axis=0)
    sums = _integer_product(writer, codes, node)
    units = writer.constant(kernel.grid.scale, "scale")
    y = op("Mul", op("Cast", sums, to=TensorProto.FLOAT), op("Mul", scale, units))
    # One small matrix product adds both the zero point's term and the bias, in one pass.
    totals = op("Mul", -kernel.data.sum(axis=1)[None].astype(np.float32), units)
    rows = op("Concat", totals, op("Unsqueeze", bias, np.array([0])), axis=0)
    columns = op("Pad", op("Mul", zero_point, scale), np.array([0, 0, 0, 1]), np.float32(1))
    return op("Gemm", columns, rows, y)


def dense_on_one_row(writer: Any, x: str, node: Node, bias: str | None) -> str:
    """Computes `dense_by_rows` in a form that the runtime fuses. `x` must have a single row."""
    op, kernel = writer.emit, node.inputs[1]
    codes, scale, zero_point = op("DynamicQuantizeLinear", x, count=3)
    sums = op("Cast", _integer_product(writer, codes, node, zero_point), to=TensorProto.FLOAT)
    y = op("Mul", sums, op("Mul", scale, writer.constant(kernel.grid.scale, "scale")))
    return op("Add", y, bias) if bias else y


def _integer_product(writer: Any, codes: str, node: Node, *zero_point: str) -> str:
    op, kernel = writer.emit, node.inputs[1]
    # Transpose in the graph, so that a tied table is stored once.
    if node.attrs.get("is_shared") or kernel.is_packed:
        weights = op("Transpose", writer.signed_codes(kernel))
    else:  # Store the weights transposed, or the runtime would keep a transposed copy in memory.
        weights = writer.constant(kernel.data.T, "kernel")
    if writer.int8_weights:
        return op("MatMulInteger", codes, weights, *zero_point)
    zero_points = *(zero_point or [np.uint8(0)]), np.uint8(UNSIGNED_OFFSET)
    return unless_it_saturates(
        writer,
        kernel,
        lambda: op("MatMulInteger", codes, weights, *zero_point),
        lambda: op("MatMulInteger", codes, unsigned(writer, weights), *zero_points),
        (TensorProto.INT32, [None, None]),
    )


def unsigned(writer: Any, codes: str) -> str:
    """Converts int8 codes to uint8. The runtime does the conversion once, as it loads the file."""
    wide = writer.emit("Cast", codes, to=TensorProto.INT16)
    return writer.emit(
        "Cast", writer.emit("Add", wide, np.int16(UNSIGNED_OFFSET)), to=TensorProto.UINT8
    )


def unless_it_saturates(
    writer: Any,
    kernel: Value,
    with_int8: Callable[[], str],
    with_uint8: Callable[[], str],
    result_type: Any,
) -> str:
    """Writes an If that uses int8 weights where they are exact, and else slower uint8 weights.

    Without VNNI, x86 saturates the sum of each pair of products at 16 bits. The If's condition
    tests for that with a worst-case product. The runtime folds the condition as it loads the file,
    and drops the other branch.
    """
    # Weights of up to 7 bits can't saturate.
    if 2 * 255 * max(-int(kernel.data.min()), int(kernel.data.max())) < 2**15:
        return with_int8()
    op, size = writer.emit, 4

    def branch(write: Callable[[], str]) -> Any:
        def ends() -> tuple[list[Any], list[Any]]:
            return [], [helper.make_tensor_value_info(write(), *result_type)]

        return writer.subgraph(writer.name("branch"), ends)

    worst = np.full((size, size), 255, np.uint8), np.full((size, size), 127, np.int8)
    least = op("ReduceMin", op("MatMulInteger", *worst), keepdims=0)
    is_exact = op("Equal", least, np.int32(size * 255 * 127))
    return op("If", is_exact, then_branch=branch(with_int8), else_branch=branch(with_uint8))
