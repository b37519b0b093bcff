"""The harm of all layers at once, to first order."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import is_float
from keras_qdq._diagnosis.sensitivity import SAMPLES_APART, projected, turned
from keras_qdq._diagnosis.units import Unit
from keras_qdq._internals import keras_api
from keras_qdq._running import restoring, running_state, traced
from keras_qdq.layers._probe import PLAIN, ActivationQuantizer, Pending, Probe, probing
from keras_qdq.layers._quantizer import Quantizer

_FEWEST_MEASUREMENTS = 8  # That leaves an error of about a quarter.


class _Knobs(Probe):
    """In a model with rounding off, runs each step a second time with its own rounding on."""

    def __init__(self, units: list[Unit]) -> None:
        self._rows = {q: n for n, unit in enumerate(units) for q in unit.quantizers()}
        self.settings = tf.Variable(tf.zeros([len(units), SAMPLES_APART]))
        self.last: Any = None

    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        if not (quantizers := [*step.weights, *step.outputs]):
            return super().run(step, args, kwargs, training)
        return self._both_ways(quantizers, lambda: PLAIN.run(step, args, kwargs, training))

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        return self._both_ways([quantizer], lambda: quantizer.apply(x, training))

    def _both_ways(self, quantizers: list[Quantizer], compute: Callable[[], Any]) -> Any:
        exact, knobs = compute(), self.settings[self._rows[quantizers[0]]]
        with keras_api.Substituting([(q.enabled, 1.0) for q in quantizers]), probing(PLAIN):
            rounded = compute()

        def mix(y: Any, other: Any) -> Any:
            if not is_float(y):
                return y
            self.last = keras_api.carry_attributes(y, y + turned(knobs, _finite(other - y)))
            return self.last

        return keras.tree.map_structure(mix, exact, rounded)


def _finite(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), x, tf.zeros_like(x))


def estimated_harms(model: keras.Layer, units: list[Unit], batches: list[Any]) -> dict[Unit, float]:
    """The model's rounding must be off."""
    probe, draw = _Knobs(units), tf.Variable(0)

    def gradient(outputs_of: Callable[[], Any]) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(probe.settings)
            # A class has no gradient, and the scores behind it stand in.
            outputs = list(filter(is_float, keras.tree.flatten(outputs_of()))) or [probe.last]
            projection = tf.add_n([projected(y, draw) for y in outputs])
        return tape.gradient(projection, probe.settings, unconnected_gradients="zero")

    measure, powers = traced(model, probe, around=gradient), []
    measurements = sum(min(len(keras.tree.flatten(batch)[0]), SAMPLES_APART) for batch in batches)
    for number in range(-(-_FEWEST_MEASUREMENTS // measurements)):
        draw.assign(number)
        with restoring(running_state(model)):
            powers += [np.square(measure(batch), dtype=np.float64).sum(axis=1) for batch in batches]
    harms = np.nan_to_num(np.sqrt(np.mean(powers, axis=0)), nan=np.inf)
    return dict(zip(units, map(float, harms), strict=True))
