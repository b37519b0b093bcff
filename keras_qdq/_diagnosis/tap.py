"""Runs a model so that Python sees each activation, and chooses which of its values to round."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.softmax import MASKED_OUT
from keras_qdq._data import length_of
from keras_qdq._running import traced, untraced
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._hook import ActivationQuantizer, LayerHook, Pending
from keras_qdq.layers._recurrence import Recurrence

_EAGER_PASSES = 8
"""Tracing a model takes about as long as this many eager passes."""

Visitor = Callable[[Any, np.ndarray], np.ndarray | bool]
"""Gets a quantizer and its input. Returns whether to round the input, or which channels."""


class Tap(LayerHook):
    finds_ranges = True

    def __init__(self, model: keras.Layer, has_one_batch: bool = False) -> None:
        """With `has_one_batch`, the first passes run eagerly for speed, unless there is a loop."""
        self._visitor: Visitor = lambda quantizer, x: True
        self._raises_masks = False
        has_loop = layers_of(model, Recurrence) or layers_of(model, keras.layers.RNN)
        self._eager_passes = _EAGER_PASSES if has_one_batch and not has_loop else 0
        self._run_eagerly = untraced(model, self)
        self._traced = functools.cache(functools.partial(traced, model, self))
        self.values_per_sample = 0
        """How many activations a sample of the last batch had."""
        self._values = 0

    def infer(self, batch: Any) -> Any:
        self._eager_passes, self._values = self._eager_passes - 1, 0
        outputs = self._run_eagerly(batch) if self._eager_passes >= 0 else self._traced()(batch)
        self.values_per_sample = self._values // max(length_of(batch), 1)
        return outputs

    @contextlib.contextmanager
    def visiting(self, visitor: Visitor, raises_masks: bool = False) -> Iterator[None]:
        """Calls `visitor` for each activation inside the context.

        With `raises_masks`, a masked score is passed on as the value that rounding would give it.
        Its -1e9 would otherwise enter later ranges, such as that of a `log_softmax`.
        """
        previous = self._visitor, self._raises_masks
        self._visitor, self._raises_masks = visitor, raises_masks
        try:
            yield
        finally:
            self._visitor, self._raises_masks = previous

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        def visit(array: np.ndarray) -> np.ndarray:
            self._values += array.size
            return np.asarray(self._visitor(quantizer, array))

        wide, is_eager = tf.cast(value := x.value(), tf.float32), tf.executing_eagerly()
        chosen = visit(np.asarray(wide)) if is_eager else tf.numpy_function(visit, [wide], tf.bool)
        if headroom := quantizer.sharing.headroom:
            floor = tf.numpy_function(self._lowest_score, [wide], tf.float32) - headroom
            value = tf.maximum(value, tf.cast(tf.reshape(floor, []), value.dtype))
        if is_eager and not chosen.ndim:
            return quantizer.snap(value) if chosen else value
        return tf.ensure_shape(tf.where(chosen, quantizer.snap(value), value), value.shape)

    def _lowest_score(self, x: np.ndarray) -> np.float32:
        if not self._raises_masks:
            return np.float32(-np.inf)
        return np.float32(x.min(initial=0, where=x > min(x.min(initial=0), MASKED_OUT)))
