"""LiteRT's built-in kernels for elementwise functions, and for softmax over the last axis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._targets.floats import as_float64, ratio, round_to_float32
from keras_qdq._targets.kernels import Function, LiveGrid, Operand, Steps
from keras_qdq._targets.litert.kernels import fixed_point
from keras_qdq._targets.litert.kernels.fixed_point import QuantizedMultiplier
from keras_qdq.ops._instructions import binade, clip, entries_at, round_away, round_up, sum_in_order
from keras_qdq.ops._rescaling import rescale
from keras_qdq.ops._tables import filled_once

COARSEST_WIDE_SCALE = 5.0
"""From this scale of 16-bit logits on, their rescaled distances may not fit 32 bits."""


def logistic(x: Operand, y: LiveGrid, **_: Any) -> Steps:
    """Follows both `Logistic` functions in `internal/reference/integer_ops/logistic.h`."""
    if not x.grid.is_wide:
        return _in_fixed_point(fixed_point.logistic, x, 8, saturated=(0, 255))
    position = _table_position(x, exact_scales=(-12,))
    share = _interpolated_sigmoid(position, 512, saturated=32767 * 1024)
    return tf.floor(tf.where(position >= 0, share + 512, 2**25 - share + 511) / 1024)


def tanh(x: Operand, y: LiveGrid, **_: Any) -> Steps:
    """Follows both `Tanh` functions in `internal/reference/integer_ops/tanh.h`."""
    if not x.grid.is_wide:
        return _in_fixed_point(fixed_point.tanh, x, 7, saturated=(-128, 127))
    position = _table_position(x, exact_scales=(-12, -11))
    size = _interpolated_sigmoid(position, 256, saturated=65535 * 256) - 2**23
    return tf.floor(tf.where(position >= 0, size + 128, 127 - size) / 256)


def _in_fixed_point(function: Function, x: Operand, bits: int, saturated: tuple[int, int]) -> Steps:
    multiplier = QuantizedMultiplier.of(x.grid.scale * 2**27)
    radius = tf.floor(ratio(15 * 2**27, multiplier.power))
    argument = rescale(clip(x.steps, -radius, radius), multiplier.rounding_twice())
    y = fixed_point.rounding_divide_by_pot(function(argument), 31 - bits)
    low, high = map(as_float64, saturated)
    return tf.where(x.steps <= -radius, low, tf.where(x.steps >= radius, high, y))


def _table_position(x: Operand, exact_scales: tuple[int, ...]) -> tf.Tensor:
    """Returns `x` in units of 1/12288. A scale near one of `2**exact_scales` is rounded to it."""
    scale = x.grid.scale
    for exponent in exact_scales:
        is_near = tf.abs(tf.math.log(scale) / np.log(2) - exponent) < 1e-3
        scale = tf.where(is_near, as_float64(2.0**exponent), scale)
    power = clip(2 * binade(ratio(32767 / 2, scale * 12288)), 1.0, 2.0**31)
    return round_up(x.steps * ratio(tf.floor(scale * 12288 * power), power))


def _sigmoid_table() -> np.ndarray:
    """Returns the values of `sigmoid_table_uint16` in `internal/common.h`.

    Entry `n` is `65536 * sigmoid(n / 24)`, raised by half of what interpolating loses after it.
    """
    here, middle, following = 65536 / (1 + np.exp(-np.add.outer([0, 0.5, 1], range(256)) / 24))
    table = np.round(here + (middle - (here + following) / 2) / 2)
    return np.append(table[:-1], 65535)


def _interpolated_sigmoid(position: tf.Tensor, spacing: int, saturated: int) -> tf.Tensor:
    index = tf.floor(tf.abs(position) / spacing)
    left, right = (entries_at(_sigmoid_table(), index + n) for n in (0, 1))
    y = left * spacing + (tf.abs(position) - index * spacing) * (right - left)
    return tf.where(index >= 255, as_float64(saturated), y)


def leaky_relu(x: Operand, y: LiveGrid, slope: float, **_: Any) -> Steps:
    """Follows `QuantizeLeakyRelu` in `internal/reference/leaky_relu.h`."""
    factors = (ratio(x.grid.scale * round_to_float32(own), y.scale) for own in (1.0, slope))
    rising, leaking = (fixed_point.multiply_quantized(x.steps, f) for f in factors)
    return tf.where(x.steps >= 0, rising, leaking)


def elu(x: Operand, y: LiveGrid, **_: Any) -> Steps:
    """Follows `PopulateLookupTable` in TFLite Micro's `micro/kernels/elu.cc`."""
    real = x.real()
    result = tf.where(real < 0, round_to_float32(round_to_float32(tf.exp(real)) - 1), real)
    return round_away(round_to_float32(result * round_to_float32(ratio(1, y.scale))))


