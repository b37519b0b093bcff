"""Pooling and reductions."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import Parts, Primitive, Tensor
from keras_qdq._catalog.rows import COMPUTES, INERT, MOVES, Range, Row, is_float
from keras_qdq._saving import serializable


@serializable
class ArgExtreme(Primitive):
    """`argmax` or `argmin` as devices have it. Keras's own ranks -0 below 0."""

    fields = ("largest", "axis", "keepdims")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return _find_extreme(inputs, self.largest, self.axis, self.keepdims)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        like = keras.ops.argmax(keras.KerasTensor(inputs.shape), self.axis, self.keepdims)
        return keras.KerasTensor(like.shape, "int32")


_AVERAGES = Row(Range.OPERANDS, makes_values=True, has_ties=True)

registry.add_layers(_AVERAGES, "AveragePooling1D AveragePooling2D AveragePooling3D")
registry.add_layers(COMPUTES, "GlobalAveragePooling1D GlobalAveragePooling2D")
registry.add_layers(COMPUTES, "GlobalAveragePooling3D")
registry.add_layers(MOVES, "MaxPooling1D MaxPooling2D MaxPooling3D")
registry.add_layers(MOVES, "GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D")
registry.add_operations(_AVERAGES, "AveragePool")
registry.add_operations(COMPUTES, "Mean Sum")
registry.add_operations(MOVES, "MaxPool Max Amax Min Amin")
registry.add_classes(INERT, ArgExtreme)


@registry.expands("Argmax", "Argmin")
def _arg_extreme(parts: Parts, x: Tensor) -> Tensor:
    return ArgExtreme(**_settings(parts.source), dtype=x.dtype if is_float(x) else None)(x)


def _avoid_bit_operations(operation: keras.Operation) -> None:
    """Keras's own use some that no runtime has."""
    operation.call = functools.partial(_find_extreme, **_settings(operation))


registry.EXPORT_CHANGES.update(Argmax=_avoid_bit_operations, Argmin=_avoid_bit_operations)


def _settings(operation: keras.Operation) -> dict[str, Any]:
    largest = registry.operation_name(operation) == "Argmax"
    return {"largest": largest, "axis": operation.axis, "keepdims": operation.keepdims}


def _find_extreme(x: tf.Tensor, largest: bool, axis: int | None, keepdims: bool) -> tf.Tensor:
    find = tf.argmax if largest else tf.argmin
    if axis is None:
        index = find(tf.reshape(x, [-1]), output_type=tf.int32)
        return tf.reshape(index, [1] * len(x.shape)) if keepdims else index
    index = find(x, axis, output_type=tf.int32)
    return tf.expand_dims(index, axis) if keepdims else index
