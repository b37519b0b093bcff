"""The quantizer of a weight."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._schemes import QuantSpec, spec_format
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.ops import _layer_ops as ops


class WeightQuantizer(Quantizer):
    """Rounds a weight to the range that it has right now, or to a learned one."""

    def __init__(self, spec: QuantSpec, shape: tuple[int, ...], axis: int | None, **kwargs: Any):
        axis = axis if spec.per_channel else None
        super().__init__(spec_format(spec), axis, spec.learn_range, **kwargs)
        self._bounds_shape = (2,) if axis is None else (2, shape[axis])
        if spec.learn_range:
            self.add_bounds(self._bounds_shape)
        self.built = True

    def apply(self, weight: tf.Tensor, training: bool | None = False) -> ops.Quantization:
        """The weight on its grid, and that grid."""
        if not self.learn_range:
            return self._quantize(weight, self._blank(), enabled=self.enabled, gradient="identity")
        result = self._quantize(
            weight, self.learned_bounds(), enabled=self.enabled, gradient="learned"
        )
        if training and self.trainable:
            # A channel's range starts from its first nonzero weights.
            starts = ops.is_blank(self.bounds) & (self.live > 0)
            self.bounds.assign(tf.where(starts, result.bounds, self.bounds))
        return result

    def fit_range(self, weight: tf.Tensor) -> None:
        """Starts a learned range at the clipping point with the least squared error."""
        if not self.learn_range:
            return
        widest = ops.finite_bounds(weight, self.axis)
        ratios = np.geomspace(1.0, 0.15, 24, dtype=np.float32)
        others = [a for a in range(len(weight.shape)) if a != self._positive_axis(weight)]
        errors = [
            tf.reduce_sum(tf.square(self._quantize(weight, widest * ratio).y - weight), others)
            for ratio in ratios
        ]
        self.bounds.assign(widest * ratios[np.argmin(errors, axis=0)])

    def _positive_axis(self, weight: tf.Tensor) -> int | None:
        return None if self.axis is None else self.axis % len(weight.shape)

    def _blank(self) -> tf.Tensor:
        return tf.constant(0.0, shape=self._bounds_shape)

    def _quantize(self, weight: tf.Tensor, bounds: tf.Tensor, **options: Any) -> ops.Quantization:
        # While observing, blank bounds give way to the tensor's own.
        return ops.quantize(weight, bounds, self.format, axis=self.axis, observe=1.0, **options)
