"""The kernels of LiteRT that round differently on a 64-bit ARM CPU than on x86.

A path that starts with `src/` is in XNNPACK, and any other starts at `tflite/kernels/`.
"""

import tensorflow as tf

from keras_qdq._targets.floats import ratio32, round_to_float32
from keras_qdq._targets.kernels import Operand, Steps
from keras_qdq._targets.litert.kernels.activations import exps_by_table
from keras_qdq._targets.litert.kernels.fixed_point import QuantizedMultiplier
from keras_qdq._targets.litert.kernels.xnnpack import XnnpackKernels
from keras_qdq.ops._instructions import round_away, round_up
from keras_qdq.ops._rescaling import Multiplier


def _softmax_by_16_bit_table(x: Operand, bits: int) -> Steps:
    """Follows `SoftmaxInt8LUT` in `internal/optimized/optimized_ops.h`, at a scale of `2^-bits`.

    Only builds by clang have this kernel, which includes the builds for Android, iOS and PyPI. It
    writes only 8 bits. Its ties go up in the vector loop, and away from zero in the remaining
    elements. No value is negative, so the two roundings agree.
    """
    if bits > 8:
        return XnnpackKernels.narrow_softmax(x, bits)

    def exp_of(distance: Steps) -> tf.Tensor:
        exp = round_to_float32(tf.exp(round_to_float32(-distance * x.grid.scale)))
        return round_up(round_to_float32(exp * 65535))

    exps = exps_by_table(x, exp_of)
    total = round_to_float32(tf.reduce_sum(exps, -1, keepdims=True))
    fraction, power = QuantizedMultiplier.of(ratio32(2**bits, total))
    return round_away(round_up(exps * fraction) * power)  # The product has only 40 bits.


class XnnpackNeonKernels(XnnpackKernels):
    narrow_softmax = staticmethod(_softmax_by_16_bit_table)

    def _ruy_multiplier(self, real: tf.Tensor) -> Multiplier:
        """Follows `MultiplyByQuantizedMultiplier` in ruy's `apply_multiplier.cc`."""
        fraction, power = QuantizedMultiplier.of(real)
        return Multiplier("twice_up", fraction * power)

    def _product_multiplier(self, factor: tf.Tensor) -> Multiplier:
        """Follows the rndnu kernels in `src/qs8-vmul/`, which round once, with ties up."""
        return Multiplier("twice_up", factor)

    def _multiply_add(self, a: tf.Tensor, b: tf.Tensor, c: tf.Tensor) -> tf.Tensor:
        """Returns `a * b + c` rounded once, since clang and GCC use ARM64's fused multiply-add."""
        return round_to_float32(a * b + c)
