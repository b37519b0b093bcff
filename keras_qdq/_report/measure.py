"""Measures what quantization does to each tensor, and to the model's output."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import is_float
from keras_qdq._data import length_of
from keras_qdq._diagnosis.errors import Comparison, Noise
from keras_qdq._diagnosis.sensitivity import SAMPLES_APART, KnobHook, finite_or_zero
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._diagnosis.units import Unit
from keras_qdq._internals import keras_api
from keras_qdq._running import restoring, running_state, traced, watch
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import PLAIN, ActivationQuantizer, Pending, using_hook
from keras_qdq.layers._quantizer import Quantizer

_MOST_VALUES = 10**9
"""The most values that all passes may read. That takes seconds, as tracing an estimate does."""
_VALUES_PER_STEP = 3000
"""The fixed cost of one layer call, as an equivalent number of values."""
_PASSES_BESIDE_AN_ESTIMATE = 16
_FEWEST_MEASUREMENTS = 8  # That leaves an estimate with an error of about a quarter.


class NoiseTap(Tap):
    """A `Tap` that also measures the noise that each quantizer adds to its tensor."""

    def __init__(self, model: keras.Layer, has_one_batch: bool) -> None:
        self._noise: dict[FakeQuant, Noise] | None = None
        self._state = running_state(model)
        super().__init__(model, has_one_batch)

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        value = x.value()
        may_measure = self._noise is not None or not tf.executing_eagerly()
        if may_measure and not quantizer.sharing.headroom:  # Masked scores are meant to be clipped.
            add = functools.partial(self._add, quantizer)
            watch(add, value, quantizer.snap(value), quantizer.clips(value))
        return super().activation(quantizer, Pending(value), training)

    def _add(self, quantizer: FakeQuant, *arrays: np.ndarray) -> None:
        if self._noise is not None:
            self._noise.setdefault(quantizer, Noise()).add(*arrays)

    def noise(self, batches: list[Any]) -> dict[FakeQuant, Noise]:
        """Returns each quantizer's noise, measured while no earlier activation is rounded."""
        self._noise = {}
        with restoring(self._state), self.visiting(lambda quantizer, x: False):
            for batch in batches:
                self.infer(batch)
        measured, self._noise = self._noise, None
        return {quantizer: noise for quantizer, noise in measured.items() if noise.count}


class Ranking(NamedTuple):
    alone: dict[Unit, float]
    """The error in the model's output with each unit quantized alone."""
    estimated: set[Unit]
    together: float | None


def harms(model: keras.Layer, units: list[Unit], batches: list[Any], passes: int) -> Ranking:
    """Returns the output error that each unit causes alone.

    It measures the `passes` units that an estimate finds worst, and keeps the estimate for the
    rest. All passes run one traced function, in which the `enabled` variables choose what is
    rounded.
    """
    comparison = Comparison(model, batches, traced(model))
    alone = _estimated_harms(model, units, batches) if passes < len(units) else {}
    ranked = sorted(units, key=lambda unit: -alone.get(unit, 0))
    # A gradient that is zero or infinite, as at a step function or a pole, gives no estimate.
    estimated = {u for u in ranked[passes:] if 0 < alone[u] < math.inf or not u.quantizers()}
    alone |= {u: comparison.harm(u.quantizers()) for u in units if u not in estimated}
    return Ranking(alone, estimated, comparison.worst_error(comparison.rounded))


def affordable_passes(model: keras.Layer, units: int, batches: int, noise: Iterable[Noise]) -> int:
    """Returns one pass per unit, or only a few if all would take far longer than estimating."""
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    values = (weights + units * _VALUES_PER_STEP) * batches + sum(entry.count for entry in noise)
    is_affordable = values * (units - _PASSES_BESIDE_AN_ESTIMATE) <= _MOST_VALUES
    return units if is_affordable else _PASSES_BESIDE_AN_ESTIMATE


class _UnitKnobs(KnobHook):
    """In a model with rounding off, runs each layer call a second time with its rounding on."""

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
        with keras_api.Substituting([(q.enabled, 1.0) for q in quantizers]), using_hook(PLAIN):
            rounded = compute()

        def mix(y: Any, other: Any) -> Any:
            if not is_float(y):
                return y
            change = self.turned(knob, finite_or_zero(other - y))
            self.last = keras_api.carry_attributes(y, y + change)
            return self.last

        return keras.tree.map_structure(mix, exact, rounded)


def _estimated_harms(
    model: keras.Layer, units: list[Unit], batches: list[Any]
) -> dict[Unit, float]:
    """Estimates every unit's output error at once, to first order. Rounding must be off."""
    draw = tf.Variable(0)
    measure, powers = _UnitKnobs(units).traced_gradient(model, draw), []
    measurements = sum(min(length_of(batch), SAMPLES_APART) for batch in batches)
    for number in range(-(-_FEWEST_MEASUREMENTS // measurements)):
        draw.assign(number)
        with restoring(running_state(model)):
            powers += [np.square(measure(batch), dtype=np.float64).sum(axis=1) for batch in batches]
    harms = np.nan_to_num(np.sqrt(np.mean(powers, axis=0)), nan=np.inf)
    return dict(zip(units, map(float, harms), strict=True))
