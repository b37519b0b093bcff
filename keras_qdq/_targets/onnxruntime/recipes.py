"""The integer recipes for ONNX Runtime. `predict` and the file both follow them.

Where the runtime has no integer kernel, it computes in float32. The file then works on whole
numbers, whose sums are exact in any order.
"""

import math
from typing import Any

import tensorflow as tf

from keras_qdq._targets.floats import as_float64, product_ratio
from keras_qdq._targets.recipes import (
    LONG_SQUARES,
    Recipe,
    for_ops,
    masked_mean_in_64_bits,
    reduce_in_64_bits,
)
from keras_qdq.ops._products import FLOAT32_WHOLE_NUMBERS

_TIE_NUDGE = 2.0**-10
"""The fraction of a quantization step that rounds a tied mean away from code 0, as LiteRT does."""
_EXACT_FACTORS = {0.25, 0.5, 1, 2, 4, 8}


def function(b: Any, x: Any, *, name: str, **attrs: Any) -> Any:
    return b.table(x, **attrs)


def add(b: Any, x: Any, y: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    """Adds 8-bit tensors of different shapes in float.

    With broadcasting, QLinearAdd's rounding would depend on the layout that the optimizer chose.
    """
    if grid.is_wide or shapes[0] == shapes[1]:
        return None
    return b.quantize(b.add(b.barrier(b.dequantize(x)), b.dequantize(y), **attrs), grid=grid)


def product(op: str, b: Any, x: Any, y: Any, *, grid: Any, clamp: Any = None, **attrs: Any) -> Any:
    """Computes a 16-bit product on whole numbers in float, since there is no integer kernel.

    An einsum uses float64, the only float type that holds all of its sums.
    """
    if not grid.is_wide:
        return None
    dtype = "float64" if op == "einsum" else "float32"
    products = b.op(op, *(b.cast(b.steps(operand), dtype=dtype) for operand in (x, y)), **attrs)
    # The rounding keeps optimizers from moving the factor into an operand.
    products = b.round(b.cast(products, dtype="float32"))
    factor = product_ratio(x.grid.scale, y.grid.scale, grid.scale)
    result = b.from_steps(b.multiply(products, factor), grid)
    return b.clamp(result, clamp=clamp) if clamp else result


def reduce(op: str, b: Any, x: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    if grid.is_wide:
        return None
    if result := reduce_in_64_bits(op, b, x, grid=grid, shapes=shapes, **attrs):
        return result
    steps, count = b.steps(x), math.prod(shapes[0][axis] for axis in attrs["axes"])
    steps = steps if 255 * count <= FLOAT32_WHOLE_NUMBERS else b.cast(steps, dtype="float64")
    sums = b.cast(b.sum(steps, **attrs), dtype="float32")
    unit = b.divide(x.grid.scale, b.count(x, attrs["axes"])) if op == "mean" else x.grid.scale
    return b.quantize(b.multiply(sums, unit), grid=grid)


def interpolate(op: str, b: Any, x: Any, *others: Any, grid: Any, **attrs: Any) -> Any:
    if grid.is_wide:
        return None
    means = b.op(op, b.steps(x), *others, **attrs)
    nudge = b.multiply(b.sign(b.add(means, grid.zero_point)), _TIE_NUDGE)
    return b.from_steps(b.add(means, nudge), grid)


def resize(b: Any, x: Any, *sizes: Any, grid: Any, **attrs: Any) -> Any:
    """Resizes bilinearly with Resize where that is exact, which holds only for a few factors.

    For other factors, the file spells out each float operation.
    """
    first = 2 if attrs.get("channels_first") else 1
    pairs = zip(attrs.get("size", ()), attrs["shapes"][0][first:], strict=False)
    factors = attrs.get("factors") or [old and new / old for new, old in pairs]
    if grid.is_wide or set(factors) <= _EXACT_FACTORS:
        return interpolate("resize_bilinear", b, x, *sizes, grid=grid, **attrs)
    y = b.steps(x)
    for n, axis in enumerate((first, first + 1)):
        old = b.count(x, (axis,))
        new = b.multiply(old, factors[n]) if "factors" in attrs else None
        new = new or b.constant(attrs["size"][n], dtype="float32")
        centres = b.multiply(b.add(b.range(0.0, new, 1.0), 0.5), b.divide(old, new))
        last = b.subtract(old, 1.0)
        at = b.minimum(b.maximum(b.subtract(centres, 0.5), 0.0), last)
        neighbours = b.floor(at), b.minimum(b.add(b.floor(at), 1.0), last)
        left, right = (b.gather(y, b.cast(own, dtype="int32"), axis=axis) for own in neighbours)
        share = b.reshape(b.subtract(at, neighbours[0]), [-1] + [1] * (3 - axis))
        y = b.add(left, b.multiply(b.subtract(right, left), share))
    return b.from_steps(y, grid)


def softmax(b: Any, x: Any, *, grid: Any, axis: int, **_: Any) -> Any:
    """Computes an 8-bit softmax from a table of exps, since QLinearSoftmax varies by release."""
    if x.grid.is_wide:
        return None
    exps = tf.exp(-tf.range(256, dtype=tf.float64) * as_float64(x.grid.scale))
    table = b.constant(tf.math.rint(exps * 2**24), dtype="float32")
    steps, row = b.steps(x), {"axes": (axis,), "keepdims": True}
    distances = b.cast(b.subtract(b.reduce_max(steps, **row), steps), dtype="int32")
    exps = b.gather(table, distances, axis=0)
    total = b.sum(b.cast(exps, dtype="float64"), **row)
    return b.quantize(b.divide(exps, b.cast(total, dtype="float32")), grid=grid)


RECIPES: dict[str, Recipe] = {"function": function, "add": add, "softmax": softmax}
RECIPES |= for_ops(reduce, "mean", "sum") | for_ops(product, "multiply", "einsum")
RECIPES |= for_ops(interpolate, "average_pool") | LONG_SQUARES
RECIPES |= {"resize_bilinear": resize, "masked_mean": masked_mean_in_64_bits}
