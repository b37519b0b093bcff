"""The harm of all layers at once, to first order."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import is_float
from keras_qdq._diagnosis.sensitivity import SAMPLES_APART, KnobProbe, finite_or_zero
from keras_qdq._diagnosis.units import Unit
from keras_qdq._internals import keras_api
from keras_qdq._running import restoring, running_state
from keras_qdq.layers._probe import PLAIN, ActivationQuantizer, Pending, probing
from keras_qdq.layers._quantizer import Quantizer

_FEWEST_MEASUREMENTS = 8  # That leaves an error of about a quarter.


class _UnitKnobs(KnobProbe):
    """In a model with rounding off, runs each step a second time with its own rounding on."""

    def __init__(self, units: list[Unit]) -> None:
        super().__init__(len(units))
        self._rows = {q: n for n, unit in enumerate(units) for q in unit.quantizers()}

    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        if not (quantizers := [*step.weights, *step.outputs]):
            return super().run(step, args, kwargs, training)
        return self._both_ways(quantizers, lambda: PLAIN.run(step, args, kwargs, training))

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        return self._both_ways([quantizer], lambda: quantizer.apply(x, training))

    def _both_ways(self, quantizers: list[Quantizer], compute: Callable[[], Any]) -> Any:
        exact, knob = compute(), self._rows[quantizers[0]]
        with keras_api.Substituting([(q.enabled, 1.0) for q in quantizers]), probing(PLAIN):
            rounded = compute()

        def mix(y: Any, other: Any) -> Any:
            if not is_float(y):
                return y
            change = self.turned(knob, finite_or_zero(other - y))
            self.last = keras_api.carry_attributes(y, y + change)
            return self.last

        return keras.tree.map_structure(mix, exact, rounded)


def estimated_harms(model: keras.Layer, units: list[Unit], batches: list[Any]) -> dict[Unit, float]:
    """The model's rounding must be off."""
    draw = tf.Variable(0)
    measure, powers = _UnitKnobs(units).traced_gradient(model, draw), []
    measurements = sum(min(len(keras.tree.flatten(batch)[0]), SAMPLES_APART) for batch in batches)
    for number in range(-(-_FEWEST_MEASUREMENTS // measurements)):
        draw.assign(number)
        with restoring(running_state(model)):
            powers += [np.square(measure(batch), dtype=np.float64).sum(axis=1) for batch in batches]
    harms = np.nan_to_num(np.sqrt(np.mean(powers, axis=0)), nan=np.inf)
    return dict(zip(units, map(float, harms), strict=True))
