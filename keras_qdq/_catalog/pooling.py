"""Pooling and reductions."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import Parts, Primitive, Tensor
from keras_qdq._catalog.rows import COMPUTES, INERT, MOVES, Range, Row, is_float
from keras_qdq._saving import serializable
from keras_qdq._targets.arithmetic.kernels import Kernel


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


@registry.runs_as("AveragePooling1D AveragePooling2D AveragePool")
def _average_kernel(usage: registry.Usage) -> Kernel | None:
    return Kernel.AVERAGE if len(usage.shapes[0]) <= 4 else None


@registry.runs_as("GlobalAveragePooling1D GlobalAveragePooling2D GlobalAveragePooling3D Mean Sum")
def _reduction_kernel(usage: registry.Usage) -> Kernel | None:
    if usage.is_masked and isinstance(usage.layer, keras.layers.GlobalAveragePooling1D):
        return None
    return Kernel.SUM if registry.operation_name(usage.layer) == "Sum" else Kernel.MEAN


def reduced_axes(layer: keras.Operation, rank: int) -> list[int]:
    """Those over which a mean, a sum or a global pooling runs."""
    if registry.is_layer(layer):
        first = 1 if layer.data_format == "channels_last" else 2
        return list(range(first, first + rank - 2))
    axes = range(rank) if layer.axis is None else keras.tree.flatten(layer.axis)
    return [axis % rank for axis in axes]


def _as_one_window(layer: keras.Layer, call: Callable[..., Any], x: tf.Tensor) -> tf.Tensor:
    """REDUCE_MAX has no 16 bits there."""
    if layer.data_format != "channels_last":
        return call(x)
    image = x if len(x.shape) == 4 else tf.expand_dims(x, 1)
    y = tf.nn.max_pool2d(image, list(image.shape[1:3]), 1, "VALID")
    return tf.reshape(y, layer.compute_output_shape(tuple(x.shape)))


registry.MICROCONTROLLER_CALLS[keras.layers.GlobalMaxPooling1D] = _as_one_window
registry.MICROCONTROLLER_CALLS[keras.layers.GlobalMaxPooling2D] = _as_one_window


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
