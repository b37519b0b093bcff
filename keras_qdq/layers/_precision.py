"""Mixed precision in a model that has a target.

Half precision can't hold every point of a grid, so a device's integers follow only from float32.
Such a model therefore trains in half precision, and does everything else in float32.
"""

from typing import Any

import keras

from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable
from keras_qdq.layers import _enclosing


@serializable
class TrainingPolicy(keras.DTypePolicy):
    """A mixed policy that holds only in calls with `training=True`."""

    @property
    def compute_dtype(self) -> str:
        return super().compute_dtype if keras_api.is_in_training_call() else self.variable_dtype


def limit_mixed_precision(layers: list[Any], to_training: bool) -> None:
    """Gives each layer with a mixed policy a `TrainingPolicy`, or restores the usual policy."""
    for layer in layers:
        if (name := layer.dtype_policy.name).startswith("mixed_"):
            layer.dtype_policy = (TrainingPolicy if to_training else keras.DTypePolicy)(name)


# Keras loads any policy by its name alone, so a loaded model has to get these policies anew.


def limit_before(x: keras.KerasTensor) -> None:
    """Gives a `TrainingPolicy` to the plain Keras layers that lead to `x`.

    These layers run before any of ours, so they can't wait for `limit_if_targeted`.
    """
    pending = [x]
    while pending:
        call = keras_api.producer(pending.pop())
        if call and not hasattr(call.operation, "target_name"):
            limit_mixed_precision(keras_api.with_sublayers(call.operation), to_training=True)
            pending += [own for own in call.inputs if own.dtype in ("float16", "bfloat16")]


def limit_if_targeted(model: keras.Model) -> None:
    """Limits mixed precision to training, if a layer directly in `model` has a target.

    So the layers around a quantized model that is nested in `model` keep their policies.
    """
    own_layers = keras_api.sublayers(model, recursive=False)
    if any(getattr(layer, "target_name", None) for layer in own_layers):
        limit_mixed_precision(keras_api.with_sublayers(model), to_training=True)


_enclosing.on_new_model.append(limit_if_targeted)
