"""The rules for runtimes that read LiteRT files. None of them changes a code."""

from typing import Any

import numpy as np

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import OPS, Builder, Graph, Node, Value, constant, graph_input, rule, shapes
from keras_qdq._graph.passes.integer_ops import codes_behind
from keras_qdq._targets.litert.kernels.activations import COARSEST_WIDE_SCALE
from keras_qdq._targets.litert.kernels.reference import finer_by
from keras_qdq._targets.rules import convolutions
from keras_qdq._targets.rules.expansions import table_entries
from keras_qdq._targets.target import NARROW, Unsupported

_MOST_WHOLE_NUMBERS = 4096
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "equal": "equal"}
_MIRRORED |= {new: old for old, new in _MIRRORED.items()} | {"not_equal": "not_equal"}
"""For each comparison, the comparison that gives the same result on swapped operands."""


@rule("softmax", "log_softmax")
def softmax_over_last_axis(b: Builder, node: Node) -> Value | None:
    (x,), axis = node.inputs, node.attrs["axis"]
    if axis == x.rank - 1:
        return None
    axes = (*range(axis), x.rank - 1, *range(axis + 1, x.rank - 1), axis)
    return b.transpose(b.redo(node, b.transpose(x, axes=axes), axis=x.rank - 1), axes=axes)


@rule("softmax")
def check_wide_softmax(b: Builder, node: Node) -> None:
    (x,) = node.inputs
    if not (x.grid and x.grid.is_wide):
        return
    if x.grid.scale >= COARSEST_WIDE_SCALE:
        raise Unsupported(
            node,
            f"has logits of up to {x.grid.scale * 2**15:.3g}, which overflow the 16-bit softmax. "
            f"Scale them down, or {NARROW}.",
        )
    # With a second free axis, as in attention, a row that overflows would not fit in memory.
    if x.shape[-1] is None and x.shape[1:].count(None) == 1:
        raise Unsupported(
            node,
            f"is a softmax over a free size, whose sum can overflow past {2**16:,} values. Give "
            f"that axis a fixed size, or {NARROW}.",
        )


@rule("add", "subtract")
def check_sum(b: Builder, node: Node) -> None:
    if not node.grid or node.grid.is_blank:
        return
    narrowing = max(x.grid.scale for x in node.inputs) / node.grid.scale
    if 2 * narrowing >= finer_by(node.grid.is_wide):
        raise Unsupported(
            node,
            f"has a result whose range is {narrowing:,.0f} times narrower than that of its "
            "operands, which overflows the runtime's integers. Center the operands, or keep the "
            "layer in float with Rule(name, None).",
        )


@rule("matmul")
def transpose_in_product(b: Builder, node: Node) -> Value | None:
    """Passes the second operand with its summed axis last, which the runtime kernel prefers."""
    (x, y), sizes = node.inputs, node.inputs[1].shape
    if node.attrs or not (sizes[-1] == 1 or _last_axis_moves_up(y)):
        return None
    swapped = b.transpose(y, axes=(*range(y.rank - 2), y.rank - 1, y.rank - 2))
    return b.redo(node, x, swapped, transpose_b=True)


def _last_axis_moves_up(y: Value) -> bool:
    axes = list(range(y.rank))
    while y.op == "transpose":
        axes, y = [y.node.attrs["axes"][axis] for axis in axes], y.node.inputs[0]
    return axes[-2] == y.rank - 1


@rule("quantize")
def requantize_from_32_bits(b: Builder, node: Node) -> Value | None:
    """Requantizes int16 codes with a zero point by way of int32.

    From int16 to int16, QUANTIZE takes no zero point. From int32 it does.
    """
    (x,) = node.inputs
    if not (x.dtype == node.output.dtype == "int16" and x.grid.zero_point):
        return None
    wider = Grid.of(Format(IntType.of_width(32)), x.grid.scale, x.grid.zero_point)
    return b.redo(node, b.cast(x, grid=wider))


