"""The arithmetic of the C kernels in `_export/c/kernels`.

`predict` and the writer both take their constants from the public functions here.
"""

import math
from typing import Any

import tensorflow as tf

from keras_qdq._targets.floats import as_float64, half_pixel_centres, ratio, resize
from keras_qdq._targets.kernels import Function, Kernels, LiveGrid, Operand, Steps, Weights
from keras_qdq._targets.litert.kernels.activations import exps_by_table
from keras_qdq._targets.litert.kernels.reference import ReferenceKernels
from keras_qdq.ops._instructions import binade, clip, entries_at, round_up
from keras_qdq.ops._rescaling import Multiplier, rescale

BLOCK = 512
"""A piecewise linear curve is fitted separately to each block of this many 16-bit codes."""
_KNOTS_IN_A_BLOCK = (1, 4, 16, 64, BLOCK)
_POWER_OF_HALF = (28924, -223760, 1004664, -2906972, 2**22)
"""A polynomial for `2^(22 - x)` on [0, 1], with the highest power first. Its error is 2.3e-6."""
LARGEST_EXPONENT = 24 * 2**16
"""Softmax treats an exponential of 2^-24 as 0. The exponent has 16 fractional bits."""
MEAN_FRACTION, PIXEL_FRACTION = 2**12, 2**15
"""The fixed-point denominators of a masked mean, and of a position between two pixels."""


