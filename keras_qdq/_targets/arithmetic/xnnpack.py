"""LiteRT on an x86 CPU: XNNPACK, and the built-in kernels for what XNNPACK declines.

It declines all 16-bit tensors, and at 8 bits some ratios of scales.
"""

import math

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._targets.arithmetic import softmax
from keras_qdq._targets.arithmetic.fixed_point import Scaled
from keras_qdq._targets.arithmetic.kernels import (
    Combine,
    Kernel,
    Kernels,
    LiveGrid,
    Operand,
    Shape,
    Steps,
    Weights,
    in_float,
    product_ratio,
    ratio,
    single,
)
from keras_qdq._targets.arithmetic.reference import ReferenceKernels, interpolate, on_common_scale
from keras_qdq.ops._arithmetic import binade
from keras_qdq.ops._rescaling import Multiplier, rescale, round_away, round_up

_VECTOR_LENGTH = 16


class XnnpackKernels(ReferenceKernels):
    _narrow_softmax = staticmethod(softmax.in_litert)
    _table_type = np.float64

    def adds_by_subtracting(self, kernel: Kernel, element: IntType, shapes: list[Shape]) -> bool:
        """The 16-bit ADD rounds one way in its vector loop, and another in the rest."""
        if element.num_bits <= 8 or kernel not in (Kernel.ADD, Kernel.BROADCAST_ADD):
            return False
        first, second = (math.prod(filter(None, shape)) for shape in shapes)
        is_whole = kernel is Kernel.ADD and first % _VECTOR_LENGTH == 0
        return first == second and not is_whole

    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        if weights.has_narrow_sums:
            return Scaled.of(ratio(x.scale * weights.scale, y.scale)).rounding_twice(ties="up")
        if x.is_wide and weights.product == "dense":
            return Multiplier("twice_away", 1.0, ratio(x.scale * weights.scale, y.scale))
        if x.is_wide or (weights.is_packed and weights.is_grouped):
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
        if y.is_wide:
            return on_common_scale(a, b, y, combine, _shifting_first)
        return self.subtract(a, b, y, combine)

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        built_in = on_common_scale(a, b, y, combine)
        if y.is_wide:
            return built_in
        factors = [single(ratio(x.grid.scale, y.scale)) for x in (a, b)]
        unit = binade(tf.maximum(*factors)) * 2.0**-20
        first, second = (tf.math.rint(ratio(factor, unit)) * unit for factor in factors)
        is_taken = (tf.minimum(*factors) >= 2.0**-10) & (tf.maximum(*factors) < 256)
        return tf.where(is_taken, round_up(combine(a.steps * first, b.steps * second)), built_in)

    broadcast_add = subtract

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
        zeros = count * sums.grid.zero_point  # It sums the codes, and takes these out in float32.
        offset = single(y.zero_point - single(single(zeros) * factor))
        scaled = single(single(sums.steps + zeros) * factor)
        return tf.math.rint(single(scaled + offset)) - y.zero_point

    def bilinear(self, x: Operand, sizes: dict[int, int]) -> Steps:
        if x.grid.is_wide:
            return super().bilinear(x, sizes)
        steps = x.steps
        for axis, size in sizes.items():
            stride = np.float32(steps.shape[axis]) / np.float32(size)
            positions = np.arange(size, dtype=np.float32) * stride + (stride / 2 - np.float32(0.5))
            steps = interpolate(steps, axis, np.rint(positions * 2048) / 2048)
        return round_up(steps)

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


def _shifting_first(steps: Steps, real: tf.Tensor) -> Steps:
    scaled = Scaled.of(real)
    return rescale(tf.floor(steps * scaled.power), Multiplier("twice_up", scaled.fraction))


def _fits_8_bits(factor: tf.Tensor) -> tf.Tensor:
    return (factor >= 1 / 256) & (factor <= 128)


def _times_8_bits(steps: Steps, factor: tf.Tensor) -> Steps:
    """Only 8 bits of `factor` lie below the point."""
    return round_up(steps * tf.math.rint(factor * 256) / 256)
