"""Rounds a weight matrix with one scale for each group. `Format` defines the groups."""

import math

import tensorflow as tf

from keras_qdq._formats import Format
from keras_qdq.ops import _devices, _library
from keras_qdq.ops import _layer_ops as ops
from keras_qdq.ops._arithmetic import binade, clip, tangent
from keras_qdq.ops._types import Quantization

_SCALE_BITS = 8
_FINEST_SCALE, _COARSEST_SCALE = 2.0**-24, 65280.0


def as_columns(x: tf.Tensor, fmt: Format) -> tf.Tensor:
    """Rearranges `x` to `[group_size, groups * channels]`, with one group in each column.

    A short last group is padded with zeros, which lie on every grid.
    """
    (groups, channels), size = fmt.scale_shape(x.shape), fmt.group_size or 1
    x = tf.reshape(x, [-1, channels])
    if missing := groups * size - x.shape[0]:
        x = tf.pad(x, [[0, missing], [0, 0]])
    return tf.reshape(tf.transpose(tf.reshape(x, [groups, size, channels]), [1, 0, 2]), [size, -1])


def storable(scale: tf.Tensor) -> tf.Tensor:
    """Returns the nearest scale that float16 and bfloat16 both hold, with `scale`'s gradient.

    LiteRT stores the scales of groups in float16, and XNNPACK computes with them in bfloat16.
    """
    unit = tf.maximum(tf.cast(binade(scale), scale.dtype) * 2.0 ** (1 - _SCALE_BITS), _FINEST_SCALE)
    nearest = clip(tf.round(scale / unit) * unit, _FINEST_SCALE, _COARSEST_SCALE)
    return tf.stop_gradient(nearest) + tangent(scale)


def quantize_groups(
    x: tf.Tensor, bounds: tf.Tensor, fmt: Format, enabled: tf.Tensor | float, gradient: str
) -> Quantization:
    """Works like an observing `quantize`, with bounds of shape `[2, groups, channels]`.

    It returns the bounds that it used: the given bounds, or a group's actual range where they are
    blank.
    """
    is_on_cpu = x.dtype == tf.float32 and not _devices.may_be_on_gpu(x)
    if is_on_cpu and (native := _library.native_ops(x)):
        options = {**vars(fmt.element), "group_size": fmt.group_size, "gradient": gradient}
        matrix = tf.reshape(x, [-1, x.shape[-1]])
        y, *state = native.keras_qdq_quantize_groups(matrix, bounds, enabled, **options)
        return Quantization(tf.reshape(y, x.shape), *state)
    columns = as_columns(x, fmt)
    own = tf.reshape(ops.finite_bounds(columns, -1), bounds.shape)
    bounds = tf.where(ops.is_blank(bounds), own, bounds)
    scale, zero_point = ops.grid(bounds, fmt.element)
    scale = storable(scale) * enabled
    scales, zero_points = (tf.reshape(values, [-1]) for values in (scale, zero_point))
    y = ops.snap(columns, scales, zero_points, fmt.element, axis=-1, gradient=gradient)
    y = tf.transpose(tf.reshape(y, [fmt.group_size, *scale.shape]), [1, 0, 2])
    y = tf.reshape(tf.reshape(y, [-1, x.shape[-1]])[: math.prod(x.shape[:-1])], x.shape)
    return Quantization(y, *map(tf.stop_gradient, (bounds, scale, zero_point)))
