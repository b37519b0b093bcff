"""ONNX Runtime on an x86 CPU with AVX2, which stores codes as uint8.

Where it has no integer kernel it computes in float32. The file then works on whole numbers, whose
sums are exact in any order.
"""

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._targets.arithmetic import softmax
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
from keras_qdq._targets.arithmetic.reference import interpolate
from keras_qdq.ops._rescaling import Multiplier

TIE_NUDGE = 2.0**-10
"""In steps. It takes a mean that is halfway away from code 0, and is above float32's error."""
_UNSIGNED_OFFSET = 128


def _quantize(real: tf.Tensor, y: LiveGrid) -> Steps:
    return tf.math.rint(single(ratio(single(real), y.scale)))


class MlasKernels(Kernels):
    def doubt(self, kernel: Kernel, element: IntType, shapes: list[Shape]) -> str | None:
        sums = Kernel.ADD, Kernel.BROADCAST_ADD, Kernel.SUBTRACT
        if element.num_bits <= 8 or kernel in (
            Kernel.MOVE,
            Kernel.FUNCTION,
            Kernel.MULTIPLY,
            Kernel.MATMUL,
            *sums,
        ):
            return None
        return "computes it in float at 16 bits"

    def resizes_exactly(self, before: int, after: int) -> bool:
        return after / before in (0.25, 0.5, 1, 2, 4, 8)

    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        return in_float(product_ratio(x.scale, weights.scale, y.scale))

    def requantize(self, x: Operand, y: LiveGrid) -> Steps:
        return _quantize(x.real(), y)

    def add(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        if y.is_wide:
            return self.subtract(a, b, y, combine)
        first, second = (single(ratio(x.grid.scale, y.scale)) for x in (a, b))
        zero_a, zero_b, zero_y = (g.zero_point + _UNSIGNED_OFFSET for g in (a.grid, b.grid, y))
        offset = single(zero_y - single(first * zero_a + single(second * zero_b)))
        partial = single((b.steps + zero_b) * second + offset)
        return tf.math.rint(single((a.steps + zero_a) * first + partial)) - zero_y

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        return _quantize(combine(a.real(), b.real()), y)

    # QLinearAdd would round by the layout that the optimizer chose, so the file adds in float.
    broadcast_add = subtract

    def multiply(self, products: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        if y.is_wide:
            return tf.math.rint(single(single(products) * product_ratio(a.scale, b.scale, y.scale)))
        zero = y.zero_point + _UNSIGNED_OFFSET
        scaled = single(products * product_ratio(a.scale, b.scale, y.scale))
        return tf.math.rint(single(scaled + zero)) - zero

    def reduce(self, sums: Operand, count: tf.Tensor, y: LiveGrid, *, is_mean: bool) -> Steps:
        unit = single(ratio(sums.grid.scale, count)) if is_mean else sums.grid.scale
        return _quantize(single(sums.steps) * unit, y)

    def average(self, means: Operand) -> Steps:
        return tf.math.rint(means.steps + tf.sign(means.codes()) * TIE_NUDGE)

    def bilinear(self, x: Operand, sizes: dict[int, int]) -> Steps:
        steps = x.steps
        for axis, size in sizes.items():
            steps = interpolate(
                steps, axis, (np.arange(size) + 0.5) * steps.shape[axis] / size - 0.5
            )
        return self.average(Operand(steps, x.grid))

    def softmax(self, x: Operand, y: LiveGrid, *, is_fixed: bool) -> Steps:
        # QLinearSoftmax has changed between releases, so the file has its own.
        return _quantize(softmax.in_whole_numbers(x), y)
