"""LiteRT's reference kernels for functions of one value."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_qdq._targets.arithmetic import fixed_point
from keras_qdq._targets.arithmetic.fixed_point import Scaled, raw
from keras_qdq._targets.arithmetic.kernels import LiveGrid, Operand, Steps, ratio, single, wide
from keras_qdq.ops._arithmetic import binade, clip
from keras_qdq.ops._rescaling import rescale, round_away, round_up


def logistic(x: Operand) -> Steps:
    if not x.grid.is_wide:
        return _in_fixed_point(fixed_point.logistic, x, 8, saturated=(0, 255))
    position = _table_position(x, exact_scales=(-12,))
    y = _interpolated_sigmoid(position, 512, saturated=32767 * 1024)
    return tf.floor(tf.where(position >= 0, y + 512, 2**25 - y + 511) / 1024)


def tanh(x: Operand) -> Steps:
    if not x.grid.is_wide:
        return _in_fixed_point(fixed_point.tanh, x, 7, saturated=(-128, 127))
    position = _table_position(x, exact_scales=(-12, -11))
    y = _interpolated_sigmoid(position, 256, saturated=65535 * 256) - 2**23
    return tf.floor(tf.where(position >= 0, y + 128, 127 - y) / 256)


def _in_fixed_point(
    function: Callable[[tf.Tensor], tf.Tensor], x: Operand, bits: int, saturated: tuple[int, int]
) -> Steps:
    scaled = Scaled.of(x.grid.scale * 2**27)
    radius = tf.floor(ratio(15 * 2**27, scaled.power))
    argument = raw(rescale(clip(x.steps, -radius, radius), scaled.rounding_twice()))
    y = wide(fixed_point.shift_right(function(argument), 31 - bits))
    low, high = map(wide, saturated)
    return tf.where(x.steps <= -radius, low, tf.where(x.steps >= radius, high, y))


def _table_position(x: Operand, exact_scales: tuple[int, ...]) -> tf.Tensor:
    """In units of 1/12288. A scale near one of these powers of two is taken for that power."""
    scale = x.grid.scale
    for exponent in exact_scales:
        is_near = tf.abs(tf.math.log(scale) / np.log(2) - exponent) < 1e-3
        scale = tf.where(is_near, wide(2.0**exponent), scale)
    power = clip(2 * binade(ratio(32767 / 2, scale * 12288)), 1.0, 2.0**31)
    return round_up(x.steps * ratio(tf.floor(scale * 12288 * power), power))


def _sigmoid_table() -> np.ndarray:
    """`65536 * sigmoid(n / 24)`, raised by half of what interpolating would lose after it."""
    here, middle, following = (
        65536 / (1 + np.exp(-(np.arange(256) + n) / 24)) for n in (0, 0.5, 1)
    )
    table = np.round(here + (middle - (here + following) / 2) / 2)
    return np.append(table[:-1], 65535)


def _interpolated_sigmoid(position: tf.Tensor, spacing: int, saturated: int) -> tf.Tensor:
    index = tf.floor(tf.abs(position) / spacing)
    known = tf.clip_by_value(tf.cast(index, tf.int32), 0, 254)
    left, right = (tf.gather(_sigmoid_table(), known + n) for n in (0, 1))
    y = left * spacing + (tf.abs(position) - index * spacing) * (right - left)
    return tf.where(index >= 255, wide(saturated), y)


def leaky_relu(x: Operand, y: LiveGrid, slope: float) -> Steps:
    rising = Scaled.of(ratio(x.grid.scale, y.scale)).rounding_twice()
    leaking = Scaled.of(ratio(x.grid.scale * single(slope), y.scale)).rounding_twice()
    return tf.where(x.steps >= 0, rescale(x.steps, rising), rescale(x.steps, leaking))


def elu(x: Operand, y: LiveGrid) -> Steps:
    real = x.real()
    result = tf.where(real < 0, single(single(tf.exp(real)) - 1), real)
    return round_away(single(result * single(ratio(1, y.scale))))


def hard_swish(x: Operand, y: LiveGrid) -> Steps:
    """In 16 bits throughout. The kernel refuses an output 128 times as fine as its input."""

    def saturate(value: tf.Tensor) -> tf.Tensor:
        return clip(value, -32768.0, 32767.0)

    fine, unit = x.steps * 128, x.grid.scale / 128
    to_output, to_gate = (Scaled.of(single(ratio(unit, s))) for s in (y.scale, 3 / 32768))
    widened = round_up(saturate(fine * (to_gate.power / 2)) * to_gate.short_fraction())
    narrowed = round_away(round_up(fine * to_gate.short_fraction()) * to_gate.power)
    gate = tf.floor((tf.where(to_gate.power > 1, saturate(2 * widened), narrowed) + 32768) / 2)
    gated = gate * round_up(fine * to_output.short_fraction()) / 32768
    return round_away(tf.sign(gated) * tf.floor(tf.abs(gated)) * to_output.power)
