"""One call of any wrapped layer that is not linear."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._targets.target import Target
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._links import Source
from keras_qdq.layers._plan import Plan
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.layers._weights import WeightSlot, call_with


@dataclasses.dataclass(frozen=True)
class OperationStep:
    """`layer(*args)` with rounded weights, up to the output quantizers."""

    key: Hashable
    """The same for every run of this call."""
    path: str
    layer: keras.Operation
    plan: Plan
    target: Target
    weights: list[tuple[WeightQuantizer, WeightSlot]]
    outputs: list[ActivationQuantizer]
    source: Source | None
    """That of the first operand."""
    divisors: dict[int, Source | None]
    input_scale: Callable[[], tf.Tensor | None]

    def run(self, args: Any, kwargs: Any, rounded: list[tf.Tensor], training: bool | None) -> Any:
        """`rounded` has a value for each of the weights."""
        if self.plan.row.clamp:  # The epilogue applies it.
            return args[0]
        args = self._off_poles(args)
        if rounded:
            values = [(slot, value) for (_, slot), value in zip(self.weights, rounded, strict=True)]
            return call_with(self.layer, values, args, kwargs)
        outputs = self.layer(*args, **kwargs)
        return self._break_ties(outputs) if self.plan.row.has_ties and not training else outputs

    def _off_poles(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keeps a value that was rounded to 0 from giving an infinite result or gradient."""
        if self.plan.row.is_steep_at_zero:
            return (tf.where(tf.equal(args[0], 0), tf.stop_gradient(args[0]), args[0]),)
        sources = {0: self.source} if self.plan.row.has_pole else self.divisors
        numbers = itertools.count()

        def guard(x: Any) -> Any:
            source = sources.get(next(numbers)) if isinstance(x, tf.Tensor) else None
            return x if source is None else keras_api.carry_attributes(x, source.off_zero(x))

        return keras.tree.map_structure(guard, args) if sources else args

    def _break_ties(self, mean: tf.Tensor) -> tf.Tensor:
        """Nudges each mean, so that one halfway between two grid points rounds as on the target."""
        if self.target.break_ties is None or self.input_scale() is None:
            return mean
        scale, zero_point = (tf.cast(value, mean.dtype) for value in self.outputs[0].grid_in_use())
        nudge = 2.0**-10 if self.outputs[0].num_bits <= 8 else 2.0**-6  # Above float32's own error.
        return mean + self.target.break_ties(mean, scale, zero_point) * (scale * nudge)
