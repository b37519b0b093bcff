"""Layers whose output is made of a weight's values: embeddings, and weights as operands."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.parts import Holder, Primitive
from keras_qdq._catalog.registry import MICROCONTROLLER_CALLS, add_classes, add_layers
from keras_qdq._catalog.rows import Range, Row
from keras_qdq._internals import keras_api
from keras_qdq._saving import BaseLayer, serializable


@serializable
class Weight(Holder):
    """Returns a weight or a constant. Its input only ties it into the graph."""

    fields = ("shape", "learns")

    def build(self, input_shape: Any) -> None:
        self.value = self.hold("value", initializer="zeros", trainable=self.learns)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.convert_to_tensor(self.value)

    def compute_output_shape(self, input_shape: Any) -> tuple[int, ...]:
        return tuple(self.shape)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape, self.compute_dtype)


@dataclasses.dataclass
class _Tie:
    """Keeps a variable where Keras does not track it, so that it is saved once."""

    variable: keras.Variable


@serializable
class TiedWeight(Primitive):
    """Returns weight number `index` of the layer whose output it is called on."""

    fields = ("index",)

    def tie(self, anchor: keras.KerasTensor) -> None:
        call = keras_api.producer(anchor)
        assert call is not None
        owner = call.operation.layer if isinstance(call.operation, BaseLayer) else call.operation
        self._tie = _Tie(owner.weights[self.index])

    @property
    def variable(self) -> keras.Variable:
        return self._tie.variable

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.variable, self.compute_dtype)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.variable.shape, self.compute_dtype)


def _look_up(layer: keras.layers.Embedding, _: Any, ids: tf.Tensor) -> tf.Tensor:
    """Keras's own counts negative ids from the end, with ops that a microcontroller lacks."""
    return tf.gather(tf.convert_to_tensor(layer.embeddings), tf.cast(ids, tf.int32))


MICROCONTROLLER_CALLS[keras.layers.Embedding] = _look_up
add_layers(Row(Range.WEIGHT, weights={"embeddings": 0}, reads_ids=True), "Embedding")
add_classes(Row(Range.WEIGHT, weights={"value": -1}, is_operand=True), Weight)
add_classes(Row(Range.WEIGHT, weights={"variable": -1}, is_operand=True), TiedWeight)
