"""Rounding a kernel with a scale for each group. `Format` says what a group is."""

import math

import tensorflow as tf

from keras_qdq._formats import Format
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._arithmetic import binade, clip, tangent

_SCALE_BITS = 8
_FINEST_SCALE, _COARSEST_SCALE = 2.0**-24, 65280.0


def as_columns(x: tf.Tensor, fmt: Format) -> tf.Tensor:
    """`[group_size, groups * channels]`. Zeros, which every grid has, fill a short last group."""
    (groups, channels), size = fmt.scale_shape(x.shape), fmt.group_size or 1
    x = tf.reshape(x, [-1, channels])
    if missing := groups * size - x.shape[0]:
        x = tf.pad(x, [[0, missing], [0, 0]])
    return tf.reshape(tf.transpose(tf.reshape(x, [groups, size, channels]), [1, 0, 2]), [size, -1])


def storable(scale: tf.Tensor) -> tf.Tensor:
    """The nearest scale that both float16 and bfloat16 hold, with the gradient of `scale`.

    LiteRT stores the scales of groups in the first, and XNNPACK computes with the second.
    """
    unit = tf.maximum(tf.cast(binade(scale), scale.dtype) * 2.0 ** (1 - _SCALE_BITS), _FINEST_SCALE)
    nearest = clip(tf.round(scale / unit) * unit, _FINEST_SCALE, _COARSEST_SCALE)
    return tf.stop_gradient(nearest) + tangent(scale)


def grid_of(
    x: tf.Tensor, bounds: tf.Tensor | None, fmt: Format, enabled: tf.Tensor | float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The bounds in use, which are those of `x` where none are given, and their grid."""
    own = tf.reshape(ops.finite_bounds(as_columns(x, fmt), -1), [2, *fmt.scale_shape(x.shape)])
    bounds = own if bounds is None else tf.where(ops.is_blank(bounds), own, bounds)
    scale, zero_point = ops.grid(bounds, fmt.element)
    return bounds, storable(scale) * enabled, zero_point


def snap_groups(
    x: tf.Tensor, scale: tf.Tensor, zero_point: tf.Tensor, fmt: Format, gradient: str
) -> tf.Tensor:
    """As `snap`, with scales and zero points of shape `[groups, channels]`."""
    grid = [tf.reshape(values, [-1]) for values in (scale, zero_point)]
    y = ops.snap(as_columns(x, fmt), *grid, fmt.element, axis=-1, gradient=gradient)
    y = tf.transpose(tf.reshape(y, [fmt.group_size, *scale.shape]), [1, 0, 2])
    return tf.reshape(tf.reshape(y, [-1, x.shape[-1]])[: math.prod(x.shape[:-1])], x.shape)
