"""LiteRT's reference kernels, which are those of TFLite Micro."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._targets.arithmetic import activations, softmax
from keras_qdq._targets.arithmetic.fixed_point import Scaled
from keras_qdq._targets.arithmetic.kernels import (
    Combine,
    Kernels,
    LiveGrid,
    Operand,
    Steps,
    Weights,
    ratio,
    single,
    wide,
)
from keras_qdq.ops._arithmetic import binade, clip
from keras_qdq.ops._rescaling import Multiplier, rescale, round_away

FINE_PROBABILITY = IntType.of_width(16), 2.0**-16, -(2**15)
"""The other grid that a softmax of 8-bit values can write."""


def three_in(element: IntType) -> tuple[int, float]:
    """A code and a scale that give exactly 3. The scale is fine, or ADD would lose precision."""
    unit = 2 ** (element.num_bits - 3)
    return 3 * unit, 1 / unit


def has_fine_softmax(element: IntType, classes: int | None) -> bool:
    """Whether a softmax writes `FINE_PROBABILITY` first. At 8 bits a sum of 512 would abort."""
    return element.num_bits == 8 and (element.symmetric or (classes or 0) >= 512)


def times(steps: Steps, real: tf.Tensor) -> Steps:
    return rescale(steps, Scaled.of(real).rounding_twice())


def finer_by(is_wide: bool) -> int:
    """How much finer a sum's common scale is than twice that of its coarser term."""
    return 2 ** (15 if is_wide else 20)


def on_common_scale(
    a: Operand, b: Operand, y: LiveGrid, combine: Combine, scale_term: Callable[..., Steps] = times
) -> Steps:
    """A sum or a difference, by way of a scale that is much finer than those of its terms."""
    common, finer = 2 * tf.maximum(a.grid.scale, b.grid.scale), finer_by(y.is_wide)
    terms = [scale_term(x.steps * finer, ratio(x.grid.scale, common)) for x in (a, b)]
    return times(combine(*terms), ratio(common, finer * y.scale))


class ReferenceKernels(Kernels):
    _narrow_softmax = staticmethod(softmax.in_fixed_point)
    _table_type: type[np.floating] = np.float32

    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        unit = x.scale * weights.scale
        if weights.product == "dense" and weights.scale.shape.num_elements() == 1:
            unit = single(unit)
        scaled = Scaled.of(ratio(unit, y.scale))
        return scaled.rounding_once() if x.is_wide else scaled.rounding_twice()

    def requantize(self, x: Operand, y: LiveGrid) -> Steps:
        return times(x.steps, ratio(x.grid.scale, y.scale))

    def add(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        return on_common_scale(a, b, y, combine)

    def multiply(self, products: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        return times(products, ratio(a.scale * b.scale, y.scale))

    def matmul(self, sums: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        scaled = Scaled.of(ratio(single(a.scale * b.scale), y.scale))
        return rescale(sums, scaled.rounding_once() if y.is_wide else scaled.rounding_twice())

    def reduce(self, sums: Operand, count: tf.Tensor, y: LiveGrid, *, is_mean: bool) -> Steps:
        scaled = Scaled.of(ratio(sums.grid.scale, y.scale))
        if is_mean:
            extra = tf.minimum(binade(count), scaled.power * 2**31)
            fraction = tf.floor(ratio(scaled.fraction * 2**31 * extra, count)) * 2.0**-31
            scaled = Scaled(fraction, ratio(scaled.power, extra))
        return rescale(sums.steps, scaled.rounding_twice())

    def average(self, means: Operand) -> Steps:
        # The factor keeps a tie that float64 has just missed on its way.
        return round_away(means.codes() * (1 + 2.0**-40)) - means.grid.zero_point

    def bilinear(self, x: Operand, sizes: dict[int, int]) -> Steps:
        codes = x.codes()
        for axis, size in sizes.items():
            stride = (1024 * codes.shape[axis] + size // 2) // size
            codes = interpolate(codes, axis, (np.arange(size) * stride + stride // 2 - 512) / 1024)
        return round_away(codes) - x.grid.zero_point

    def softmax(self, x: Operand, y: LiveGrid, *, is_fixed: bool) -> Steps:
        if x.grid.is_wide:
            return softmax.by_interpolation(x, self._table_type)

        def by_way_of_16_bits() -> Steps:
            fine = LiveGrid.of(*FINE_PROBABILITY).saturate(self._narrow_softmax(x, 16))
            return self.requantize(fine, y)

        if y.is_wide or has_fine_softmax(y.element, x.steps.shape[-1]):
            return by_way_of_16_bits()
        if is_fixed:
            return self._narrow_softmax(x, 8)
        is_as_if_fixed = tf.equal(y.scale, 1 / 256) & tf.equal(y.zero_point, -128)
        return tf.cond(is_as_if_fixed, lambda: self._narrow_softmax(x, 8), by_way_of_16_bits)

    def table(self, op: str | None, x: Operand, y: LiveGrid, true: Steps, slope: float) -> Steps:
        match op:
            case "LOGISTIC":
                return activations.logistic(x)
            case "TANH":
                return activations.tanh(x)
            case "LEAKY_RELU":
                return activations.leaky_relu(x, y, slope)
            case "ELU":
                return activations.elu(x, y)
            case "HARD_SWISH":
                is_refused = x.grid.scale >= 128 * y.scale
                return tf.where(is_refused, tf.math.rint(true), activations.hard_swish(x, y))
            case "HARD_SIGMOID":
                return self._raised_and_clipped(x, y._replace(scale=single(6 * y.scale)))
            case "GATED_HARD_SWISH":
                gate = LiveGrid.of(y.element, 6 / y.element.quant_max)
                products = x.steps * self._raised_and_clipped(x, gate)
                return self.multiply(
                    products, x.grid, gate._replace(scale=single(ratio(gate.scale, 6))), y
                )
        return super().table(op, x, y, true, slope)

    def _raised_and_clipped(self, x: Operand, y: LiveGrid) -> Steps:
        """`relu6(x + 3)`."""
        code, scale = three_in(y.element)
        three = Operand(wide(code), LiveGrid.of(y.element, scale))
        return y.saturate(clip(self.add(x, three, y, tf.add), *y.limits((0, 6)))).steps


def interpolate(values: tf.Tensor, axis: int, positions: np.ndarray) -> tf.Tensor:
    """Linearly along `axis`. Beyond the ends, the end values hold."""
    last = values.shape[axis] - 1
    positions = np.clip(positions, 0, last).astype(np.float64)
    before = positions.astype(np.int32)
    left, right = (tf.gather(values, np.minimum(before + n, last), axis=axis) for n in (0, 1))
    return left + (right - left) * (positions - before).reshape(
        -1, *[1] * (len(left.shape) - 1 - axis)
    )
