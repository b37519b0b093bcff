"""The integer softmax kernels. Each works over the last axis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq._targets.kernels import Operand, Steps, as_float64, look_up, ratio, round_to_float32
from keras_qdq._targets.litert.kernels import fixed_point
from keras_qdq._targets.litert.kernels.fixed_point import QuantizedMultiplier, as_int64
from keras_qdq.ops._arithmetic import binade, clip
from keras_qdq.ops._rescaling import rescale, round_away, round_up

COARSEST_WIDE_SCALE = 5.0
"""From this scale of 16-bit logits on, their rescaled distances may not fit 32 bits."""


def _below_largest(x: Operand) -> Steps:
    return tf.reduce_max(x.steps, -1, keepdims=True) - x.steps


def _exps(x: Operand, exp_of: Callable[[Steps], tf.Tensor]) -> tf.Tensor:
    """Looks each exp up in a table of the 256 distances from the largest value."""
    return look_up(lambda: exp_of(tf.range(256, dtype=tf.float64)), _below_largest(x), x.grid)


def in_fixed_point(x: Operand, bits: int) -> Steps:
    """Follows the 8-bit `Softmax` in `internal/reference/softmax.h`. Steps are `2^-bits`."""
    multiplier = QuantizedMultiplier.of(tf.minimum(x.grid.scale * 2**26, fixed_point.ONE))
    radius = tf.floor(ratio(31 * 2**26, multiplier.power))

    def exp_of(distance: Steps) -> tf.Tensor:
        argument = as_int64(rescale(-tf.minimum(distance, radius), multiplier.rounding_twice()))
        return fixed_point.exp_on_negative_values(argument, 5) * as_int64(distance <= radius)

    exps = _exps(x, exp_of)
    terms = fixed_point.rounding_divide_by_pot(exps, 12)
    power = binade(total := as_float64(tf.reduce_sum(terms, -1, keepdims=True)))  # It is Q12.19.
    reciprocal = fixed_point.one_over_one_plus(as_int64((ratio(total, power) - 1) * 2**31))
    shares = as_float64(fixed_point.doubling_high_mul(reciprocal, exps))
    return round_up(shares * ratio(2.0 ** (bits - 12), power))


def by_interpolation(x: Operand, table_type: Any) -> Steps:
    """Follows `SoftmaxInt16` in `internal/reference/softmax.h`. Steps are `2^-15`."""
    multiplier = QuantizedMultiplier.of(ratio(x.grid.scale, 10 / 65535))
    exp_table, reciprocal_table = _tables(table_type)
    exps = _interpolate(exp_table, rescale(-_below_largest(x), multiplier.rounding_twice()) + 65535)
    total = tf.reduce_sum(exps, -1, keepdims=True)
    power = binade(total)
    reciprocal = _interpolate(reciprocal_table, round_up(ratio(total, power) * 2**16) - 2**16)
    return round_up(exps * reciprocal * ratio(1, power))


def _interpolate(table: np.ndarray, position: tf.Tensor) -> tf.Tensor:
    """Follows `LUTLookup` in `internal/common.h`. Of 65,536 positions, each 128th has an entry."""
    position = clip(position, 0.0, 65535.0)
    index = tf.clip_by_value(tf.cast(position / 128, tf.int32), 0, 511)
    left, right = (tf.gather(table, index + n) for n in (0, 1))
    return left + round_up((right - left) * (position / 128 - as_float64(index)))


@functools.cache
def _tables(dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Fills `exp` from -10 to 0, and `1 / (1 + x)` from 0 to 1, as `LUTPopulateInt16` does."""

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


def in_float32(x: Operand, bits: int) -> Steps:
    """Follows the 8-bit `Softmax` in `internal/optimized/optimized_ops.h`. Steps are `2^-bits`."""
    exps = _exps(x, lambda steps: round_to_float32(tf.exp(round_to_float32(-steps * x.grid.scale))))
    reciprocal = round_to_float32(ratio(2**bits, _sum_in_order(exps)))
    return round_away(round_to_float32(exps * reciprocal))


def _sum_in_order(x: tf.Tensor) -> tf.Tensor:
    """Sums in float32, from left to right."""
    terms = tf.cast(x, tf.float32)
    if not tf_api.in_xla():
        with tf.device("CPU"):
            return as_float64(tf.cumsum(terms, -1)[..., -1:])
    columns = tf.transpose(terms, np.roll(range(len(x.shape)), 1))
    return as_float64(tf.foldl(tf.add, columns))[..., None]
