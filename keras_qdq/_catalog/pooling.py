"""Pooling and reductions."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import Parts, Primitive, Tensor
from keras_qdq._catalog.registry import DeviceOp, Usage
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


@registry.runs_as("AveragePooling1D AveragePooling2D AveragePool")
def _average_op(usage: Usage) -> DeviceOp | None:
    layer, rank = usage.layer, len(usage.shapes[0]) - 2
    sizes = layer.pool_size, layer.strides or layer.pool_size
    window, strides = (tuple(np.broadcast_to(own, rank).tolist()) for own in sizes)
    padding = "same" if layer.padding.lower() == "same" else ((0, 0),) * rank
    attrs = {"window": window, "strides": strides, "padding": padding}
    attrs["channels_first"] = layer.data_format == "channels_first"
    return DeviceOp("average_pool", attrs) if rank <= 2 else None


@registry.runs_as("GlobalAveragePooling1D GlobalAveragePooling2D GlobalAveragePooling3D Mean Sum")
def _reduction_op(usage: Usage) -> DeviceOp | None:
    layer, rank = usage.layer, len(usage.shapes[0])
    if usage.is_masked and isinstance(layer, keras.layers.GlobalAveragePooling1D):
        return None
    if registry.is_layer(layer):
        axes = range(1, rank - 1) if layer.data_format == "channels_last" else range(2, rank)
    else:
        axes = range(rank) if layer.axis is None else keras.tree.flatten(layer.axis)
    attrs = {"axes": tuple(sorted(axis % rank for axis in axes)), "keepdims": layer.keepdims}
    return DeviceOp("sum" if registry.operation_name(layer) == "Sum" else "mean", attrs)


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
