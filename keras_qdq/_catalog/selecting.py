"""Choosing among values: the largest ones, those at given indices, and classes as one-hot rows."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, require_floats
from keras_qdq._catalog.rows import INERT, MOVES, is_float
from keras_qdq._catalog.views import dimensions
from keras_qdq._saving import serializable

_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")


def is_comparison(operation: keras.Operation) -> bool:
    return registry.operation_name(operation) in _COMPARISONS


@serializable
class ArgExtreme(Primitive):
    """Computes `argmax` or `argmin` as devices do. Keras's version ranks -0 below 0."""

    fields = ("largest", "axis", "keepdims")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return _find_extreme(inputs, self.largest, self.axis, self.keepdims)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        like = keras.ops.argmax(keras.KerasTensor(inputs.shape), self.axis, self.keepdims)
        return keras.KerasTensor(like.shape, "int32")


@serializable
class OnOneGrid(Primitive):
    """Returns its two inputs with one range for both, so that a device can compare their codes."""

    def call(self, inputs: tf.Tensor, other: tf.Tensor) -> list[tf.Tensor]:
        return [tf.identity(inputs), tf.identity(other)]

    def compute_output_spec(self, inputs: Tensor, other: Tensor) -> list[Tensor]:
        return [keras.KerasTensor(x.shape, x.dtype) for x in (inputs, other)]


registry.add_operations(MOVES, "TopK TakeAlongAxis")
registry.add_classes(INERT, ArgExtreme)
registry.add_classes(MOVES, OnOneGrid)


@registry.expands("Argmax", "Argmin")
def _arg_extreme(parts: Parts, x: Tensor) -> Tensor:
    return ArgExtreme(**_settings(parts.source), dtype=x.dtype if is_float(x) else None)(x)


def _avoid_bit_operations(operation: keras.Operation) -> None:
    """Replaces Keras's `argmax` or `argmin`, which uses bit operations that no runtime has."""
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


@registry.expands("TopK")
def _top_k(parts: Parts, x: Tensor) -> Any:
    if parts.source.sorted:
        raise CannotExpand("it is a single operation already")
    # Any order is valid here, but only the sorted order is reproducible.
    return ops.top_k(x, parts.source.k)


@registry.expands("Sort")
def _sort(parts: Parts, x: Tensor) -> Tensor:
    require_floats(x)
    if (axis := parts.source.axis) is None or x.shape[axis] is None:
        raise CannotExpand("it sorts along an axis of unknown size")
    descending, _ = ops.top_k(ops.swapaxes(x, axis, -1), x.shape[axis])
    return ops.swapaxes(ops.flip(descending, -1), axis, -1)


@registry.expands("Select")
def _select(parts: Parts, conditions: Any, choices: Any, default: Any = 0) -> Tensor:
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        default = ops.where(condition, choice, default)
    return default


def _take_from_flat(operation: keras.Operation) -> None:
    """Makes `take_along_axis` gather from the flattened tensor.

    Keras's version gathers within each row, which few runtimes can do.
    """

    def call(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(x, [-1]) if operation.axis is None else tf.convert_to_tensor(x)
        axis, sizes = (operation.axis or 0) % len(x.shape), dimensions(x)
        indices = tf.cast(indices, tf.int32)
        indices += tf.cast(indices < 0, tf.int32) * sizes[axis]
        offsets, strides = 0, [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]
        for n in (n for n in range(len(sizes)) if n != axis):
            offsets += tf.reshape(tf.range(sizes[n]) * strides[n], [-1] + [1] * len(sizes[n + 1 :]))
        return tf.gather(tf.reshape(x, [-1]), indices * strides[axis] + offsets)

    operation.call = call


registry.EXPORT_CHANGES["TakeAlongAxis"] = _take_from_flat


def _hits(ids: Tensor, count: int, axis: int = -1) -> Tensor:
    """Returns for each id and each of `count` classes whether the two are equal."""
    axis %= len(ids.shape) + 1
    classes = np.arange(count, dtype=np.int32).reshape(-1, *[1] * (len(ids.shape) - axis))
    ids = ids if ids.dtype == "int32" else ops.cast(ids, "int32")
    return ops.equal(ops.expand_dims(ids, axis), classes)


@registry.expands("OneHot", "MultiHot")
def _one_hot(parts: Parts, ids: Tensor) -> Tensor:
    operation = parts.source
    if operation.sparse:
        raise CannotExpand("its output is sparse")
    hits = _hits(ids, operation.num_classes, operation.axis)
    if registry.operation_name(operation) == "MultiHot":
        hits = ops.any(hits, min(len(ids.shape) - 1, 1))
    return ops.cast(hits, operation.dtype or "float32")


@registry.expands(layers.CategoryEncoding)
def _encoding(parts: Parts, ids: Tensor, count_weights: Tensor | None = None) -> Tensor:
    layer, axis = parts.source, min(len(ids.shape) - 1, 1)
    if layer.sparse:
        raise CannotExpand("its output is sparse")
    is_column = layer.output_mode == "one_hot" and axis and ids.shape[-1] == 1
    hits = _hits(ops.squeeze(ids, -1) if is_column else ids, layer.num_tokens)
    if count_weights is not None:
        return ops.sum(ops.where(hits, ops.expand_dims(count_weights, -1), 0.0), axis)
    y = ops.cast(ops.any(hits, axis) if layer.output_mode == "multi_hot" else hits, layer.dtype)
    return ops.sum(y, axis) if layer.output_mode == "count" else y
