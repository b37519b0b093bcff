"""Softmax, its masks and its logarithm."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, axes_of
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import COMPUTES, INERT, Range, Row, is_float
from keras_qdq._catalog.sizes import with_merged_axes
from keras_qdq._saving import serializable
from keras_qdq.ops._arithmetic import tangent

MASKED_OUT = -1e4
"""A number at or below this value stands for "masked out"."""
_MASKED_SCORE = -1e9


@serializable
class Shares(Primitive):
    """A softmax over the last axis with an observed range, since all of its values may be tiny."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(inputs)


@serializable
class LogSumGradient(Primitive):
    """Returns its first input, which in training gets the gradient of `logsumexp(scores)`.

    The device's computation takes two maxima, which may pick different classes after rounding.
    """

    def call(self, inputs: tf.Tensor, scores: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return tf.identity(inputs)
        return tf.stop_gradient(inputs) + tangent(tf.reduce_logsumexp(scores, -1, keepdims=True))

    def compute_output_spec(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)


registry.add_function(Row(Range.UNIT), "softmax")
registry.add_layers(Row(Range.UNIT), "Softmax")
registry.add_classes(COMPUTES, Shares)
registry.add_classes(INERT, LogSumGradient)
registry.runs_as("Shares")(lambda usage: DeviceOp("softmax", {"axis": len(usage.shapes[0]) - 1}))


@registry.runs_as("Softmax Activation")
def _softmax_op(usage: Usage) -> DeviceOp | None:
    is_softmax = registry.row_of(usage.layer) == registry.FUNCTIONS["softmax"]
    is_masked = usage.is_masked and isinstance(usage.layer, layers.Softmax)
    if not is_softmax or is_masked or (axis := softmax_axis(usage.layer)) is None:
        return None
    return DeviceOp("softmax", {"axis": axis % len(usage.shapes[0])})


def softmax_axis(layer: keras.Operation) -> int | None:
    """Returns the axis of a softmax, or None if it runs over several axes."""
    first, *others = keras.tree.flatten(getattr(layer, "axis", -1))
    return None if others else first


@registry.expands(layers.Softmax, "Softmax")
def _softmax(parts: Parts, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        mask = mask if mask.dtype == "bool" else mask > (0.5 if is_float(mask) else 0)
        y = parts.call("softmax", layers.Softmax, mask_out(mask, x), axis=parts.source.axis)
        return ops.where(mask, y, 0.0)
    if softmax_axis(parts.source) is not None:
        raise CannotExpand("it is a single operation already")
    rows, restore = with_merged_axes(x, axes_of(x, parts.source.axis))
    return restore(parts.call("shares", Shares, rows))


def _log_sum(parts: Parts, rows: Tensor) -> Tensor:
    """Computes logsumexp as `max(x) - log(max(softmax(x)))`.

    This form is used since an integer softmax kernel does not round its exponentials.
    """
    largest_share = ops.max(parts.call("shares", Shares, rows), -1, keepdims=True)
    y = ops.max(rows, -1, keepdims=True) - ops.log(largest_share)
    return parts.make("gradient", LogSumGradient, y)(y, rows)


@registry.expands("LogSoftmax")
def _log_softmax(parts: Parts, x: Tensor) -> Tensor:
    rows, restore = with_merged_axes(x, axes_of(x, parts.source.axis))
    return restore(rows - _log_sum(parts, rows))


@registry.expands("Logsumexp")
def _logsumexp(parts: Parts, x: Tensor) -> Tensor:
    axes = axes_of(x, parts.source.axis)
    y = ops.squeeze(_log_sum(parts, with_merged_axes(x, axes)[0]), -1)
    return ops.expand_dims(y, axes) if parts.source.keepdims else y


def masks_out(row: Row, args: Any, kwargs: Any) -> bool:
    """Whether a call writes a number that stands for "masked out", and so belongs in no range."""
    return any(value <= MASKED_OUT for value in row.fill_values(args, kwargs))


def mask_out(mask: Tensor, scores: Tensor) -> Tensor:
    return ops.where(mask, scores, -3e4 if scores.dtype == "float16" else _MASKED_SCORE)
