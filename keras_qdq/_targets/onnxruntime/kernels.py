"""ONNX Runtime's integer kernels on an x86 CPU with AVX2. Paths start at `onnxruntime/core/`."""

from typing import Any

import tensorflow as tf

from keras_qdq._targets.floats import product_ratio, ratio32, round_to_float32
from keras_qdq._targets.kernels import Kernels, LiveGrid, Operand, Steps, Weights
from keras_qdq.ops._rescaling import Multiplier, rescale

UNSIGNED_OFFSET = 128
"""The file stores 8-bit codes as uint8, and some kernels round with that zero point inside."""


def _quantize_linear(real: tf.Tensor, y: LiveGrid) -> Steps:
    """Follows `MlasQuantizeLinear` in `mlas/lib/quantize.cpp`."""
    return tf.math.rint(ratio32(round_to_float32(real), y.scale))


class MlasKernels(Kernels):
    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        """Follows `MlasRequantizeOutput` in `mlas/lib/quantize.cpp`."""
        return Multiplier("float", product_ratio(x.scale, weights.scale, y.scale))

    def einsum(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        """Follows QLinearMatMul, which rescales as a linear layer does."""
        multiplier = Multiplier("float", product_ratio(a.grid.scale, b.grid.scale, y.scale))
        return rescale(a.steps * b.steps, multiplier)

    def quantize(self, x: Operand, y: LiveGrid) -> Steps:
        return _quantize_linear(x.real(), y)

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        """Subtracts in float and quantizes, since the runtime has no integer kernel for this."""
        return _quantize_linear(a.real() - b.real(), y)

    def add(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        """Follows `MlasQLinearAddKernelAvx2Helper` in `mlas/lib/intrinsics/avx2/qladd_avx2.cpp`."""
        if y.is_wide:
            return _quantize_linear(a.real() + b.real(), y)
        first, second = (ratio32(x.grid.scale, y.scale) for x in (a, b))
        zero_a, zero_b, zero_y = (g.zero_point + UNSIGNED_OFFSET for g in (a.grid, b.grid, y))
        zeros = round_to_float32(first * zero_a + round_to_float32(second * zero_b))
        partial = round_to_float32((b.steps + zero_b) * second + round_to_float32(zero_y - zeros))
        return tf.math.rint(round_to_float32((a.steps + zero_a) * first + partial)) - zero_y

    def multiply(self, a: Operand, b: Operand, y: LiveGrid, **_: Any) -> Steps:
        """Follows `MlasQLinearMulKernel` in `mlas/lib/qlmul.cpp`."""
        zero = y.zero_point + UNSIGNED_OFFSET
        factor = product_ratio(a.grid.scale, b.grid.scale, y.scale)
        scaled = round_to_float32(a.steps * b.steps * factor)
        return tf.math.rint(round_to_float32(scaled + zero)) - zero