def fixed_point(real: tf.Tensor, is_long: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns an integer multiplier and a power of two, whose product is nearest to `real`.

    For a 32-bit sum, the multiplier has 31 bits, and the power is 2^-32 unless `real` needs a
    larger one. With 2^-32, the result is the high half of one product. A 64-bit sum (`is_long`)
    leaves room for a multiplier of only 17 bits. `real` is capped at a value so large that any sum
    but 0 saturates.
    """
    real = tf.minimum(real, 2.0**16 if is_long else 2.0**22)
    bits, finest = (17, 2.0**-62) if is_long else (31, 2.0**-32)
    unit = clip(binade(real) * 2.0 ** (1 - bits), finest, 0.5)
    return tf.minimum(round_up(ratio(real, unit)), 2.0**31 - 1), unit


def _multiplier(real: tf.Tensor, is_long: bool = False) -> Multiplier:
    return Multiplier("twice_up", math.prod(fixed_point(real, is_long)))


def linear_factor(x: LiveGrid, weight_scale: tf.Tensor, y: LiveGrid) -> tf.Tensor:
    return ratio(x.scale * weight_scale, y.scale)


def sum_factor(x: LiveGrid, y: LiveGrid, count: Any = 1) -> tf.Tensor:
    return ratio(x.scale, y.scale * as_float64(count))


def product_factor(a: LiveGrid, b: LiveGrid, y: LiveGrid, count: Any = 1) -> tf.Tensor:
    return ratio(a.scale * b.scale, y.scale * as_float64(count))


def softmax_factors(x: LiveGrid, y: LiveGrid) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the two factors of a softmax, which computes each exponential as a power of 1/2.

    The first factor turns a code's distance from the largest code into the exponent, with 16
    fractional bits. The second turns a probability with 26 fractional bits into an output code.
    """
    return x.scale * (2**16 / math.log(2)), ratio(2.0**-26, y.scale)


def term_weights(a: LiveGrid, b: LiveGrid, y: LiveGrid) -> tuple[tf.Tensor, ...]:
    """Returns an integer weight for each term of a sum, and the power of two that scales both.

    The larger weight has 21 bits, unless the scales are so extreme that the power is capped.
    """
    factors = [ratio(x.scale, y.scale) for x in (a, b)]
    unit = clip(binade(tf.maximum(*factors)) * 2.0**-20, 2.0**-30, 0.5)
    return *(tf.minimum(round_up(ratio(own, unit)), 2.0**31 - 1) for own in factors), unit


def pixel_positions(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Returns where bilinear resizing reads each result, with 15 fractional bits."""
    return round_up(half_pixel_centres(old, new) * PIXEL_FRACTION) / PIXEL_FRACTION


def fit_curve(exact: Steps) -> tuple[Steps, tf.Tensor]:
    """Fits a piecewise linear curve to the results for all 16-bit codes, with errors of at most 1.

    Returns the fitted results, and how many evenly spaced knots each block needs for them.
    """
    blocks, ends = tf.reshape(exact, [-1, BLOCK]), tf.concat([exact, exact[-1:]], 0)
    fitted, counts = blocks, tf.constant(BLOCK)
    for count in _KNOTS_IN_A_BLOCK[-2::-1]:
        knots, shares = ends[:: BLOCK // count, None], tf.range(0, BLOCK, count, tf.float64) / BLOCK
        lines = tf.reshape(knots[:-1] + round_up((knots[1:] - knots[:-1]) * shares), [-1, BLOCK])
        is_near = tf.reduce_all(tf.abs(lines - blocks) <= 1, -1, keepdims=True)
        fitted, counts = tf.where(is_near, lines, fitted), tf.where(is_near, count, counts)
    return tf.reshape(fitted, [-1]), counts[:, 0]


def _count(x: Operand, axes: Any) -> tf.Tensor:
    return as_float64(math.prod(tf.shape(x.steps)[axis] for axis in axes))


def _power_of_half(exponent: tf.Tensor) -> tf.Tensor:
    whole = tf.floor(exponent * 2.0**-16)
    power, fraction = as_float64(_POWER_OF_HALF[0]), exponent * 2.0**-16 - whole
    for coefficient in _POWER_OF_HALF[1:]:
        power = round_up(power * fraction) + coefficient
    halvings = [2.0**-n for n in range(LARGEST_EXPONENT // 2**16 + 1)]
    return round_up(power * entries_at(halvings, whole))


class CKernels(Kernels):
    """The C kernels round each result once, with ties upward, or away from zero in pooling."""

    average_pool = ReferenceKernels.average_pool

    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        return _multiplier(linear_factor(x, weights.scale, y), x.is_wide)

    def quantize(self, x: Operand, y: LiveGrid) -> Steps:
        return rescale(x.steps, _multiplier(sum_factor(x.grid, y)))

    def add(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        first, second, unit = term_weights(a.grid, b.grid, y)
        return round_up((a.steps * first + b.steps * second) * unit)

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        return self.add(a, b._replace(steps=-b.steps), y)

    def multiply(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        return rescale(a.steps * b.steps, _multiplier(product_factor(a.grid, b.grid, y)))

    def einsum(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        multiplier = _multiplier(product_factor(a.grid, b.grid, y), y.is_wide)
        return rescale(a.steps * b.steps, multiplier)

    def sum(
        self, x: Operand, y: LiveGrid, axes: Any, keepdims: bool, count: Any = 1, **_: Any
    ) -> Steps:
        sums = tf.reduce_sum(x.steps, axes, keepdims)
        return rescale(sums, _multiplier(sum_factor(x.grid, y, count)))

    def mean(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        return self.sum(x, y, **attrs, count=_count(x, attrs["axes"]))

    def sum_of_squares(
        self, x: Operand, y: LiveGrid, axes: Any, keepdims: bool, count: Any = 1, **_: Any
    ) -> Steps:
        multiplier = _multiplier(product_factor(x.grid, x.grid, y, count), is_long=True)
        return rescale(tf.reduce_sum(x.steps * x.steps, axes, keepdims), multiplier)

    def mean_of_squares(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        return self.sum_of_squares(x, y, **attrs, count=_count(x, attrs["axes"]))

    def masked_mean(
        self, x: Operand, valid: Any, y: LiveGrid, axes: Any, keepdims: bool, **_: Any
    ) -> Steps:
        sums, counts = (tf.reduce_sum(own, axes, keepdims) for own in (x.steps, valid.values))
        means = tf.sign(sums) * tf.floor(ratio(tf.abs(sums) * MEAN_FRACTION, tf.maximum(counts, 1)))
        return rescale(means, _multiplier(sum_factor(x.grid, y, MEAN_FRACTION)))

    def resize_bilinear(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        return round_up(resize(x.steps, pixel_positions, **attrs))

    def softmax(self, x: Operand, y: LiveGrid, **_: Any) -> Steps:
        to_exponent, to_result = softmax_factors(x.grid, y)

        def exp_of(distance: Steps) -> tf.Tensor:
            exponent = rescale(distance, _multiplier(to_exponent))
            return _power_of_half(clip(exponent, 0, LARGEST_EXPONENT))

        if x.grid.is_wide:
            powers = exp_of(tf.reduce_max(x.steps, -1, keepdims=True) - x.steps)
        else:
            powers = exps_by_table(x, exp_of)
        reciprocal = tf.floor(ratio(2.0**52, tf.reduce_sum(powers, -1, keepdims=True)))
        shares = tf.floor(powers * reciprocal * 2.0**-26)
        return rescale(shares, _multiplier(to_result))

    def true_table(self, x: Operand, y: LiveGrid, function: Function) -> Steps:
        """Returns the nearest code to each true result."""
        low, high = (end - y.zero_point for end in (y.element.quant_min, y.element.quant_max))
        return clip(super().table(x, y, function), low, high)

    def table(self, x: Operand, y: LiveGrid, function: Function, **_: Any) -> Steps:
        """Returns the table for an `x` that holds every code.

        A whole table for 16 bits would take 128 kB, so a piecewise linear curve replaces it.
        """
        exact = self.true_table(x, y, function)
        return fit_curve(exact)[0] if x.grid.is_wide else exact
