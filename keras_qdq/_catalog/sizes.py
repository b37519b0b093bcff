"""What a layer's code computes from sizes that are free: positions, causal masks, reshapes."""

import json
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog import recipes
from keras_qdq._catalog.parts import Primitive
from keras_qdq._catalog.registry import add_classes
from keras_qdq._catalog.rows import Range, Row
from keras_qdq._saving import serializable


class _Recorded(Primitive):
    """Runs a `recipe`, which is JSON, on its input and on the `others`."""

    fields: tuple[str, ...] = ("recipe", "shape", "result_type")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def call(self, inputs: tf.Tensor, others: Any = ()) -> tf.Tensor:
        y = recipes.run(json.loads(self.recipe), [inputs, *others])
        y.set_shape(self.shape)
        return y

    def compute_output_spec(self, inputs: Any, others: Any = ()) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, self.result_type)


@serializable
class FromSizes(_Recorded):
    """It reads only the sizes of its tensors."""

    @property
    def is_constant(self) -> bool:
        return all(step["op"] != "Operand" for step in json.loads(self.recipe))

    @property
    def is_exact(self) -> bool:
        """Whether every runtime gets the same values."""
        return self.is_constant or not keras.backend.is_float_dtype(self.result_type)

    def call(self, inputs: tf.Tensor, others: Any = ()) -> tf.Tensor:
        if not self.is_constant:
            return super().call(inputs, others)
        with tf.init_scope():  # So that no runtime works it out in an arithmetic of its own.
            return super().call(inputs)


@serializable
class ToSizes(_Recorded):
    """Reshapes, slices or repeats its input, by the sizes of the others."""


@serializable
class WithSizes(_Recorded):
    """Any other operation that has a free size among its settings."""


add_classes(Row(reads_sizes_only=True), FromSizes)
add_classes(Row(Range.OPERANDS, reads_first_only=True), ToSizes)
