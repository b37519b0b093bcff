"""What quantization does to each tensor, and to the model's output."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._diagnosis.errors import Comparison, Noise
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._diagnosis.units import Unit
from keras_qdq._running import restoring, running_state, traced, watch
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._probe import ActivationQuantizer, Pending


class NoiseTap(Tap):
    """Also measures what each quantizer does to its tensor."""

    def __init__(self, model: keras.Layer) -> None:
        self._noise: dict[FakeQuant, Noise] | None = None
        self._state = running_state(model)
        super().__init__(model)

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        value = x.value()
        if not quantizer.sharing.headroom:  # There, masked-out scores are meant to be clipped.
            add = functools.partial(self._add, quantizer)
            watch(add, value, quantizer.snap(value), quantizer.clips(value))
        return super().activation(quantizer, Pending(value), training)

    def _add(self, quantizer: FakeQuant, *arrays: np.ndarray) -> None:
        if self._noise is not None:
            self._noise.setdefault(quantizer, Noise()).add(*arrays)

    def noise(self, batches: list[Any]) -> dict[FakeQuant, Noise]:
        """For each quantizer, when no activation before it is rounded."""
        self._noise = {}
        with restoring(self._state), self.visiting(lambda quantizer, x: False):
            for batch in batches:
                self.infer(batch)
        measured, self._noise = self._noise, None
        return {quantizer: noise for quantizer, noise in measured.items() if noise.count}


def harms(
    model: keras.Layer, units: list[Unit], batches: list[Any]
) -> tuple[dict[Unit, float], float]:
    """The error in the model's output with each unit quantized alone, and with all together.

    All passes run one traced function, in which the `enabled` variables choose what is rounded.
    """
    with Comparison.of(model, batches, traced(model)) as comparison:
        alone = {unit: comparison.harm(unit.quantizers()) for unit in units}
        return alone, comparison.worst_error(comparison.rounded)
