"""The fixed-point arithmetic of gemmlowp's `fixedpoint/fixedpoint.h`, which the kernels build on.

Qm.n is a 32-bit integer with m whole and n fractional bits. Here it is held in a float64.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from keras_qdq._targets.floats import as_float64, ratio
from keras_qdq._targets.kernels import Steps
from keras_qdq.ops._instructions import binade, clip, round_away, round_up
from keras_qdq.ops._rescaling import Multiplier, rescale
from keras_qdq.ops._types import TensorLike

ONE = 2**31 - 1
"""The Q0.31 number that is nearest to 1."""


class QuantizedMultiplier(NamedTuple):
    """The real number `fraction * power`, with a 31-bit fraction and a power of two."""

    fraction: tf.Tensor
    power: tf.Tensor

    @staticmethod
    def of(real: tf.Tensor) -> "QuantizedMultiplier":
        """Follows `QuantizeMultiplier` in `internal/quantization_util.cc`."""
        unit = binade(real) * 2.0**-30
        rounded = round_up(ratio(real, unit)) * unit
        power = 2 * binade(rounded)
        is_lost = power < 2.0**-31
        fraction = tf.where(is_lost, as_float64(0), ratio(rounded, power))
        return QuantizedMultiplier(fraction, tf.where(is_lost, as_float64(1), power))

    def rounding_twice(self, ties: str = "away") -> Multiplier:
        """Follows `MultiplyByQuantizedMultiplier` in `internal/common.cc`, for 32-bit values.

        It rounds the product with the fraction, and then the shift. With `ties="up"`, it follows
        the vector form in `internal/common.h`.
        """
        left, right = tf.maximum(self.power, 1), tf.minimum(self.power, 1)
        return Multiplier(f"twice_{ties}", self.fraction * left, right)

    def short_fraction(self) -> tf.Tensor:
        """Returns the fraction with 15 bits, as `DownScaleInt32ToInt16Multiplier` does."""
        return tf.minimum(round_up(self.fraction * 2**15), 2**15 - 1) * 2.0**-15

    def rounding_once(self) -> Multiplier:
        """Follows `MultiplyByQuantizedMultiplier` in `internal/common.cc`, for 64-bit values."""
        return Multiplier("twice_up", self.short_fraction() * self.power)


def multiply_quantized(steps: Steps, real: tf.Tensor) -> Steps:
    return rescale(steps, QuantizedMultiplier.of(real).rounding_twice())


def _constant(value: float, whole_bits: int = 0) -> int:
    return round(value * 2 ** (31 - whole_bits))


def doubling_high_mul(a: TensorLike, b: TensorLike) -> tf.Tensor:
    """Follows `SaturatingRoundingDoublingHighMul`. The product has the whole bits of both."""
    return rescale(a, Multiplier("twice_up", b * 2.0**-31))


def rounding_divide_by_pot(a: tf.Tensor, bits: int) -> tf.Tensor:
    """Follows `RoundingDivideByPOT`: a shift to the right, with ties away from zero."""
    return round_away(a * 2.0**-bits)


def _saturating_shift_left(a: tf.Tensor, bits: int) -> tf.Tensor:
    return clip(a * 2**bits, -ONE - 1, ONE)


def exp_on_negative_values(a: tf.Tensor, whole_bits: int) -> tf.Tensor:
    """Follows gemmlowp's `exp_on_negative_values`, and returns Q0.31.

    It multiplies a Taylor series around -1/8 by a factor for each higher bit of `a`.
    """
    quarter, times = 2 ** (29 - whole_bits), doubling_high_mul
    quarters = -tf.floor(a * (1 / quarter)) - 1
    x = _saturating_shift_left(a + quarters * quarter, whole_bits) + _constant(1 / 8)
    square = times(x, x)
    higher = rounding_divide_by_pot(times(square, square), 2) + times(square, x)
    series = x + rounding_divide_by_pot(times(higher, _constant(1 / 3)) + square, 1)
    y = _constant(math.exp(-1 / 8)) + times(series, _constant(math.exp(-1 / 8)))
    for bit in range(whole_bits + 2):
        higher_bits = tf.floor(quarters * 0.5)
        y = tf.where(quarters > 2 * higher_bits, times(y, _constant(math.exp(-(2**bit) / 4))), y)
        quarters = higher_bits
    return tf.where(tf.equal(a, 0), as_float64(ONE), y)


def _two_over_one_plus(a: tf.Tensor) -> tf.Tensor:
    """Returns `2 / (1 + a)`, from Q0.31 to Q2.29, by three iterations of Newton's method."""
    half, times = round_up((a + ONE) * 0.5), doubling_high_mul
    y = _constant(48 / 17, 2) + times(half, _constant(-32 / 17, 2))
    for _ in range(3):
        y += _saturating_shift_left(times(y, _constant(1, 2) - times(half, y)), 2)
    return y


def one_over_one_plus(a: tf.Tensor) -> tf.Tensor:
    """Follows `one_over_one_plus_x_for_x_in_0_1`, from Q0.31 to Q0.31."""
    return _saturating_shift_left(_two_over_one_plus(a), 1)


def logistic(a: tf.Tensor) -> tf.Tensor:
    """Follows `logistic`, from Q4.27 to Q0.31."""
    y = one_over_one_plus(exp_on_negative_values(-tf.abs(a), 4))
    return tf.where(tf.equal(a, 0), as_float64(_constant(1 / 2)), tf.where(a > 0, y, ONE - y))


def tanh(a: tf.Tensor) -> tf.Tensor:
    """Follows `tanh`, from Q4.27 to Q0.31. Read as Q5.26, the same bits are twice as much."""
    doubled = _two_over_one_plus(exp_on_negative_values(-tf.abs(a), 5))
    return tf.sign(a) * _saturating_shift_left(doubled - _constant(1, 2), 2)
