"""Estimates the output error of each of many roundings from one backward pass.

Each rounding enters the model as `x + knob * (rounded - x)`. The gradient for a knob at 0 is the
first-order effect of that one rounding.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.rows import is_float
from keras_qdq._running import traced
from keras_qdq.layers._hook import LayerHook

SAMPLES_APART = 16
"""This many samples of a batch get separate knobs, and so give separate measurements."""


class KnobHook(LayerHook):
    """Holds the knobs, all at 0 to begin with."""

    def __init__(self, count: int) -> None:
        self.settings = tf.Variable(tf.zeros([count, SAMPLES_APART]))
        self.last: Any = None
        """The latest float tensor. It stands in for an output with no gradient, such as a class."""

    def turned(self, knob: int, change: tf.Tensor) -> tf.Tensor:
        """Returns `change`, with each sample multiplied by that sample's setting of the knob."""
        settings, change = self.settings[knob], tf.stop_gradient(change)
        if not change.shape.rank:
            return tf.cast(settings[0], change.dtype) * change
        settings = tf.gather(settings, tf.range(tf.shape(change)[0]) % SAMPLES_APART)
        shape = [-1] + [1] * (change.shape.rank - 1)
        result = tf.cast(tf.reshape(settings, shape), change.dtype) * change
        return tf.ensure_shape(result, change.shape)

    def traced_gradient(
        self, model: keras.Layer, draw: tf.Variable | int = 0
    ) -> Callable[[Any], tf.Tensor]:
        """Returns a function from a batch to the gradient for `settings`.

        The outputs are projected on random directions, which differ for each value of `draw`.
        """

        def gradient(outputs_of: Callable[[], Any]) -> tf.Tensor:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(self.settings)
                outputs = list(filter(is_float, keras.tree.flatten(outputs_of()))) or [self.last]
                projection = tf.add_n([_projected(y, draw) for y in outputs])
            return tape.gradient(projection, self.settings, unconnected_gradients="zero")

        return traced(model, self, around=gradient)


def finite_or_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), x, tf.zeros_like(x))


def _projected(y: tf.Tensor, draw: tf.Variable | int) -> tf.Tensor:
    """Projects `y` on a random direction, and divides by the norm of `y`.

    A change in the result then has, on average, the power of the relative change in `y`.
    """
    y = tf.cast(finite_or_zero(y), tf.float32)
    size = tf.stop_gradient(tf.norm(y))
    seed = [draw, tf.bitcast(size, tf.int32)]  # It differs between batches, but not between runs.
    direction = tf.random.stateless_normal(tf.shape(y), seed)
    return tf.math.divide_no_nan(tf.reduce_sum(y * direction), size)
