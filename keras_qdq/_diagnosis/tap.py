"""One trace of a model, in which Python sees each activation and chooses what of it is rounded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._running import traced
from keras_qdq.layers._probe import ActivationQuantizer, Pending, Probe

Visitor = Callable[[Any, np.ndarray], np.ndarray | bool]
"""Gets a quantizer's input. Returns whether to round it, or which of its channels."""


class Tap(Probe):
    finds_ranges = True

    def __init__(self, model: keras.Layer) -> None:
        self._visitor: Visitor = lambda quantizer, x: True
        self.infer = traced(model, self)

    @contextlib.contextmanager
    def visiting(self, visitor: Visitor) -> Iterator[None]:
        previous, self._visitor = self._visitor, visitor
        try:
            yield
        finally:
            self._visitor = previous

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        value, visit = x.value(), lambda array: np.asarray(self._visitor(quantizer, array))
        chosen = tf.numpy_function(visit, [tf.cast(value, tf.float32)], tf.bool)
        return tf.ensure_shape(tf.where(chosen, quantizer.snap(value), value), value.shape)
