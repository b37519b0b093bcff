"""LiteRT on an x86 CPU: XNNPACK, and the built-in kernels for what XNNPACK declines.

It declines all 16-bit tensors, and at 8 bits some ratios of scales.
"""

import numpy as np
import tensorflow as tf

from keras_qdq._targets.arithmetic import softmax
from keras_qdq._targets.arithmetic.fixed_point import Scaled
from keras_qdq._targets.arithmetic.kernels import (
    Combine,
    Kernels,
    LiveGrid,
    Operand,
    Steps,
    Weights,
    in_float,
    product_ratio,
    ratio,
    single,
)
from keras_qdq._targets.arithmetic.reference import ReferenceKernels, interpolate
from keras_qdq.ops._arithmetic import binade
from keras_qdq.ops._rescaling import Multiplier, rescale, round_away, round_up


class XnnpackKernels(ReferenceKernels):
    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        if x.is_wide and weights.product == "dense":
            return Multiplier("twice_away", 1.0, ratio(x.scale * weights.scale, y.scale))
        if x.is_wide:
            return super().linear(x, weights, y)
        if weights.is_packed and weights.product != "dense":
            return Scaled.of(ratio(x.scale * weights.scale, y.scale)).rounding_twice(ties="up")
        return in_float(product_ratio(x.scale, weights.scale, y.scale))

    def requantize(self, x: Operand, y: LiveGrid) -> Steps:
        built_in = super().requantize(x, y)
        if x.grid.is_wide or y.is_wide:
            return built_in
        factor = single(ratio(x.grid.scale, y.scale))
        return tf.where(_fits_8_bits(factor), _times_8_bits(x.steps, factor), built_in)

    def add(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        return _add(a, b, y, combine, built_in=super().add(a, b, y, combine))

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        return _add(a, b, y, combine, built_in=super().add(a, b, y, combine))

    def multiply(self, products: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        built_in = super().multiply(products, a, b, y)
        if y.is_wide:
            return built_in
        factor = product_ratio(a.scale, b.scale, y.scale)
        is_taken = (factor >= 2.0**-16) & (factor < 256)
        return tf.where(is_taken, rescale(products, in_float(factor)), built_in)

    def matmul(self, sums: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        built_in = super().matmul(sums, a, b, y)
        if y.is_wide:
            return built_in
        return tf.where(tf.equal(b.zero_point, 0), Kernels.matmul(self, sums, a, b, y), built_in)

    def reduce(self, sums: Operand, count: tf.Tensor, y: LiveGrid, *, is_mean: bool) -> Steps:
        if y.is_wide and is_mean:
            return super().reduce(sums, count, y, is_mean=is_mean)
        factor = single(ratio(sums.grid.scale, y.scale))
        if y.is_wide:
            return round_away(single(single(sums.steps) * factor))
        factor = single(factor * single(ratio(1, count))) if is_mean else factor
        return rescale(sums.steps, in_float(factor))

    def bilinear(self, x: Operand, sizes: dict[int, int]) -> Steps:
        if x.grid.is_wide:
            return super().bilinear(x, sizes)
        steps = x.steps
        for axis, size in sizes.items():
            stride = np.float32(steps.shape[axis]) / np.float32(size)
            positions = np.arange(size, dtype=np.float32) * stride + (stride / 2 - np.float32(0.5))
            steps = interpolate(steps, axis, np.rint(positions * 2048) / 2048)
        return round_up(steps)

    _narrow_softmax = staticmethod(softmax.in_litert)

    def table(self, op: str | None, x: Operand, y: LiveGrid, true: Steps, slope: float) -> Steps:
        if op in ("LOGISTIC", "TANH") and not y.is_wide:
            op = None  # The runtime fills a table of the true results.
        built_in = super().table(op, x, y, true, slope)
        if op != "LEAKY_RELU" or y.is_wide:
            return built_in
        rising = single(ratio(x.grid.scale, y.scale))
        leaking = single(rising * single(slope))
        steps = _times_8_bits(x.steps, tf.where(x.steps >= 0, rising, leaking))
        return tf.where(_fits_8_bits(rising) & _fits_8_bits(leaking), steps, built_in)


def _fits_8_bits(factor: tf.Tensor) -> tf.Tensor:
    return (factor >= 1 / 256) & (factor <= 128)


def _times_8_bits(steps: Steps, factor: tf.Tensor) -> Steps:
    """Only 8 bits of `factor` lie below the point."""
    return round_up(steps * tf.math.rint(factor * 256) / 256)


def _add(a: Operand, b: Operand, y: LiveGrid, combine: Combine, built_in: Steps) -> Steps:
    if y.is_wide:
        return built_in
    factors = [single(ratio(x.grid.scale, y.scale)) for x in (a, b)]
    unit = binade(tf.maximum(*factors)) * 2.0**-20
    first, second = (tf.math.rint(ratio(factor, unit)) * unit for factor in factors)
    is_taken = (tf.minimum(*factors) >= 2.0**-10) & (tf.maximum(*factors) < 256)
    return tf.where(is_taken, round_up(combine(a.steps * first, b.steps * second)), built_in)