def hard_swish(x: Operand, y: LiveGrid, **_: Any) -> Steps:
    """Follows `HardSwish` in `internal/reference/hard_swish.h`, which works in 16 bits."""

    def saturate(value: tf.Tensor) -> tf.Tensor:
        return clip(value, -32768.0, 32767.0)

    fine, unit = x.steps * 128, x.grid.scale / 128
    factors = (round_to_float32(ratio(unit, scale)) for scale in (y.scale, 3 / 32768))
    to_output, to_gate = map(QuantizedMultiplier.of, factors)
    widened = round_up(saturate(fine * (to_gate.power / 2)) * to_gate.short_fraction())
    narrowed = round_away(round_up(fine * to_gate.short_fraction()) * to_gate.power)
    gate = tf.floor((tf.where(to_gate.power > 1, saturate(2 * widened), narrowed) + 32768) / 2)
    gated = gate * round_up(fine * to_output.short_fraction()) / 32768
    return round_away(tf.sign(gated) * tf.floor(tf.abs(gated)) * to_output.power)


def _below_largest(x: Operand) -> Steps:
    return tf.reduce_max(x.steps, -1, keepdims=True) - x.steps


def exps_by_table(x: Operand, exp_of: Callable[[Steps], tf.Tensor]) -> tf.Tensor:
    """Looks each exp up in a table of the 256 distances from the largest value."""
    table = filled_once(lambda: exp_of(tf.range(256, dtype=tf.float64)), x.grid.scale)
    return entries_at(table, _below_largest(x))


def softmax_in_fixed_point(x: Operand, bits: int) -> Steps:
    """Follows the 8-bit `Softmax` in `internal/reference/softmax.h`.

    The output scale is `2^-bits`.
    """
    multiplier = QuantizedMultiplier.of(tf.minimum(x.grid.scale * 2**26, fixed_point.ONE))
    radius = tf.floor(ratio(31 * 2**26, multiplier.power))

    def exp_of(distance: Steps) -> tf.Tensor:
        argument = rescale(-tf.minimum(distance, radius), multiplier.rounding_twice())
        return fixed_point.exp_on_negative_values(argument, 5) * as_float64(distance <= radius)

    exps = exps_by_table(x, exp_of)
    terms = fixed_point.rounding_divide_by_pot(exps, 12)
    power = binade(total := tf.reduce_sum(terms, -1, keepdims=True))  # The sum is in Q12.19.
    reciprocal = fixed_point.one_over_one_plus((ratio(total, power) - 1) * 2**31)
    shares = fixed_point.doubling_high_mul(exps, reciprocal)
    return round_up(shares * ratio(2.0 ** (bits - 12), power))


def softmax_by_interpolation(x: Operand, table_type: Any) -> Steps:
    """Follows `SoftmaxInt16` in `internal/reference/softmax.h`. The output scale is `2^-15`."""
    multiplier = QuantizedMultiplier.of(ratio(x.grid.scale, 10 / 65535))
    exp_table, reciprocal_table = _softmax_tables(table_type)
    exps = _interpolate(exp_table, rescale(-_below_largest(x), multiplier.rounding_twice()) + 65535)
    total = tf.reduce_sum(exps, -1, keepdims=True)
    power = binade(total)
    reciprocal = _interpolate(reciprocal_table, round_up(ratio(total, power) * 2**16) - 2**16)
    return round_up(exps * reciprocal * ratio(1, power))


def _interpolate(table: np.ndarray, position: tf.Tensor) -> tf.Tensor:
    """Follows `LUTLookup` in `internal/common.h`. Of 65,536 positions, each 128th has an entry."""
    index = tf.floor(position := clip(position, 0.0, 65535.0) / 128)
    left, rise = entries_at(table, index), entries_at(np.diff(table), index)
    return left + round_up(rise * (position - index))


@functools.cache
def _softmax_tables(dtype: Any) -> tuple[np.ndarray, np.ndarray]:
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


def softmax_in_float32(x: Operand, bits: int) -> Steps:
    """Follows the 8-bit `Softmax` in `internal/optimized/optimized_ops.h`.

    The output scale is `2^-bits`.
    """
    exps = exps_by_table(
        x, lambda steps: round_to_float32(tf.exp(round_to_float32(-steps * x.grid.scale)))
    )
    reciprocal = round_to_float32(ratio(2**bits, sum_in_order(exps)))
    return round_away(round_to_float32(exps * reciprocal))
