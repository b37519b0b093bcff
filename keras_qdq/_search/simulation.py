"""Simulates any mix of schemes in one trace of the widest model.

Each tensor becomes `x + knob * (narrow(x) - x)`, where `narrow` is the quantizer that the model of
a narrower rung has in that place. Setting each knob to 0 or 1 gives a mix. The gradient for a knob
at 0 is the first-order effect of that one rounding, while everything else is wide. So one backward
pass measures all roundings. It also reveals errors that hide each other in the narrow model, where
widening any single tensor gains nothing.
"""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.rows import is_float
from keras_qdq._diagnosis.sensitivity import SAMPLES_APART, KnobHook
from keras_qdq._internals import keras_api
from keras_qdq._running import restoring, running_state, traced
from keras_qdq._search.trials import Member, Rung, members_of
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._hook import Pending
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._plan import WeightSlot
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._weight_quantizer import WeightQuantizer


class Knob(NamedTuple):
    """The switch for one narrower rounding. It is on if the layer at `path` is on `rung`."""

    path: str
    rung: int
    source: str | None = None
    """For an operand, the layer that produces it. The knob is off if that layer has rounded it."""


class Simulation(KnobHook):
    def __init__(self, rungs: list[Rung]) -> None:
        self.knobs: list[Knob] = []
        self._model = rungs[-1].model
        self._options: dict[Hashable, list[tuple[int, Any]]] = collections.defaultdict(list)
        wide = members_of(self._model)
        for number, rung in enumerate(rungs[:-1]):
            narrow = members_of(rung.model)
            makers = {q: m.path for m in narrow.values() for q in _output_quantizers(m)}
            for key in (key for key in wide if key in narrow):
                self._pair(wide[key].layer, narrow[key].layer, Knob(wide[key].path, number), makers)
        super().__init__(len(self.knobs))
        self.infer = traced(self._model, self)

    def set(self, are_on: np.ndarray) -> None:
        self.settings.assign(are_on.astype(np.float32)[:, None].repeat(SAMPLES_APART, axis=1))

    def harms(self, batches: list[Any]) -> np.ndarray:
        """Estimates, for each knob, the squared relative output error that it alone causes."""
        if not self.knobs:
            return np.zeros(0)
        self.set(np.zeros(len(self.knobs)))
        measure = self.traced_gradient(self._model)
        with restoring(running_state(self._model)):
            gradients = np.nan_to_num([measure(batch) for batch in batches], nan=1.0)
        return np.square(gradients, dtype=np.float64).sum(axis=2).mean(axis=0)

    def run(self, step: Any, args: Any, kwargs: Any, training: bool) -> Any:
        flat = keras.tree.flatten(args)
        for n, x in enumerate(flat):
            if options := self._options.get((step.link, n)):
                flat[n] = keras_api.carry_attributes(x, self._mixed(x, options))
        outputs = super().run(step, keras.tree.pack_sequence_as(args, flat), kwargs, training)
        self.last = next(filter(is_float, keras.tree.flatten(outputs)), self.last)
        return outputs

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        return self._mixed(super().activation(quantizer, x, training), self._options[quantizer])

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        y = super().linear(step, x, training)
        for knob, change in self._options[step.weights[0]] if step.weights else ():
            y = y._replace(x=y.x + self.turned(knob, step.multiply(x, change)))
        return y

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        weight = super().weight(quantizer, slot, training)
        for knob, change in self._options[quantizer]:
            weight += tf.cast(self.settings[knob, 0], weight.dtype) * change
        return weight

    def _mixed(self, x: tf.Tensor, options: list[tuple[int, Any]]) -> tf.Tensor:
        for knob, narrow in options:
            x += self.turned(knob, narrow.snap(x) - x)
        return x

    def _pair(self, wide: Any, narrow: Any, knob: Knob, makers: dict[Any, str]) -> None:
        if not isinstance(wide, Quantized):
            return self._pair_quantizers(wide, wide, narrow, knob)
        for own, other in zip(wide.output_quantizers, narrow.output_quantizers, strict=False):
            self._pair_quantizers(own, own, other, knob)
        for link, other_link in zip(wide.links, narrow.links, strict=False):
            for n in link.sources.keys() & other_link.sources.keys():
                ours = getattr(link.sources[n], "quantizer", None)
                theirs = getattr(other_link.sources[n], "quantizer", None)
                if ours and (maker := makers.get(theirs, knob.path)) != knob.path:
                    self._pair_quantizers((link, n), ours, theirs, knob._replace(source=maker))
        pairs = zip(_rounded_weights(wide), _rounded_weights(narrow), strict=False)
        for (quantizer, own), (other_quantizer, other) in pairs:
            if quantizer.format != other_quantizer.format and own.shape == other.shape:
                self._add(quantizer, other - own, knob)

    def _pair_quantizers(self, place: Hashable, wide: Any, narrow: Any, knob: Knob) -> None:
        if narrow.num_bits < wide.num_bits:
            self._add(place, narrow, knob)

    def _add(self, place: Hashable, narrow: Any, knob: Knob) -> None:
        self._options[place].append((len(self.knobs), narrow))
        self.knobs.append(knob)


def _output_quantizers(member: Member) -> list[ActivationQuantizer]:
    return getattr(member.layer, "output_quantizers", [member.layer])


def _rounded_weights(wrapper: Quantized) -> list[tuple[WeightQuantizer, tf.Tensor]]:
    if isinstance(step := wrapper.step(), LinearStep):
        return [(quantizer, step.folded().rounded_kernel()) for quantizer in step.weights]
    return [(quantizer, quantizer.apply(weight).y) for quantizer, weight in step.weights_to_round()]
