"""One trace of a model, in which Python sees each activation and chooses what of it is rounded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.softmax import MASKED_OUT
from keras_qdq._running import traced
from keras_qdq.layers._probe import ActivationQuantizer, Pending, Probe

Visitor = Callable[[Any, np.ndarray], np.ndarray | bool]
"""Gets a quantizer's input. Returns whether to round it, or which of its channels."""


class Tap(Probe):
    finds_ranges = True

    def __init__(self, model: keras.Layer) -> None:
        self._visitor: Visitor = lambda quantizer, x: True
        self._raises_masks = False
        self.infer = traced(model, self)

    @contextlib.contextmanager
    def visiting(self, visitor: Visitor, raises_masks: bool = False) -> Iterator[None]:
        """With `raises_masks`, a masked score goes on as the value that rounding would give it.

        Its -1e9 would otherwise enter the ranges behind it, such as that of a `log_softmax`.
        """
        previous = self._visitor, self._raises_masks
        self._visitor, self._raises_masks = visitor, raises_masks
        try:
            yield
        finally:
            self._visitor, self._raises_masks = previous

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        value, visit = x.value(), lambda array: np.asarray(self._visitor(quantizer, array))
        chosen = tf.numpy_function(visit, [wide := tf.cast(value, tf.float32)], tf.bool)
        if headroom := quantizer.sharing.headroom:
            floor = tf.numpy_function(self._lowest_score, [wide], tf.float32) - headroom
            value = tf.maximum(value, tf.cast(tf.reshape(floor, []), value.dtype))
        return tf.ensure_shape(tf.where(chosen, quantizer.snap(value), value), value.shape)

    def _lowest_score(self, x: np.ndarray) -> np.float32:
        if not self._raises_masks:
            return np.float32(-np.inf)
        return np.float32(x.min(initial=0, where=x > min(x.min(initial=0), MASKED_OUT)))