@rule("table")
def table_as_gather(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    if not b.target.has("gather", node.output.dtype):
        what = f"needs a table of 16-bit values, which {b.target.runtime} can't look up"
        raise Unsupported(node, f"{what}. To avoid that, {NARROW}.")
    index = b.add(b.cast(x, dtype="int32"), -np.iinfo(x.dtype).min)
    return b.gather(table_entries(node), index, axis=0)


@rule("float_rows")
def look_up_list(b: Builder, node: Node) -> Value | None:
    """Flattens the ids for EMBEDDING_LOOKUP, or uses GATHER if that op can't take the table.

    EMBEDDING_LOOKUP takes a list of int32 ids, and a symmetric table of an even width.
    """
    table, ids = node.inputs
    grid, width = table.grid, table.shape[-1] or 0
    fits = table.rank == 2 and width % 2 == 0 and (table.dtype, ids.dtype) == ("int8", "int32")
    if not (fits and grid.format.per_channel) or grid.zero_point.any():
        return b.gather(b.dequantize(table), ids, **node.attrs)
    if ids.rank == 1:
        return None
    return b.reshape(b.redo(node, table, b.reshape(ids, [-1])), b.vector(*b.sizes(ids), width))


@rule("dequantize")
def dequantize_groups(b: Builder, node: Node) -> Value | None:
    """Dequantizes grouped weights by looking up all of their rows. DEQUANTIZE has no groups."""
    (x,) = node.inputs
    return b.exactly().float_rows(x, np.arange(len(x.data))) if x.is_grouped else None


@rule(*_MIRRORED)
def compare_codes(b: Builder, node: Node) -> Value | None:
    """Compares in int32, since the 8-bit kernel rescales first and rounds small values to 0."""
    op, (x, y) = node.op, (codes_behind(own) or own for own in node.inputs)
    if x.grid and y.grid:
        operands = (b.cast(own, dtype="int32") for own in (x, y))
        return b.op(op, *operands) if x.grid.equals(y.grid) else None
    op, x, y = (_MIRRORED[op], y, x) if y.grid else (op, x, y)
    if not x.grid or y.data is None:
        return None
    codes = np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1)
    values = np.float32(codes - x.grid.zero_point) * x.grid.scale
    first, past = (codes[0] + values.searchsorted(y.data, side) for side in ("left", "right"))
    bounds = {"less": first, "greater_equal": first, "greater": past - 1, "less_equal": past - 1}
    bound = bounds.get(op, np.where(past > first, first, codes[-1] + 1))
    return b.op(op, b.cast(x, dtype="int32"), bound)


@rule("quantize")
def look_up_whole_numbers(b: Builder, node: Node) -> Value | None:
    """Quantizes bools and int32 values that were cast to float by a lookup, with no float op."""
    (x,), grid = node.inputs, node.output.grid
    if x.op != "cast" or x.grid or (whole := x.node.inputs[0]).grid:
        return None
    if whole.dtype == "bool":
        return b.select(whole, *(b.quantize(number, grid=grid) for number in (1.0, 0.0)))
    ends = np.array([grid.element.quant_min, grid.element.quant_max]) - grid.zero_point
    low, high = np.floor(ends[0] * grid.scale), np.ceil(ends[1] * grid.scale)
    fits = high - low < _MOST_WHOLE_NUMBERS and b.target.has("gather", node.output.dtype)
    if whole.dtype != "int32" or not fits:
        return None
    index = b.subtract(b.minimum(b.maximum(whole, low), high), low)
    return b.gather(b.quantize(np.arange(low, high + 1), grid=grid), index, axis=0)


