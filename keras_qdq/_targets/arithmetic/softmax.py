"""The integer softmax kernels. Each works over the last axis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq._targets.arithmetic import fixed_point
from keras_qdq._targets.arithmetic.fixed_point import Scaled, raw
from keras_qdq._targets.arithmetic.kernels import Operand, Steps, look_up, ratio, single, wide
from keras_qdq.ops._arithmetic import binade, clip
from keras_qdq.ops._rescaling import rescale, round_away, round_up

COARSEST_WIDE_SCALE = 5.0
"""From this scale of 16-bit logits on, their rescaled distances may not fit 32 bits."""


def _below_largest(x: Operand) -> Steps:
    return tf.reduce_max(x.steps, -1, keepdims=True) - x.steps


def _exps(x: Operand, exp_of: Callable[[Steps], tf.Tensor]) -> tf.Tensor:
    """Through a table of the 256 distances from the largest value."""
    return look_up(lambda: exp_of(tf.range(256, dtype=tf.float64)), _below_largest(x), x.grid)


def in_fixed_point(x: Operand, bits: int) -> Steps:
    """LiteRT's reference for 8-bit inputs, in steps of `2^-bits`."""
    scaled = Scaled.of(tf.minimum(x.grid.scale * 2**26, fixed_point.ONE))
    radius = tf.floor(ratio(31 * 2**26, scaled.power))

    def exp_of(distance: Steps) -> tf.Tensor:
        argument = raw(rescale(-tf.minimum(distance, radius), scaled.rounding_twice()))
        return fixed_point.exp(argument, 5) * raw(distance <= radius)

    exps = _exps(x, exp_of)
    total = wide(tf.reduce_sum(fixed_point.shift_right(exps, 12), -1, keepdims=True))  # Q12.19
    power = binade(total)
    reciprocal = fixed_point.one_over_one_plus(raw((ratio(total, power) - 1) * 2**31))
    return round_up(wide(fixed_point.times(reciprocal, exps)) * ratio(2.0 ** (bits - 12), power))


def by_interpolation(x: Operand, table_type: Any) -> Steps:
    """LiteRT's reference for 16-bit inputs, in steps of `2^-15`."""
    scaled = Scaled.of(ratio(x.grid.scale, 10 / 65535))
    exp_table, reciprocal_table = _tables(table_type)
    exps = _interpolate(exp_table, rescale(-_below_largest(x), scaled.rounding_twice()) + 65535)
    total = tf.reduce_sum(exps, -1, keepdims=True)
    power = binade(total)
    reciprocal = _interpolate(reciprocal_table, round_up(ratio(total, power) * 2**16) - 2**16)
    return round_up(exps * reciprocal * ratio(1, power))


def _interpolate(table: np.ndarray, position: tf.Tensor) -> tf.Tensor:
    """`position` runs from 0 to 65535, and every 128th has an entry."""
    position = clip(position, 0.0, 65535.0)
    index = tf.clip_by_value(tf.cast(position / 128, tf.int32), 0, 511)
    left, right = (tf.gather(table, index + n) for n in (0, 1))
    return left + round_up((right - left) * (position / 128 - wide(index)))


@functools.cache
def _tables(dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """`exp` from -10 to 0, and `1 / (1 + x)` from 0 to 1, as the kernel fills them in `dtype`."""

    def away(x: np.ndarray) -> np.ndarray:
        return np.trunc(x.astype(np.float64) + np.copysign(0.5, x)).astype(dtype)

    def fill(function: Callable[[np.ndarray], np.ndarray], start: int, width: int) -> np.ndarray:
        span, unit = (dtype(n) / 65535 * 65535 for n in (width, 2))
        first, step, gain = span * dtype(start), span / 512, 65536 / unit
        points = first + np.arange(513, dtype=dtype) * step
        values, middles = function(points) * gain, function(points[:-1] + step / 2) * gain
        errors = away((values[1:] + away(values[:-1])) / 2) - away(middles)
        return np.minimum(away(values) - np.append(away(errors / 2), 0), 32767).astype(np.float64)

    exps = fill(lambda x: np.exp(x.astype(np.float64)).astype(dtype), -1, 10)
    return exps, fill(lambda x: 1 / (1 + x), 0, 1)


def in_litert(x: Operand, bits: int) -> Steps:
    """LiteRT's optimized kernel for 8-bit inputs, in steps of `2^-bits`."""
    exps = _exps(x, lambda distance: single(tf.exp(single(-distance * x.grid.scale))))
    return round_away(single(exps * single(ratio(2**bits, _sum_in_order(exps)))))


def whole_exps(scale: tf.Tensor) -> tf.Tensor:
    """For each distance from the largest value, as whole numbers that float32 holds."""
    return tf.math.rint(tf.exp(-tf.range(256, dtype=tf.float64) * scale) * 2**24)


def in_whole_numbers(x: Operand) -> tf.Tensor:
    """The probabilities in float32, from exps whose sum is the same in any order."""
    exps = _exps(x, lambda _: whole_exps(x.grid.scale))
    return single(ratio(exps, single(tf.reduce_sum(exps, -1, keepdims=True))))


def _sum_in_order(x: tf.Tensor) -> tf.Tensor:
    """In float32, and from left to right."""
    terms = tf.cast(x, tf.float32)
    if not tf_api.in_xla():
        with tf.device("CPU"):
            return wide(tf.cumsum(terms, -1)[..., -1:])
    columns = tf.transpose(terms, np.roll(range(len(x.shape)), 1))
    return wide(tf.foldl(tf.add, columns))[..., None]
