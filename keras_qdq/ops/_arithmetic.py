"""Arithmetic in plain TensorFlow that gives the same bits eagerly, in a graph and under XLA."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_qdq._internals import tf_api

divides_widely = contextvars.ContextVar("divides_widely", default=False)
values_only = contextvars.ContextVar("values_only", default=False)
"""True while `_sharing` traces a function's values for XLA. Its gradient is traced separately."""


@contextlib.contextmanager
def wide_division(is_wanted: bool) -> Iterator[None]:
    """Makes `divide` work in float64 under XLA, whose float32 division on a GPU is 2 ulp off."""
    token = divides_widely.set(is_wanted)
    try:
        yield
    finally:
        divides_widely.reset(token)


def as_tensor(value: object, dtype: tf.DType) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def choose(flag: tf.Tensor | float, if_set: tf.Tensor, if_clear: tf.Tensor) -> tf.Tensor:
    """Picks a tensor by a 0/1 flag. A flag that is a Python number adds no op to the graph."""
    if isinstance(flag, tf.Tensor):
        return tf.where(tf.not_equal(flag, 0.0), if_set, if_clear)
    return if_set if flag else if_clear


def multiply(factor: float, x: tf.Tensor) -> tf.Tensor:
    """Returns `factor * x`, correctly rounded.

    Grappler and XLA both reorder a chain of products that has a constant in it, which changes the
    last bit. Neither looks through MulNoNan.
    """
    return tf.math.multiply_no_nan(tf.constant(factor, x.dtype), x)


def divide(x: tf.Tensor, y: tf.Tensor | float) -> tf.Tensor:
    """Returns `x / y`, correctly rounded, and 0 where `y` is 0.

    Grappler and XLA both turn a division by a constant into a product, which moves ties to another
    integer. Grappler leaves DivNoNan alone; XLA needs a divisor that seems to depend on `x`.
    """
    y = tf.convert_to_tensor(y, x.dtype)
    if tf_api.in_xla():
        if x.dtype == tf.float32 and divides_widely.get():
            return tf.cast(divide(tf.cast(x, tf.float64), tf.cast(y, tf.float64)), x.dtype)
        y = tf.where(tf.not_equal(x, x), tf.stop_gradient(x), y)
    return tf.math.divide_no_nan(x, y)


def is_finite(x: tf.Tensor) -> tf.Tensor:
    """Tests for finite values with two comparisons.

    XLA takes as long to translate TensorFlow's IsFinite or IsNan as forty comparisons.
    """
    return (x > -math.inf) & (x < math.inf)


def binade(x: tf.Tensor) -> tf.Tensor:
    """Returns the greatest power of two not above `abs(x)`, in float64 and with no gradient."""
    bits = tf.bitcast(tf.cast(tf.stop_gradient(x), tf.float64), tf.int64)
    return tf.bitcast(tf.bitwise.bitwise_and(bits, 0x7FF << 52), tf.float64)


def next_power_of_two(x: tf.Tensor) -> tf.Tensor:
    """Returns the least power of two not below the positive `x`, or 0 for 0, with no gradient."""
    below = tf.cast(binade(x), x.dtype)
    return tf.where(below < x, below * 2, below)


def round_to_integer(x: tf.Tensor, round_mode: str) -> tf.Tensor:
    return tf.floor(x + 0.5) if round_mode == "HALF_UP" else tf.round(x)


def clip(x: tf.Tensor, low: tf.Tensor | float, high: tf.Tensor | float) -> tf.Tensor:
    """Clips to `high` and then to `low`. NaN stays NaN."""
    return tf.maximum(tf.minimum(x, high), low)


def tangent(x: tf.Tensor) -> tf.Tensor:
    """Returns zeros with the gradient of the finite `x`. Adding them changes only a gradient."""
    return x - tf.stop_gradient(x)


def round_straight_through(x: tf.Tensor) -> tf.Tensor:
    return tf.round(x) if values_only.get() else tf.stop_gradient(tf.round(x)) + tangent(x)


def computed_once(values: Any) -> Any:
    """Puts `values` behind an XLA barrier, if `values_only` is set.

    Otherwise XLA would repeat cheap ops in each fused kernel that reads their result, and compile
    every copy.
    """
    if not values_only.get():
        return values
    leaves = tf.nest.flatten(values)
    kept = iter(tf_api.xla_barrier([x for x in leaves if x is not None]))
    return tf.nest.pack_sequence_as(values, [x if x is None else next(kept) for x in leaves])


def along(values: tf.Tensor, x: tf.Tensor, axis: int | None) -> tf.Tensor:
    """Shapes one value per channel so that it broadcasts along `axis` of `x`."""
    if axis is None or axis == -1:
        return values
    if x.shape.rank is not None:
        return tf.reshape(values, [-1] + [1] * (x.shape.rank - 1 - axis % x.shape.rank))
    rank = tf.rank(x)
    return tf.reshape(values, tf.where(tf.range(rank) == axis % rank, -1, 1))


def other_axes(x: tf.Tensor, axis: int | None) -> list[int] | tf.Tensor | None:
    """Returns the axes to reduce in order to get one value per channel."""
    if axis is None:
        return None
    if x.shape.rank is not None:
        return [other for other in range(x.shape.rank) if other != axis % x.shape.rank]
    rank = tf.rank(x)
    return tf.concat([tf.range(axis % rank), tf.range(axis % rank + 1, rank)], 0)
