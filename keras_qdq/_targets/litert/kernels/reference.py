"""LiteRT's reference kernels, which are also those of TFLite Micro."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._targets.floats import as_float64, ratio, resize, window_means
from keras_qdq._targets.kernels import Kernels, LiveGrid, Operand, Steps, Weights
from keras_qdq._targets.litert.kernels import activations
from keras_qdq._targets.litert.kernels.fixed_point import QuantizedMultiplier, multiply_quantized
from keras_qdq.ops._instructions import binade, round_away
from keras_qdq.ops._rescaling import Multiplier, rescale


def finer_by(is_wide: bool) -> int:
    """Returns the factor by which ADD and SUB scale up their terms, to keep precision.

    The terms are added on a common scale, which is twice the coarser scale divided by this factor.
    """
    return 2 ** (15 if is_wide else 20)


def on_common_scale(
    a: Operand,
    b: Operand,
    y: LiveGrid,
    combine: Callable[..., Steps],
    scale_term: Callable[..., Steps] = multiply_quantized,
) -> Steps:
    """Follows `AddFunc` in `internal/reference/integer_ops/add.h`, and its match in `sub.h`."""
    common, finer = 2 * tf.maximum(a.grid.scale, b.grid.scale), finer_by(y.is_wide)
    terms = [scale_term(x.steps * finer, ratio(x.grid.scale, common)) for x in (a, b)]
    return multiply_quantized(combine(*terms), ratio(common, finer * y.scale))


class ReferenceKernels(Kernels):
    narrow_softmax = staticmethod(activations.softmax_in_fixed_point)
    _table_type: type[np.floating] = np.float32

    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        """Follows `PopulateConvolutionQuantizationParams` in `kernel_util.cc`.

        For a single scale, that file's `GetQuantizedConvolutionMultipler` also works in float64.
        """
        multiplier = QuantizedMultiplier.of(ratio(x.scale * weights.scale, y.scale))
        return multiplier.rounding_once() if x.is_wide else multiplier.rounding_twice()

    def quantize(self, x: Operand, y: LiveGrid) -> Steps:
        """Follows `Requantize` in `internal/reference/requantize.h`."""
        return multiply_quantized(x.steps, ratio(x.grid.scale, y.scale))

    def add(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        return on_common_scale(a, b, y, tf.add)

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        return on_common_scale(a, b, y, tf.subtract)

    def multiply(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        """Follows `MulElementwise` in `internal/reference/integer_ops/mul.h`."""
        factor = ratio(a.grid.scale * b.grid.scale, y.scale)
        return multiply_quantized(a.steps * b.steps, factor)

    def einsum(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        return self._rescale_products(a.steps * b.steps, a.grid, b.grid, y)

    def _rescale_products(self, sums: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        """Follows `BatchMatMul` in `internal/reference/batch_matmul.h`."""
        found = QuantizedMultiplier.of(ratio(a.scale * b.scale, y.scale))
        return rescale(sums, found.rounding_once() if y.is_wide else found.rounding_twice())

    def mean(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        return self.sum(x, y, **attrs, is_mean=True)

    def sum(
        self, x: Operand, y: LiveGrid, axes: Any, keepdims: bool, is_mean: bool = False, **_: Any
    ) -> Steps:
        count = as_float64(math.prod(tf.shape(x.steps)[axis] for axis in axes))
        sums = Operand(tf.reduce_sum(x.steps, axes, keepdims), x.grid)
        return self._rescale_sums(sums, count, y, is_mean)

    def _rescale_sums(self, sums: Operand, count: tf.Tensor, y: LiveGrid, is_mean: bool) -> Steps:
        """Follows `QuantizedMeanOrSum` in `internal/reference/reduce.h`."""
        found = QuantizedMultiplier.of(ratio(sums.grid.scale, y.scale))
        if is_mean:
            extra = tf.minimum(binade(count), found.power * 2**31)
            fraction = tf.floor(ratio(found.fraction * 2**31 * extra, count)) * 2.0**-31
            found = QuantizedMultiplier(fraction, ratio(found.power, extra))
        return rescale(sums.steps, found.rounding_twice())

    def average_pool(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        """Follows `AveragePool` in `internal/reference/integer_ops/pooling.h`."""
        means = window_means(x.steps, **attrs) + y.zero_point
        # The factor restores an exact tie that float64 rounding has left slightly too small.
        return round_away(means * (1 + 2.0**-40)) - y.zero_point

    def resize_bilinear(self, x: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        """Follows `ResizeBilinearInteger` in `internal/reference/resize_bilinear.h`."""

        def positions(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            stride = tf.floor(ratio(1024 * old + tf.floor(new / 2), new))
            return (tf.range(new) * stride + tf.floor(stride / 2) - 512) / 1024

        return round_away(resize(x.codes(), positions, **attrs)) - y.zero_point

    def softmax(self, x: Operand, y: LiveGrid, **_: Any) -> Steps:
        if x.grid.is_wide:
            return activations.softmax_by_interpolation(x, self._table_type)
        return self.narrow_softmax(x, y.element.num_bits)

    sigmoid = staticmethod(activations.logistic)
    tanh = staticmethod(activations.tanh)
    leaky_relu = staticmethod(activations.leaky_relu)
    elu = staticmethod(activations.elu)
    hard_silu = staticmethod(activations.hard_swish)
