"""The integer recipes for runtimes that read LiteRT files. `predict` and the file follow them."""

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
"""The output scale and zero point of each 8-bit op. At 16 bits they are 2^-15 and 0."""
_MOST_CLASSES_AT_8_BITS = 511
_LONGEST_MASKED_MEAN = 1024
"""The longest masked mean that is computed in 16 bits.

A mean of `count` values is then at most `length / (256 * count)` quantization steps off.
"""


def function(b: Any, x: Any, *, grid: Any, name: str, **attrs: Any) -> Any:
    """Uses the runtime's op for a function if that op accepts the grids, and otherwise a table."""
    table = functools.partial(b.table, x, grid=grid, **attrs)
    own_op = functools.partial(b.op, name, x, grid=grid, **attrs)
    dtype = grid.element.dtype
    if x.grid.element.dtype != dtype or not b.target.has(name, np.dtype(dtype).name):
        return table()
    if name in _FIXED_OUTPUTS:
        scale, zero_point = (2.0**-15, 0) if grid.is_wide else _FIXED_OUTPUTS[name]
        return b.where((grid.scale == scale) & (grid.zero_point == zero_point), own_op, table)
    if name == "hard_silu":  # HARD_SWISH refuses an output scale 128 times finer than the input's.
        return b.where(x.grid.scale < 128 * grid.scale, own_op, table)
    return own_op()


def softmax(b: Any, x: Any, *, grid: Any, has_unit_range: bool = False, **attrs: Any) -> Any:
    """Computes a softmax in 16 bits and requantizes it, unless SOFTMAX can write `grid` directly.

    The runtime kernel writes only a few fixed grids. Rounding twice costs no accuracy, since the
    first grid is much finer. A long softmax also takes this way: with an 8-bit result, the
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
    """Computes a 16-bit sum as `x - (-y)`, unless each sample fills whole SIMD vectors.

    The 16-bit ADD rounds one way in its vector loop, and another way in the remaining elements.
    """
    first, second = (math.prod(filter(None, shape)) for shape in shapes)
    fills_vectors = shapes[0] == shapes[1] and first % _VECTOR_LENGTH == 0
    if not grid.is_wide or first != second or fills_vectors:
        return None
    negated = b.multiply(y, b.constant([-1], b.grid(grid.element, 1.0)), grid=y.grid)
    return b.subtract(x, negated, grid=grid, **attrs)


def average_pool(b: Any, x: Any, *, window: Any, strides: Any, **attrs: Any) -> Any:
    """Pools each plane of a volume, and then across the planes, since LiteRT has no 3-D pooling."""
    if len(window) < 3:
        return None
    y = b.average_pool(x, window=(1, *window[1:]), strides=(1, *strides[1:]), **attrs)
    return b.average_pool(y, window=(window[0], 1, 1), strides=(strides[0], 1, 1), **attrs)


def masked_mean(b: Any, x: Any, valid: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    """Averages all time steps at 16 bits, and multiplies the mean by `length / count` in int32."""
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
