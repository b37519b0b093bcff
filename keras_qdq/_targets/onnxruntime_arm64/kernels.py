"""The kernels of ONNX Runtime that round differently on a 64-bit ARM CPU than on x86.

Paths start at `onnxruntime/core/`.
"""

from typing import Any

import tensorflow as tf

from keras_qdq._targets.floats import ratio, ratio32, round_to_float32
from keras_qdq._targets.kernels import LiveGrid, Operand, Steps
from keras_qdq._targets.onnxruntime.kernels import UNSIGNED_OFFSET, MlasKernels
from keras_qdq.ops._instructions import binade, round_away


class MlasNeonKernels(MlasKernels):
    def add(self, a: Operand, b: Operand, y: LiveGrid, **attrs: Any) -> Steps:
        """Follows the NEON `MlasQLinearAddKernelHelper` in `mlas/lib/qladd.cpp`.

        It adds in fixed point if the ratios of the scales allow that, and else in float32.
        """
        if y.is_wide:
            return super().add(a, b, y, **attrs)
        factors = [ratio32(x.grid.scale, y.scale) for x in (a, b)]
        least, greatest = tf.minimum(*factors), tf.maximum(*factors)
        unit = binade(greatest) * 2.0**-21
        first, second = (tf.math.rint(ratio(factor, unit)) for factor in factors)
        fits = (least >= 2.0**-14) & (greatest >= 2.0**-10) & (greatest < 256)
        fits &= tf.maximum(first, second) < 2**22
        in_fixed_point = round_away((a.steps * first + b.steps * second) * unit)
        zero = y.zero_point + UNSIGNED_OFFSET
        # GCC, which has built the wheels for Linux, fuses the first product into the sum.
        in_float = ratio32(round_to_float32(a.steps * a.grid.scale + b.real()), y.scale)
        return tf.where(
            fits, in_fixed_point, tf.math.rint(round_to_float32(in_float + zero)) - zero
        )
