"""What lies between a product and its output quantizer, and runs in the quantizer's pass."""

from typing import NamedTuple

import tensorflow as tf

from keras_qdq._formats.formats import IntType
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._types import NO_CLAMP, Clamp

_ANY_TYPE = IntType(0, 1, symmetric=True)


class Epilogue(NamedTuple):
    """`clip(x * gain + offset, *clamp)`: a bias or a batch norm, and then a ReLU."""

    affine: ops.Affine | None = None
    clamp: Clamp = NO_CLAMP

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """With no rounding."""
        if self.affine is None and self.clamp == NO_CLAMP:
            return x
        return ops.quantize(x, tf.zeros(2), _ANY_TYPE, enabled=0.0, **self._asdict()).y