@rule("max_pool", "average_pool")
def pool_volume_as_images(b: Builder, node: Node) -> Value | None:
    """Pools each plane, and then across the planes, as an image with a row for each plane."""
    (x,) = node.inputs
    if x.rank != 5:
        return None
    padding = "same" if node.attrs["padding"] == "same" else ((0, 0), (0, 0))

    def pooled(image: Value, window: Any, strides: Any) -> Value:
        own = {"window": window, "strides": strides, "padding": padding}
        return image if {*window, *strides} == {1} else b.redo(node, image, **own)

    (_, depth, *plane), window, strides = b.sizes(x), node.attrs["window"], node.attrs["strides"]
    y = pooled(b.reshape(x, b.vector(-1, *plane)), window[1:], strides[1:])
    _, height, width, channels = b.sizes(y)
    y = b.reshape(y, b.vector(-1, depth, b.multiply(height, width), channels))
    y = pooled(y, (window[0], 1), (strides[0], 1))
    return b.reshape(y, b.vector(-1, b.sizes(y)[1], height, width, channels))


@rule("stack", "split", "unstack", "transpose", "pad", "select")
def move_flags_as_integers(b: Builder, node: Node) -> list[Value] | None:
    if node.output.dtype != "bool" or not b.target.lacks(node):
        return None
    inputs, data = list(node.inputs), OPS[node.op].data
    inputs[data] = [b.cast(x, dtype="int8") for x in inputs[data]]
    types = [type._replace(dtype="int8") for type in node.types]
    return [b.cast(y, dtype="bool") for y in b.node(node.op, inputs, types, node.attrs)]


@rule("arg_max", "arg_min")
def widen_for_arg_max(b: Builder, node: Node) -> Value | None:
    """Casts the input first where ARG_MAX and ARG_MIN lack its type, such as int16 or int64."""
    (x,) = node.inputs
    if b.target.has(node.op, x.dtype) or x.dtype == "float32":
        return None
    dtype = "int32" if b.target.has(node.op, "int32") else "float32"
    return b.exactly().redo(node, b.cast(x, dtype=dtype))


@rule("conv", "depthwise", "max_pool", "average_pool")
def pad_apart(b: Builder, node: Node) -> Value | None:
    """Moves explicit padding into a PAD op, since a built-in op has "same" padding or none."""
    (x, *weights), widths = node.inputs, node.attrs["padding"]
    if widths == "same" or not np.any(widths):
        return None
    if widths == shapes.same_padding(node):
        return b.redo(node, padding="same")
    x = convolutions.padded(b, x, dict(enumerate(widths, 1)))
    return b.redo(node, x, *weights, padding=((0, 0),) * len(widths))


@rule("loop")
def loop_as_while(b: Builder, node: Node) -> list[Value]:
    """Writes a loop as a WHILE.

    A WHILE has to carry everything that it reads: the time, the last time, and the sequences.
    """
    count, attrs = node.attrs["sequences"], node.attrs
    y, (batch, length, *_) = node.output, b.sizes(node.inputs[0])
    sizes = [batch, *[length] * attrs["return_sequences"]]
    zero = constant(np.full([1] * y.rank, y.grid.zero_point if y.grid else 0, y.dtype), y.grid)
    collected = b.broadcast(zero, b.vector(*sizes, *y.shape[len(sizes) :]))
    counters = [b.vector(0), b.vector(b.subtract(length, 1))]
    entering = [*counters, *node.inputs[:count], collected, *node.inputs[count:]]
    types = [x.type for x in entering[: 2 + count]] + list(node.types)
    inside = list(map(graph_input, types))
    time, last, *sequences = inside[: 2 + count]
    position = b.subtract(last, time) if attrs["go_backwards"] else time
    frames = [b.squeeze(b.gather(x, position, axis=1), axes=(1,)) for x in sequences]
    output, *states = b.inline(attrs["body"], [*frames, *inside[3 + count :]])
    if attrs["return_sequences"]:
        corner = b.concatenate([0], time, [0] * (y.rank - 2), axis=0)
        output = b.update(inside[2 + count], b.expand_dims(output, axis=1), corner)
    condition = Graph(inside, [b.less_equal(time, last)])
    body = Graph(inside, [b.add(time, 1), last, *sequences, output, *states])
    return b.node("while", entering, types, {"condition": condition, "body": body})[2 + count :]
