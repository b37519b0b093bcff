"""The rules for LiteRT on a CPU, which TFLite Micro does not need. None of them changes a code.

Most of them avoid a runtime kernel whose results depend on the build, or on a value's position.
"""

import numpy as np

from keras_qdq._formats import Grid
from keras_qdq._graph import Builder, Node, Value, constant, rule, shapes
from keras_qdq._targets.kernels import LiveGrid, Operand
from keras_qdq._targets.litert.kernels.xnnpack import LARGEST_FACTOR
from keras_qdq._targets.rules import convolutions
from keras_qdq._targets.rules.expansions import unrounded_table

_NEAR_A_TIE = 2.0**-13
"""A table that the runtime fills in float32 is off by less than this many quantization steps."""

# With a free batch XNNPACK declines a transposed convolution, and then the results change.
transposed_by_phases = convolutions.transposed_by_phases


@rule("sigmoid", "tanh", "gelu")
def table_near_ties(b: Builder, node: Node) -> Value | None:
    """Stores the table of an 8-bit function in the file, if an entry is near a rounding tie.

    The runtime would fill the table with the C library's functions, whose results differ near ties.
    """
    if not node.grid or node.grid.is_wide or node.inputs[0].grid.is_blank:
        return None
    is_near = np.abs(unrounded_table(node) % 1 - 0.5) < _NEAR_A_TIE
    return b.table(*node.inputs, grid=node.grid, **node.attrs) if is_near.any() else None


@rule("gather", "float_rows")
def count_from_the_end(b: Builder, node: Node) -> Value | None:
    x, ids = node.inputs
    if not node.attrs.get("wraps"):
        return None
    ids = b.select(b.less(ids, 0), b.add(ids, b.sizes(x)[node.attrs["axis"]]), ids)
    return b.redo(node, x, ids, wraps=None)


@rule("add")
def add_by_subtracting(b: Builder, node: Node) -> Value | None:
    """Computes `x - (-y)` in place of an 8-bit `x + y` whose output range is very narrow.

    The built-in 8-bit ADD wraps around where its result is 128 times outside of its range.
    """
    (x, y), grid = node.inputs, node.grid
    if not grid or grid.is_wide or grid.is_blank:
        return None
    if max(x.grid.scale, y.grid.scale) / grid.scale < LARGEST_FACTOR:
        return None
    mirrored = Grid.of(y.grid.format, y.grid.scale, -1 - y.grid.zero_point)
    negated = b.multiply(y, constant([-1], Grid.of(grid.format, 1.0)), grid=mirrored)
    return b.subtract(x, negated, grid=grid, **node.attrs)


@rule("quantize")
def requantize_by_table(b: Builder, node: Node) -> Value | None:
    """Requantizes int8 codes with a lookup table, if the built-in kernel could meet a tie.

    On ARM, that kernel rounds a tie up in its vector loop, and down in the remaining elements.
    """
    (x,), grid = node.inputs, node.output.grid
    if not (x.grid and x.dtype == node.output.dtype == "int8") or grid.is_blank:
        return None
    if not 1 / 512 < x.grid.scale / grid.scale < 1 / 256:  # Only these ratios can give a tie.
        return None
    source, result = LiveGrid.like(x.grid), LiveGrid.like(grid)
    codes = Operand(b.target.kernels.quantize(source.points(), result), result).codes()
    table = constant(np.clip(codes, -128, 127), grid, role="table")
    return b.gather(table, b.add(b.cast(x, dtype="int32"), 128), axis=0)


@rule("conv")
def strided_row_as_column(b: Builder, node: Node) -> Value | None:
    """Runs a strided convolution over one row as one over one column.

    A file with no target often ends up in TFLite Micro, where CMSIS-NN needs this form.
    """
    x, kernel, _ = node.inputs[:3]
    if x.dtype != "int8" or None in x.shape[1:] or node.attrs["strides"][1] == 1:
        return None
    is_row = x.shape[1] == kernel.shape[1] == 1 and kernel.shape[2] != 1
    return convolutions.row_as_column(b, node) if is_row else None


@rule("conv")
def add_spare_column(b: Builder, node: Node) -> Value | None:
    """Gives a packed convolution with one output position a second position, and then drops it.

    On ARM, a single position would run in `CustomGemv`, a runtime kernel that rounds differently.
    """
    (x, kernel, bias), attrs = node.inputs, node.attrs
    is_built_in = node.grid and kernel.is_packed and kernel.shape[-1] == x.shape[-1]
    if not is_built_in or "has_spare" in attrs or set(node.output.shape[:-1]) - {1, None}:
        return None
    widths = attrs["padding"]
    if widths == "same":
        rows = zip(b.sizes(x)[1:3], shapes.reaches(**attrs), attrs["strides"], strict=True)
        widths = [convolutions.same_widths(b, *row) for row in rows]
    vertical, (left, right) = widths
    x = convolutions.padded(b, x, {1: vertical, 2: (left, b.add(right, attrs["strides"][1]))})
    y = b.redo(node, x, kernel, bias, padding=((0, 0), (0, 0)), has_spare=True)
    return b.index(y, 2, np.s_[:-1])
