"""The rules that keep loops, tables and masks on the NPU."""

import math
from typing import Any

import numpy as np

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import Builder, Graph, Node, Value, constant, rule, shapes
from keras_qdq._targets.litert import ports
from keras_qdq._targets.micro.cmsis_nn import is_one_row
from keras_qdq._targets.rules.convolutions import POINTWISE, padded
from keras_qdq._targets.rules.expansions import table_entries

_LONGEST_STRIDE = 3
_LARGEST_STAIRCASE = 2**16
"""The most bytes of SRAM to spend on keeping a function's table on the NPU."""
_ON_FLAGS = {"all": "reduce_min", "any": "reduce_max"}
_ON_FLAGS |= {op: op for op in ("reshape", "expand_dims", "squeeze", "slice", "crop")}


@rule("loop")
def unroll(b: Builder, node: Node) -> list[Value]:
    """Unrolls a loop, since Vela fails on its bool condition. All time steps share the weights."""
    count, attrs = node.attrs["sequences"], node.attrs
    sequences, states, outputs = node.inputs[:count], list(node.inputs[count:]), []
    times = range(sequences[0].shape[1] or 0)
    for time in reversed(times) if attrs["go_backwards"] else times:
        y, *states = b.inline(attrs["body"], [*(b.index(x, 1, time) for x in sequences), *states])
        outputs.append(y)
    return [b.stack(*outputs, axis=1) if attrs["return_sequences"] else outputs[-1], *states]


@rule("table")
def table_as_staircase(b: Builder, node: Node) -> Value | None:
    """Replaces a lookup table by two dense layers, since the NPU has no GATHER.

    The table is read as a staircase. Unit `k` of the first layer is 1 from stair `k` on, and 0
    below it. The second layer adds up the heights of the stairs.
    """
    (x,), y = node.inputs, node.output.grid
    if x.grid.is_wide or y.is_wide or x.grid.is_blank or y.is_blank:
        return None
    steps = table_entries(node).data - y.zero_point
    rises = np.diff(steps)
    # A stair is at most as high as a weight can be.
    parts = [np.clip(rises - np.clip(rises, -127 * n, 127 * n), -127, 127) for n in range(3)]
    is_stair = np.concatenate(parts) != 0
    is_stair[0] = True
    heights = np.concatenate(parts)[is_stair]
    below = np.tile(np.arange(-128, 127) - x.grid.zero_point, 3)[is_stair]
    if math.prod(filter(None, x.shape)) * len(heights) > _LARGEST_STAIRCASE:
        return None

    def dense(x: Value, kernel: np.ndarray, bias: np.ndarray, grid: Grid, **attrs: object) -> Value:
        """Adds a dense layer whose scales cancel, so that it computes on plain integers."""
        weights = Grid.of(Format(IntType.of_width(8, symmetric=True)), grid.scale / x.grid.scale)
        offsets = constant(bias, Grid.of(Format(b.target.bias), grid.scale), role="bias")
        return b.dense(x, constant(kernel, weights, role="kernel"), offsets, grid=grid, **attrs)

    at_most_one, ones = Grid.of(y.format, 1.0, 126), np.ones((len(heights), 1))
    is_above = dense(b.reshape(x, [-1, 1]), ones, -below, at_most_one, clamp=(0.0, np.inf))
    return b.reshape(dense(is_above, heights[None], steps[:1], y), x.shape)


@rule("conv")
def stride_into_channels(b: Builder, node: Node) -> Value | None:
    """Removes a long stride, by merging each run of `stride` positions into one with more channels.

    An Ethos-U55 takes long strides only along a row, and CMSIS-NN computes those wrongly.
    """
    (x, kernel, bias, *_), attrs = node.inputs, node.attrs
    if (
        x.rank != 4
        or attrs.get("channels_first")
        or (stride := attrs["strides"][1]) <= _LONGEST_STRIDE
    ):
        return None
    if x.dtype != "int8" or not is_one_row(
        x.shape, kernel.shape, attrs["strides"], attrs["dilations"]
    ):
        return None
    widths: Any = shapes.same_padding(node) if attrs["padding"] == "same" else attrs["padding"]
    window, left = attrs["window"][1], widths[1][0]
    taps = -(-window // stride)
    length = ((node.output.shape[2] or 0) + taps - 1) * stride
    x = padded(b, x, {2: (left, max(length - left - (x.shape[2] or 0), 0))})
    x = b.index(x, 2, np.s_[:length]) if x.shape[2] != length else x
    kernel = padded(b, kernel, {2: (0, taps * stride - window)})
    x, kernel = (b.reshape(v, [v.shape[0], 1, -1, stride * (v.shape[3] or 0)]) for v in (x, kernel))
    return b.redo(node, x, b.rearranged(kernel), bias, **POINTWISE | {"window": (1, taps)})


@rule("select")
def select_by_products(b: Builder, node: Node) -> Value | None:
    """Computes `chosen * flag + other * (1 - flag)`, if the NPU can make the flag.

    The NPU has no bool and no SELECT, so a flag is a code of 0 or 1.
    """
    mask, *operands = node.inputs
    if not (node.grid and (flag := _flag(b, mask))):
        return None
    terms = []
    for x, factor in zip(operands, (flag, _negated(b, flag)), strict=True):
        factor = b.quantize(factor, grid=_unit(x)) if x.grid.is_wide else factor
        terms.append(b.multiply(x, factor, grid=node.grid))
    return b.add(*terms, grid=node.grid)


def with_ports(graph: Graph, integer_io: bool) -> Graph:
    """Applies LiteRT's `with_ports`, after casting bool outputs, which Vela fails on, to int8."""
    outputs = [
        Builder(y.node.origin).cast(y, dtype="int8") if y.dtype == "bool" else y
        for y in graph.outputs
    ]
    return ports.with_ports(Graph(graph.inputs, outputs), integer_io)


def _flag(b: Builder, mask: Value) -> Value | None:
    """Returns a mask as codes of 0 or 1, if it is an input or comes from a test for zero."""
    node = mask.node
    if node.op == "input":  # A bool has the same bytes as such a code.
        return b.as_codes(mask, grid=Grid.of(Format(IntType.of_width(8)), 1.0))
    if node.op == "not_equal" and node.inputs[0].grid and node.inputs[1].is_zero:
        return _is_nonzero(b, node.inputs[0])
    if node.op not in (*_ON_FLAGS, "logical_not") or not (flag := _flag(b, node.inputs[0])):
        return None
    if node.op == "logical_not":
        return _negated(b, flag)
    return b.op(_ON_FLAGS[node.op], flag, *node.inputs[1:], **node.attrs)


def _is_nonzero(b: Builder, x: Value) -> Value:
    """Returns 1 where `x` is not zero, by squaring its integers and saturating at 1."""
    unit, scale = _unit(x), np.float64(x.grid.scale)
    square = b.multiply(x, x, grid=Grid.of(unit.format, scale**2))
    steps = b.multiply(square, constant([1], Grid.of(unit.format, 1 / scale**2)), grid=unit)
    return b.quantize(steps, grid=Grid.of(Format(IntType.of_width(8)), 1.0, 126))


def _negated(b: Builder, flag: Value) -> Value:
    return b.subtract(constant([1], _unit(flag)), flag, grid=flag.grid)


def _unit(like: Value) -> Grid:
    return Grid.of(Format(IntType.of_width(16 if like.grid.is_wide else 8)), 1.0)
