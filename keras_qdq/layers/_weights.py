"""Finding the weights that a plan names, and calling a layer with them rounded."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq.layers._plan import WeightPlan


class WeightSlot(NamedTuple):
    """Where a layer reads a weight."""

    variable: keras.Variable
    lora: keras.Layer | None = None
    """The embedding whose LoRA factors are added to it before it is rounded."""

    def value(self) -> tf.Tensor:
        if self.lora is None:
            return tf.convert_to_tensor(self.variable)
        return tf.cast(self.lora.embeddings, self.variable.dtype)

    def assignments(self, value: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """What to put in which variable, for the layer to compute with `value`."""
        factors = keras_api.lora_weights(self.lora)[2:]
        return [(self.variable, value), *((b, tf.zeros(b.shape, b.dtype)) for b in factors)]


def parts_of(layer: keras.Operation) -> list[keras.Layer]:
    """The layer, and then those inside it."""
    return [layer, *keras_api.sublayers(layer)] if isinstance(layer, keras.Layer) else []


def find_slot(layer: keras.Layer, plan: WeightPlan) -> WeightSlot:
    part = parts_of(layer)[plan.part] if plan.part else layer
    if isinstance(plan.key, int):
        return WeightSlot(keras_api.own_weights(part)[plan.key])
    if plan.key == "embeddings" and (lora := keras_api.lora_weights(part)):
        return WeightSlot(lora[0], part)
    if not isinstance(weight := getattr(part, plan.key, None), keras.Variable):
        raise ValueError(
            f"Layer {part.name!r} is registered with the weight {plan.key!r}, but that attribute "
            "is not a Keras variable. Correct the name in `register_layer`."
        )
    return WeightSlot(weight)


def call_with(
    layer: keras.Layer, values: list[tuple[WeightSlot, tf.Tensor]], args: Any, kwargs: Any
) -> Any:
    """Calls `layer` as usual, except that it reads `values` in place of those weights."""
    substitutes = [entry for slot, value in values for entry in slot.assignments(value)]
    with keras_api.Substituting(substitutes, collect_losses=True) as scope:
        outputs = layer(*args, **kwargs)
    for loss in scope.losses:
        layer.add_loss(loss)
    return outputs
