"""Fixed-point arithmetic in the manner of gemmlowp, which LiteRT's integer kernels are made of.

Qm.n is a 32-bit integer with m whole and n fractional bits. Here it is held in an int64.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from keras_qdq._targets.arithmetic.kernels import ratio, wide
from keras_qdq.ops._arithmetic import binade
from keras_qdq.ops._rescaling import Multiplier, round_up
from keras_qdq.ops._types import TensorLike

ONE = 2**31 - 1
"""The nearest that Q0.31 gets."""


class Scaled(NamedTuple):
    """The real number `fraction * power`: 31 bits below the point, and a power of two."""

    fraction: tf.Tensor
    power: tf.Tensor

    @staticmethod
    def of(real: tf.Tensor) -> "Scaled":
        """The nearest to a number that is not negative. Under 2^-32 that is 0."""
        unit = binade(real) * 2.0**-30
        rounded = round_up(ratio(real, unit)) * unit
        power = 2 * binade(rounded)
        is_lost = power < 2.0**-31
        return Scaled(
            tf.where(is_lost, wide(0), ratio(rounded, power)), tf.where(is_lost, wide(1), power)
        )

    def rounding_twice(self, ties: str = "away") -> Multiplier:
        """A product with the fraction, and then a shift."""
        left, right = tf.maximum(self.power, 1), tf.minimum(self.power, 1)
        return Multiplier(f"twice_{ties}", self.fraction * left, right)

    def short_fraction(self) -> tf.Tensor:
        """With 15 bits."""
        return tf.minimum(round_up(self.fraction * 2**15), 2**15 - 1) * 2.0**-15

    def rounding_once(self) -> Multiplier:
        """For sums of 64 bits."""
        return Multiplier("twice_up", self.short_fraction() * self.power)


def raw(x: TensorLike) -> tf.Tensor:
    return tf.cast(x, tf.int64)


def _constant(value: float, whole_bits: int = 0) -> tf.Tensor:
    return tf.constant(round(value * 2 ** (31 - whole_bits)), tf.int64)


def _floor_shift(a: tf.Tensor, bits: int) -> tf.Tensor:
    """`a // 2**bits`. XLA takes minutes to compile a long chain of those divisions."""
    return tf.bitwise.right_shift(a, bits)


def times(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The product, whose whole bits are those of both together. A tie goes up."""
    return _floor_shift(a * b + 2**30, 31)


def shift_right(a: tf.Tensor, bits: int) -> tf.Tensor:
    """A tie goes away from zero."""
    return tf.sign(a) * _floor_shift(tf.abs(a) + 2 ** (bits - 1), bits)


def _shift_left(a: tf.Tensor, bits: int) -> tf.Tensor:
    return tf.clip_by_value(a * 2**bits, -ONE - 1, ONE)


def exp(a: tf.Tensor, whole_bits: int) -> tf.Tensor:
    """Of `a <= 0`, as Q0.31: a Taylor series around -1/8, times a factor for each higher bit."""
    quarter = 2 ** (29 - whole_bits)
    near = tf.bitwise.bitwise_and(a, quarter - 1) - quarter
    x = _shift_left(near, whole_bits) + _constant(1 / 8)
    square = times(x, x)
    higher = shift_right(times(square, square), 2) + times(square, x)
    series = x + shift_right(times(higher, _constant(1 / 3)) + square, 1)
    y = _constant(math.exp(-1 / 8)) + times(_constant(math.exp(-1 / 8)), series)
    for bit in range(whole_bits + 2):
        factor = _constant(math.exp(-(2**bit) / 4))
        y = tf.where(tf.bitwise.bitwise_and(near - a, quarter << bit) > 0, times(y, factor), y)
    return tf.where(tf.equal(a, 0), tf.constant(ONE, tf.int64), y)


def _two_over_one_plus(a: tf.Tensor) -> tf.Tensor:
    """From Q0.31 to Q2.29, by three steps of Newton's method."""
    half = _floor_shift(a + ONE + 1, 1)
    y = _constant(48 / 17, 2) + times(half, _constant(-32 / 17, 2))
    for _ in range(3):
        y += _shift_left(times(y, _constant(1, 2) - times(half, y)), 2)
    return y


def one_over_one_plus(a: tf.Tensor) -> tf.Tensor:
    """In Q0.31."""
    return _shift_left(_two_over_one_plus(a), 1)


def logistic(a: tf.Tensor) -> tf.Tensor:
    """From Q4.27 to Q0.31."""
    y = one_over_one_plus(exp(-tf.abs(a), 4))
    return tf.where(tf.equal(a, 0), _constant(1 / 2), tf.where(a > 0, y, ONE - y))


def tanh(a: tf.Tensor) -> tf.Tensor:
    """From Q4.27 to Q0.31. Read as Q5.26, the same bits are twice as much."""
    return tf.sign(a) * _shift_left(_two_over_one_plus(exp(-tf.abs(a), 5)) - _constant(1, 2), 2)
