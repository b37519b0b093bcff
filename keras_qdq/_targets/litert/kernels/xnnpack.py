"""LiteRT on an x86 CPU: XNNPACK, and the built-in kernels for what XNNPACK declines.

XNNPACK declines all 16-bit tensors, and at 8 bits some ratios of scales. A path that starts with
`src/` is in XNNPACK.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._targets.floats import (
    as_float64,
    product_ratio,
    ratio,
    ratio32,
    resize,
    round_to_float32,
)
from keras_qdq._targets.kernels import LiveGrid, Operand, Steps, Weights
from keras_qdq._targets.litert.kernels import activations
from keras_qdq._targets.litert.kernels.fixed_point import QuantizedMultiplier
from keras_qdq._targets.litert.kernels.reference import ReferenceKernels, on_common_scale
from keras_qdq.ops._instructions import binade, round_away, round_up
from keras_qdq.ops._rescaling import Multiplier, rescale

LARGEST_FACTOR = 256
"""XNNPACK declines an op whose output scale is this many times finer than its input scale."""


class XnnpackKernels(ReferenceKernels):
    narrow_softmax = staticmethod(activations.softmax_in_float32)
    _table_type = np.float64

    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        """Follows `xnn_qs8_requantize_fp32` in `src/xnnpack/requantization.h`, at 8 bits."""
        real = ratio(x.scale * weights.scale, y.scale)
        if weights.has_narrow_sums:
            return self._ruy_multiplier(real)
        if x.is_wide and weights.product == "dense":  # See `integer_ops/fully_connected.h`.
            return Multiplier("twice_away", 1.0, real)
        if x.is_wide or (weights.is_packed and weights.is_grouped):
            return super().linear(x, weights, y)
        if weights.is_packed and weights.product != "dense":
            return self._ruy_multiplier(real)
        return Multiplier("float", product_ratio(x.scale, weights.scale, y.scale))

    def _ruy_multiplier(self, real: tf.Tensor) -> Multiplier:
        """Follows `kernel_avx2_fma.cc` in ruy, the built-in kernels' matrix library."""
        return QuantizedMultiplier.of(real).rounding_twice(ties="up")

    def quantize(self, x: Operand, y: LiveGrid) -> Steps:
        """Follows the kernels in `src/qs8-vcvt/`."""
        built_in = super().quantize(x, y)
        if x.grid.is_wide or y.is_wide:
            return built_in
        factor = ratio32(x.grid.scale, y.scale)
        return tf.where(_fits_8_bits(factor), _times_8_bits(x.steps, factor), built_in)

    def add(self, a: Operand, b: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        """Follows `AddElementwiseInt16` in `optimized/integer_ops`, for int16 of equal shapes."""
        if y.is_wide and len(set(attrs["shapes"])) == 1:
            return on_common_scale(a, b, y, tf.add, _shifting_first)
        return _add_or_subtract(a, b, y, tf.add)

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        return _add_or_subtract(a, b, y, tf.subtract)

    def multiply(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        built_in = super().multiply(a, b, y)
        if y.is_wide:
            return built_in
        factor = product_ratio(a.grid.scale, b.grid.scale, y.scale)
        is_taken = (factor >= 2.0**-16) & (factor < LARGEST_FACTOR)
        steps = rescale(a.steps * b.steps, self._product_multiplier(factor))
        return tf.where(is_taken, steps, built_in)

    def _product_multiplier(self, factor: tf.Tensor) -> Multiplier:
        """Follows the fp32 kernels in `src/qs8-vmul/`."""
        return Multiplier("float", factor)

    def _rescale_products(self, sums: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        """Rescales as a linear layer if `b` has no zero point, since XNNPACK then runs the op."""
        built_in = super()._rescale_products(sums, a, b, y)
        if y.is_wide:
            return built_in
        multiplier = Multiplier("float", product_ratio(a.scale, b.scale, y.scale))
        return tf.where(tf.equal(b.zero_point, 0), rescale(sums, multiplier), built_in)

    def _rescale_sums(self, sums: Operand, count: tf.Tensor, y: LiveGrid, is_mean: bool) -> Steps:
        """Follows `src/operators/reduce-nd.c`. A 16-bit sum follows `optimized_ops.h`."""
        if y.is_wide and is_mean:
            return super()._rescale_sums(sums, count, y, is_mean)
        factor = ratio32(sums.grid.scale, y.scale)
        if y.is_wide:
            return round_away(round_to_float32(round_to_float32(sums.steps) * factor))
        factor = round_to_float32(factor * ratio32(1, count)) if is_mean else factor
        zeros = count * sums.grid.zero_point  # XNNPACK subtracts these from the sum in float32.
        offset = self._multiply_add(-round_to_float32(zeros), factor, y.zero_point)
        codes = self._multiply_add(round_to_float32(sums.steps + zeros), factor, offset)
        return tf.math.rint(codes) - y.zero_point

    def _multiply_add(self, a: tf.Tensor, b: tf.Tensor, c: tf.Tensor) -> tf.Tensor:
        """Returns what a compiler for this CPU makes of `a * b + c` in float32."""
        return round_to_float32(round_to_float32(a * b) + c)

    def resize_bilinear(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        """Follows `src/indirection.c` for the weights, and `src/s8-ibilinear/` for their sum."""

        def positions(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            stride = ratio32(old, new)
            at = self._multiply_add(tf.range(new), stride, round_to_float32(stride / 2 - 0.5))
            return tf.math.rint(at * 2048) / 2048

        if y.is_wide or "factors" in attrs:  # XNNPACK takes only a size that is a constant.
            return super().resize_bilinear(x, y, **attrs)
        return round_up(resize(x.steps, positions, **attrs))

    # At 8 bits, the runtime fills a table for sigmoid, tanh and GELU, with `LUTPopulate` in
    # `internal/common.h` or a similar function.

    def sigmoid(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        return (activations.logistic if y.is_wide else self.table)(x, y, **attrs)

    def tanh(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        return (activations.tanh if y.is_wide else self.table)(x, y, **attrs)

    gelu = ReferenceKernels.table

    def leaky_relu(self, x: Operand, y: LiveGrid, slope: float, **_: Any) -> Steps:
        """Follows the kernels in `src/qs8-vlrelu/`."""
        built_in = activations.leaky_relu(x, y, slope)
        if y.is_wide:
            return built_in
        rising = ratio32(x.grid.scale, y.scale)
        leaking = round_to_float32(rising * round_to_float32(slope))
        steps = _times_8_bits(x.steps, tf.where(x.steps >= 0, rising, leaking))
        return tf.where(_fits_8_bits(rising) & _fits_8_bits(leaking), steps, built_in)


def _add_or_subtract(a: Operand, b: Operand, y: LiveGrid, combine: Callable[..., Steps]) -> Steps:
    """Follows `xnn_init_qs8_add_minmax_scalar_params` in `src/microparams-init.c`."""
    if y.is_wide:
        return on_common_scale(a, b, y, combine)
    factors = [ratio32(x.grid.scale, y.scale) for x in (a, b)]
    # Past the largest factor, the file has `a - (-b)` in place of `a + b`.
    sign = 1 - 2 * as_float64((tf.maximum(*factors) >= LARGEST_FACTOR) & (combine is tf.add))
    negated = b._replace(steps=sign * b.steps)
    built_in = on_common_scale(a, negated, y, lambda first, second: combine(first, sign * second))
    unit = binade(tf.maximum(*factors)) * 2.0**-20
    first, second = (tf.math.rint(ratio(factor, unit)) * unit for factor in factors)
    is_taken = (tf.minimum(*factors) >= 2.0**-10) & (tf.maximum(*factors) < LARGEST_FACTOR)
    return tf.where(is_taken, round_up(combine(a.steps * first, b.steps * second)), built_in)


def _shifting_first(steps: Steps, real: tf.Tensor) -> Steps:
    fraction, power = QuantizedMultiplier.of(real)
    return rescale(tf.floor(steps * power), Multiplier("twice_up", fraction))


def _fits_8_bits(factor: tf.Tensor) -> tf.Tensor:
    return (factor >= 1 / 256) & (factor <= 128)


def _times_8_bits(steps: Steps, factor: tf.Tensor) -> Steps:
    """Multiplies by `factor`, rounded to 8 fractional bits as in the runtime kernel."""
    return round_up(steps * tf.math.rint(factor * 256) / 256)
