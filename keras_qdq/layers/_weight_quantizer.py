"""The quantizer of a weight."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._formats import Grid, QuantizedTensor
from keras_qdq._internals import tf_api
from keras_qdq._schemes import spec_format
from keras_qdq.layers._plan import WeightPlan
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.ops import _layer_ops as ops


class WeightQuantizer(tf_api.GrowsOnRestore, Quantizer):
    """Rounds a weight to a learned range, to a held one, or else to the one that it has right now.

    The gradient passes straight through, except where a stored range clips the weight. A learned
    range gets the gradient of LSQ (Esser et al., 2020).
    """

    def __init__(self, plan: WeightPlan, shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(spec_format(plan.spec, plan.axis), plan.spec.learn_range, **kwargs)
        self._bounds_shape = (2, *self.format.scale_shape(shape))
        if self.learn_range or plan.stores_range:
            self.add_bounds(self._bounds_shape)
        self.built = True

    @property
    def stores_range(self) -> bool:
        return hasattr(self, "bounds")

    def apply(self, weight: tf.Tensor, training: bool | None = False) -> ops.Quantization:
        """The weight on its grid, and that grid."""
        if not self.stores_range:
            blank = tf.constant(0.0, shape=self._bounds_shape)
            return self._quantize(weight, blank, enabled=self.enabled, gradient="identity")
        gradient = "learned" if self.learn_range else "mask"
        result = self._quantize(
            weight, self.learned_bounds(), enabled=self.enabled, gradient=gradient
        )
        if self.learn_range and training and self.trainable:
            # A channel's range starts from its first nonzero weights.
            starts = ops.is_blank(self.bounds) & (self.live > 0)
            self.bounds.assign(tf.where(starts, result.bounds, self.bounds))
        return result

    def deployed(self, weight: tf.Tensor) -> QuantizedTensor[Grid]:
        """The integers behind `apply(weight).y`."""
        _, _, scale, zero_point = self.apply(weight)
        return Grid.of(self.format, scale, zero_point).quantize(weight)

    def hold(self, bounds: Any) -> None:
        """Keeps the scales of `bounds` however the weight changes. Blank channels still follow it.

        The first call adds a variable, which functions that are traced already do not read.
        """
        self.grow("bounds")
        self.bounds.assign(bounds)
        self.freeze()

    def release(self) -> None:
        """Undoes `hold`, unless the range is a learned one."""
        if self.stores_range and not self.learn_range:
            self.bounds.assign(tf.zeros(self._bounds_shape))

    def grow(self, name: str) -> None:
        if name == "bounds" and not self.stores_range:
            self.add_bounds(self._bounds_shape)

    def fit_range(self, weight: tf.Tensor) -> None:
        """Releases a held range. A learned one starts afresh, at the least squared error."""
        if not self.learn_range:
            return self.release()
        widest = ops.finite_bounds(weight, self.axis)
        ratios = np.geomspace(1.0, 0.15, 24, dtype=np.float32)
        axes = self.format.shared_axes(len(weight.shape))
        errors = [
            tf.reduce_sum(tf.square(self._quantize(weight, widest * ratio).y - weight), axes)
            for ratio in ratios
        ]
        self.bounds.assign(widest * ratios[np.argmin(errors, axis=0)])

    def _quantize(self, weight: tf.Tensor, bounds: tf.Tensor, **options: Any) -> ops.Quantization:
        # While observing, blank bounds give way to the tensor's own.
        element = self.format.element
        return ops.quantize(weight, bounds, element, axis=self.axis, observe=1.0, **options)

    def load_own_variables(self, store: Any) -> None:
        """The saved range may be held where this one is not, or the other way round."""
        arrays = {key: store[key] for key in list(store.keys())}
        if not self.learn_range and len(arrays) == 3:  # The two flags, and bounds.
            self.grow("bounds")
        elif not self.learn_range and self.stores_range:
            arrays["2"] = np.zeros(self._bounds_shape, np.float32)
        super().load_own_variables(arrays)
