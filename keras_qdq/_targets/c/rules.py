"""The rules that rewrite each op with ops that the C kernels have. None of them changes a code."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._graph import Builder, Kind, Node, Value, constant, ops_of, rule, shapes
from keras_qdq._targets.rules.convolutions import clamp_apart
from keras_qdq._targets.target import NARROW, Unsupported

_MOST_WIDE_PRODUCTS = 2**16


def function(b: Any, x: Any, *, grid: Any, **attrs: Any) -> Any:
    """Computes every elementwise function with a lookup table.

    A table for 16-bit inputs is a curve, which may be one quantization step off. So it always
    writes 16 bits, which are then requantized if the output is narrower.
    """
    if grid.is_wide or not x.grid.is_wide:
        return b.table(x, grid=grid, **attrs)
    fine = b.grid(IntType.of_width(16, symmetric=True), grid.scale / 128)
    return b.quantize(b.table(x, grid=fine, **attrs), grid=grid)


@rule(*ops_of(Kind.LINEAR))
def check_kernel(b: Builder, node: Node) -> None:
    kernel = node.inputs[1]
    if node.grid and kernel.grid.zero_point.any():
        raise Unsupported(node, "has weights with a zero point. Use symmetric, signed weights.")


@rule("einsum", "sum_of_squares", "mean_of_squares")
def check_long_sum(b: Builder, node: Node) -> None:
    """Refuses a sum of 16-bit products that, times its multiplier, might not fit 64 bits."""
    x = node.inputs[0]
    if node.op == "einsum":
        sizes, result = shapes.einsum_sizes(*node.inputs, **node.attrs)
        terms = shapes.product([size for label, size in sizes.items() if label not in result])
    else:
        terms = shapes.product([x.shape[axis] for axis in node.attrs["axes"]])
    if x.grid and x.grid.is_wide and (terms or 0) >= _MOST_WIDE_PRODUCTS:
        problem = f"adds up {terms:,} products, and {_MOST_WIDE_PRODUCTS:,} or more can overflow"
        raise Unsupported(node, f"{problem}. Sum in two steps, or {NARROW}.")


@rule("resize_bilinear")
def check_image(b: Builder, node: Node) -> None:
    """Refuses an image so large that a position between two pixels would not fit 32 bits."""
    if max(size or 0 for size in shapes.image_sizes(node.inputs[0], **node.attrs)) > 2**16:
        raise Unsupported(node, f"resizes an axis of over {2**16:,} values. Resize it in parts.")


@rule("quantize")
def quantize_integers(b: Builder, node: Node) -> Value | None:
    """Quantizes int32 values that were cast to float directly, if the codes have at most 8 bits."""
    (x,), grid = node.inputs, node.output.grid
    if x.op != "cast" or x.grid or grid.is_wide or x.node.inputs[0].dtype != "int32":
        return None
    return b.quantize(b.barrier(x.node.inputs[0]), grid=grid)  # So an input keeps its type.


@rule("scaling")
def scale_floats(b: Builder, node: Node) -> Value | None:
    x, gain, bias = node.inputs
    if node.grid:
        return None
    return b.add(b.multiply(x, b.floats(gain)), bias, clamp=node.attrs.get("clamp"))


@rule("add", "subtract", "multiply")
def clamp_floats_apart(b: Builder, node: Node) -> Value | None:
    return None if node.grid else clamp_apart(b, node)


@rule("depthwise")
def depth_multiplier_as_groups(b: Builder, node: Node) -> Value | None:
    x, kernel, bias = node.inputs
    if node.attrs.get("channels_first") or x.rank != 4 or x.shape[-1] == bias.shape[0]:
        return None
    kernel = b.rearranged(b.transpose(kernel, axes=(3, 1, 2, 0)))
    return b.conv(x, kernel, bias, grid=node.grid, **node.attrs)


@rule("tile")
def tile_by_broadcasting(b: Builder, node: Node) -> Value | None:
    x, repeats = node.inputs
    if repeats.data is None:
        return None
    spread = b.reshape(x, [n for size in x.shape for n in (1, size)])
    pairs = zip(repeats.data.tolist(), x.shape, strict=True)
    return b.reshape(b.broadcast(spread, [n for pair in pairs for n in pair]), node.output.shape)


@rule("depth_to_space", "space_to_depth")
def move_blocks_by_transposing(b: Builder, node: Node) -> Value | None:
    (x,), size = node.inputs, node.attrs["size"]
    if node.attrs.get("channels_first"):
        return None
    batch, rows, columns, _ = (x if node.op == "depth_to_space" else node.output).shape
    middle = (columns, size) if node.op == "depth_to_space" else (size, columns)
    blocks = b.reshape(x, [batch, rows, *middle, size, -1])
    return b.reshape(b.transpose(blocks, axes=(0, 1, 3, 2, 4, 5)), node.output.shape)


@rule("reflect")
def reflect_by_gathering(b: Builder, node: Node) -> Value | None:
    x, widths = node.inputs
    if widths.data is None:
        return None
    for axis, own in enumerate(widths.data):
        if own.any():
            x = b.gather(x, np.pad(np.arange(x.shape[axis] or 0), own, "reflect"), axis=axis)
    return x


@rule("resize_nearest")
def resize_by_gathering(b: Builder, node: Node) -> Value | None:
    """Resizes with gathers, whose indices come from running TensorFlow's op on the positions."""
    x, attrs = node.inputs[0], node.attrs
    if attrs.get("channels_first") or None in node.output.shape:
        return None
    modes = {"align_corners": attrs["align"], "half_pixel_centers": attrs["half_pixel"]}
    for axis in (1, 2):
        places = np.arange(x.shape[axis] or 0, dtype=np.int32).reshape(1, -1, 1, 1)
        size = [node.output.shape[axis], 1]
        taken = tf.raw_ops.ResizeNearestNeighbor(images=places, size=size, **modes)
        x = b.gather(x, np.ravel(taken), axis=axis)
    return x


@rule("crop")
def crop_by_slicing(b: Builder, node: Node) -> Value | None:
    x, begin, _ = node.inputs
    if begin.data is None or None in node.output.shape:
        return None
    return b.slice(x, begin, begin.data + node.output.shape, strides=(1,) * x.rank, dropped=())


@rule("split", "unstack")
def split_by_slicing(b: Builder, node: Node) -> list[Value]:
    (x,), axis = node.inputs, node.attrs["axis"]
    if node.op == "unstack":
        return [b.index(x, axis, n) for n in range(len(node.types))]
    ends = np.cumsum([0, *node.attrs["sizes"]]).tolist()
    return [b.index(x, axis, slice(*pair)) for pair in itertools.pairwise(ends)]


@rule("conv", "depthwise", "max_pool", "average_pool")
def state_padding(b: Builder, node: Node) -> Value | None:
    is_ready = node.inputs[0].rank == 4 and node.attrs["padding"] == "same"
    return b.redo(node, padding=shapes.same_padding(node)) if is_ready else None


@rule("logical_not", "negative", "abs", "sign", "cast")
def one_operand_as_two(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    if x.dtype == "float32" or x.grid:
        return None
    match node.op:
        case "logical_not":
            return b.equal(x, constant(False))
        case "negative":
            return b.subtract(0, x)
        case "abs":
            return b.maximum(x, b.negative(x))
        case "sign":
            return b.maximum(b.minimum(x, 1), -1)
    return b.not_equal(b.cast(x, dtype="int32"), 0) if node.output.dtype == "bool" else None
