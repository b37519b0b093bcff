"""One call of a wrapped layer, with all that it needs as explicit inputs."""

import contextvars
import dataclasses
import itertools
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.rows import DOMAINS
from keras_qdq._internals import keras_api
from keras_qdq._targets.target import Target
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._links import Link
from keras_qdq.layers._plan import Placement, Plan, WeightSlot
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops._arithmetic import clip
from keras_qdq.ops._tables import points_of, tabulated

prepared_weights = contextvars.ContextVar[dict[Any, Any] | None]("prepared_weights", default=None)
"""Rounded weights that many inference batches share, keyed by link (if linear) or quantizer."""


def prepared(key: Any) -> Any:
    """Returns the prepared weights for `key`, or None outside `predict` and `evaluate`."""
    return (prepared_weights.get() or {}).get(key)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    path: str
    layer: keras.Operation
    plan: Plan
    placement: Placement
    link: Link
    weights: list[WeightQuantizer]
    outputs: list[ActivationQuantizer]
    target: Target | None = None

    def input_scale(self) -> tf.Tensor | None:
        """Returns the scale of the input's grid, if it is known. The scale is 0 while disabled."""
        source, saved = self.link.source, self.link.saved_scale
        if not self.outputs:
            return None
        if source is None and saved is not None:
            return tf.convert_to_tensor(self.outputs[0].enabled) * saved
        return source and source.scale()


class OperationStep(Step):
    """`layer(*args)` with rounded weights, for any layer that is not linear."""

    def slots(self) -> list[tuple[WeightQuantizer, WeightSlot]]:
        pairs = zip(self.weights, self.plan.weights, strict=True)
        return [(quantizer, weight.find_in(self.layer)) for quantizer, weight in pairs]

    def weights_to_round(self) -> list[tuple[WeightQuantizer, tf.Tensor]]:
        return [(quantizer, slot.value()) for quantizer, slot in self.slots()]

    def run(self, args: Any, kwargs: Any, rounded: list[tf.Tensor], training: bool) -> Any:
        """Runs the layer up to its output quantizers. `rounded` has a value for each weight."""
        if self.plan.row.clamp:  # The epilogue applies the clamp.
            return args[0]
        args = self._off_poles(args)
        if not rounded:
            outputs = self.layer(*args, **kwargs)
            if training and self.plan.row.function and (points := points_of(args[0])):
                # `outputs` only supplies the mask and the logits. Its values are never computed.
                looked_up = tabulated(self.layer.call, args[0], points)
                return keras_api.carry_attributes(outputs, looked_up)
            return self._break_ties(outputs) if self.plan.row.has_ties and not training else outputs
        pairs = zip(self.slots(), rounded, strict=True)
        substitutes = [entry for (_, slot), value in pairs for entry in slot.assignments(value)]
        with keras_api.Substituting(substitutes, collect_losses=True) as scope:
            outputs = self.layer(*args, **kwargs)
        for loss in scope.losses:
            self.layer.add_loss(loss)
        return outputs

    def function(self, x: tf.Tensor) -> tf.Tensor:
        """Applies the layer's elementwise function to `x`, in the precision of `x`."""
        return self.layer.call(*self._off_poles((x,)))

    def _off_poles(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keeps a value that was rounded to 0 from giving an infinite result or gradient."""
        if domain := DOMAINS.get(self.plan.row.function or ""):
            return (self._within(args[0], *domain),)
        if self.plan.row.is_steep_at_zero:
            return (tf.where(tf.equal(args[0], 0), tf.stop_gradient(args[0]), args[0]),)
        sources = {0: self.link.source} if self.plan.row.has_pole else self.link.divisors
        numbers = itertools.count()

        def guard(x: Any) -> Any:
            source = sources.get(next(numbers)) if isinstance(x, tf.Tensor) else None
            return x if source is None else keras_api.carry_attributes(x, source.off_zero(x))

        return keras.tree.map_structure(guard, args) if sources else args

    def _within(self, x: tf.Tensor, low: float, high: float) -> tf.Tensor:
        """Moves values that were rounded to the end of a domain, or beyond, back inside it."""
        if (scale := self.input_scale()) is None:
            return x
        margin = tf.cast(scale, x.dtype) * (0.25 if self.plan.row.has_pole else 0)
        inside = tf.stop_gradient(clip(x, low + margin, high - margin))
        return tf.where(((x <= low) | (x >= high)) & (scale > 0), inside, x)

    def _break_ties(self, mean: tf.Tensor) -> tf.Tensor:
        """Nudges each mean, so that one halfway between two grid points goes away from code 0."""
        if self.input_scale() is None:
            return mean
        scale, zero_point = (tf.cast(value, mean.dtype) for value in self.outputs[0].grid_in_use())
        nudge = 2.0**-10 if self.outputs[0].num_bits <= 8 else 2.0**-6  # Above float32's own error.
        return mean + tf.sign(mean + zero_point * scale) * (scale * nudge)
