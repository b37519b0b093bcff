"""The recipes for runtimes that read LiteRT files. `predict` and the file both follow them."""

import functools
import math
from typing import Any

import numpy as np

from keras_qdq._formats import IntType
from keras_qdq._targets.recipes import (
    LONG_SQUARES,
    Recipe,
    for_ops,
    masked_mean_in_64_bits,
    reduce_in_64_bits,
)

_VECTOR_LENGTH = 16
_FIXED_OUTPUTS = {"sigmoid": (2.0**-8, -128), "tanh": (2.0**-7, 0)}
"""The scale and the zero point that a kernel writes at 8 bits. At 16, they are 2^-15 and 0."""
_MOST_CLASSES_AT_8_BITS = 511
_LONGEST_MASKED_MEAN = 1024
"""By way of 16 bits, a mean of `count` values is at most `length / (256 * count)` steps off."""


def function(b: Any, x: Any, *, grid: Any, name: str, **attrs: Any) -> Any:
    """Uses the runtime's own op for a function where that op takes the grids, and else a table."""
    table = functools.partial(b.table, x, grid=grid, **attrs)
    own_op = functools.partial(b.op, name, x, grid=grid, **attrs)
    dtype = grid.element.dtype
    if x.grid.element.dtype != dtype or not b.target.has(name, np.dtype(dtype).name):
        return table()
    if name in _FIXED_OUTPUTS:
        scale, zero_point = (2.0**-15, 0) if grid.is_wide else _FIXED_OUTPUTS[name]
        return b.where((grid.scale == scale) & (grid.zero_point == zero_point), own_op, table)
    if name == "hard_silu":  # Its kernel refuses an output that is 128 times as fine as its input.
        return b.where(x.grid.scale < 128 * grid.scale, own_op, table)
    return own_op()


def softmax(b: Any, x: Any, *, grid: Any, has_unit_range: bool = False, **attrs: Any) -> Any:
    """The kernel writes only fixed grids. Any other result goes by way of 16 bits.

    Rounding twice does no harm, since the first grid is much finer. With an 8-bit result, the
    reference kernel would abort on a sum of 512.
    """
    is_long = (attrs["shapes"][0][attrs["axis"]] or 0) > _MOST_CLASSES_AT_8_BITS
    fits_8_bits = not (grid.is_wide or grid.element.symmetric or is_long)
    if has_unit_range and (grid.is_wide if x.grid.is_wide else fits_8_bits):
        return None
    scale, zero_point = (2.0**-15, 0) if x.grid.is_wide else (2.0**-16, -(2**15))
    fine = b.grid(IntType.of_width(16), scale, zero_point)
    return b.quantize(b.softmax(x, grid=fine, **attrs), grid=grid)


def add(b: Any, x: Any, y: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    """The 16-bit ADD rounds one way in its vector loop, and another way in the rest.

    So unless each sample fills whole vectors, the file computes `x - (-y)`.
    """
    first, second = (math.prod(filter(None, shape)) for shape in shapes)
    fills_vectors = shapes[0] == shapes[1] and first % _VECTOR_LENGTH == 0
    if not grid.is_wide or first != second or fills_vectors:
        return None
    negated = b.multiply(y, b.constant([-1], b.grid(grid.element, 1.0)), grid=y.grid)
    return b.subtract(x, negated, grid=grid, **attrs)


def average_pool(b: Any, x: Any, *, window: Any, strides: Any, **attrs: Any) -> Any:
    """There is no kernel for a volume, so the file pools each plane, and then across the planes."""
    if len(window) < 3:
        return None
    y = b.average_pool(x, window=(1, *window[1:]), strides=(1, *strides[1:]), **attrs)
    return b.average_pool(y, window=(window[0], 1, 1), strides=(strides[0], 1, 1), **attrs)


def masked_mean(b: Any, x: Any, valid: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    """Takes the mean of all steps at 16 bits, and multiplies it by `length / count` in 32."""
    length = shapes[0][attrs["axes"][0]]
    if length is None or length > _LONGEST_MASKED_MEAN:
        return masked_mean_in_64_bits(b, x, valid, grid=grid, shapes=shapes, **attrs)
    wide = IntType.of_width(16, symmetric=True)
    unit = b.grid(wide, 1.0)
    x = x if x.grid.is_wide else b.quantize(x, grid=b.grid(wide, x.grid.scale / 128))
    means = b.cast(b.mean(x, grid=x.grid, **attrs), dtype="int32")
    counts = b.cast(b.sum(b.as_codes(valid, grid=unit), grid=unit, **attrs), dtype="int32")
    quotients = b.divide(b.multiply(means, length), b.maximum(counts, 1))
    codes = b.as_codes(quotients, grid=b.grid(IntType.of_width(32), x.grid.scale))
    return b.quantize(codes, grid=grid)


FAMILY_RECIPES: dict[str, Recipe] = {"softmax": softmax, "masked_mean": masked_mean}
FAMILY_RECIPES["average_pool"] = average_pool
RECIPES: dict[str, Recipe] = {**FAMILY_RECIPES, **LONG_SQUARES, "function": function, "add": add}
RECIPES |= for_ops(reduce_in_64_bits, "mean", "sum")
