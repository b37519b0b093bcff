"""Normalizing by the input's own statistics: layer, RMS, group, instance and unit norm."""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor, axes_of, require_floats
from keras_qdq._catalog.registry import add_classes, expands
from keras_qdq._catalog.rows import Row
from keras_qdq._catalog.scaling import ChannelScale
from keras_qdq._catalog.sizes import with_merged_axes
from keras_qdq._catalog.statistics import like, squares, vector_norm, without_float16
from keras_qdq._saving import serializable


@serializable
class InverseNorm(Primitive):
    """Computes `1 / sqrt(x / size + epsilon)`, where `x` is a sum of `size` squares."""

    fields = ("size", "epsilon")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.math.rsqrt(inputs / self.size + self.epsilon)


@serializable
class InverseLength(Primitive):
    """Computes `1 / max(x ** exponent, epsilon)`, the factor that scales a vector to length 1.

    Any factor works for a vector of zeros. It gets 0, since `1 / epsilon` would ruin the range.
    """

    fields = ("exponent", "epsilon")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = tf.maximum(inputs, self.epsilon ** (1 / self.exponent))
        inverse = tf.math.rsqrt(x) if self.exponent == 0.5 else 1 / x
        return tf.where(inputs > 0, inverse, tf.zeros_like(inverse))


def _inverse_row(layer: Primitive) -> Row:
    """Returns the traits of an inverse norm, which has a pole if its input is a sum of squares.

    A sum of squares rounds to 0 long before its vector does. A plain length does not.
    """
    return Row(function="inverse_norm", has_pole=getattr(layer, "exponent", 0.5) == 0.5)


add_classes(_inverse_row, InverseNorm, InverseLength)


def _standardized(
    parts: Parts, x: Tensor, axes: list[int], centers: bool, keeps_mean: bool = False
) -> Tensor:
    """Returns `c / sqrt(mean(c ** 2) + epsilon)`, where `c` is `x - mean(x)` or just `x`."""
    centered = x - ops.mean(x, axis=axes, keepdims=True) if centers else x
    inverse = _inverse_deviation(parts, x, *squares(parts, centered, axes, is_mean=True))
    return (x if keeps_mean else centered) * inverse


def _inverse_deviation(parts: Parts, x: Tensor, total: Tensor, count: int) -> Tensor:
    epsilon = keras.config.epsilon() if parts.source.epsilon is None else parts.source.epsilon
    settings = {"size": count, "epsilon": epsilon, **without_float16(parts, x)}
    return like(parts.call("inverse_norm", InverseNorm, total, **settings), x)


def _scaled(parts: Parts, x: Tensor, gamma: Any, beta: Any) -> Tensor:
    """Applies a layer's own gain and bias along the last axis."""
    if not (given := [weight for weight in (gamma, beta) if weight is not None]):
        return x
    uses = {"use_gain": gamma is not None, "use_bias": beta is not None}
    return parts.call("scale", ChannelScale, x, given, shape=tuple(given[0].shape), **uses)


@expands(layers.LayerNormalization, layers.RMSNormalization)
def _layer_norm(parts: Parts, x: Tensor) -> Tensor:
    layer = parts.source
    x, restore = with_merged_axes(x, axes_of(x, layer.axis))
    centers = isinstance(layer, layers.LayerNormalization)
    weights = (layer.gamma, layer.beta) if centers else (layer.scale, None)
    y = _standardized(parts, x, [len(x.shape) - 1], centers, centers and layer.rms_scaling)
    return restore(_scaled(parts, y, *weights))


@expands("LayerNorm")
def _layer_norm_op(parts: Parts, x: Tensor, gamma: Any = None, beta: Any = None) -> Tensor:
    axes, keeps_mean = axes_of(x, parts.source.axis), parts.source.rms_scaling
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]

    def spread(weight: Any) -> Any:
        is_ready = len(weight.shape) == len(shape) or axes == [len(shape) - 1]
        return weight if is_ready else ops.reshape(weight, shape)

    y = _standardized(parts, x, axes, centers=True, keeps_mean=keeps_mean)
    y = y if gamma is None else y * spread(gamma)
    return y if beta is None or keeps_mean else y + spread(beta)


@expands("RMSNorm")
def _rms_norm_op(parts: Parts, x: Tensor, scale: Any = None) -> Tensor:
    y = _standardized(parts, x, axes_of(x, parts.source.axis), centers=False)
    return y if scale is None else y * scale


@expands(layers.GroupNormalization)
def _group_norm(parts: Parts, x: Tensor) -> Tensor:
    """Expands group norm. Statistics are taken per channel first, to avoid reshaping the input."""
    layer, last = parts.source, len(x.shape) - 1
    if layer.axis < -1:
        raise CannotExpand("Keras groups the wrong axis when `axis` is below -1")
    x, restore = with_merged_axes(x, [layer.axis % (last + 1)])
    positions, width = list(range(1, last)), x.shape[-1] // layer.groups

    def by_groups(statistic: Tensor) -> Tensor:
        """Gives each channel the mean over its group."""
        if width == 1:
            return statistic
        means = ops.mean(ops.reshape(statistic, (-1, layer.groups, width)), -1, keepdims=True)
        return ops.reshape(ops.tile(means, (1, 1, width)), (-1, *statistic.shape[1:]))

    if not positions:
        y = _standardized(parts, ops.reshape(x, (-1, layer.groups, width)), [2], centers=True)
        return _scaled(parts, ops.reshape(y, (-1, x.shape[-1])), layer.gamma, layer.beta)
    centered = x - by_groups(ops.mean(x, positions, keepdims=True))
    total, count = squares(parts, centered, positions, is_mean=True)
    y = centered * _inverse_deviation(parts, x, by_groups(total), count)
    return restore(_scaled(parts, y, layer.gamma, layer.beta))


def unit_length(parts: Parts, x: Tensor, axis: Any, order: int, epsilon: float | None) -> Tensor:
    require_floats(x)
    axes, epsilon = axes_of(x, axis), keras.config.epsilon() if epsilon is None else epsilon
    if order != 2 and len(axes) > 1:
        raise CannotExpand("the only matrix norm with an integer form is the Frobenius norm")
    if order == 2:
        total, exponent = squares(parts, x, axes, is_mean=False)[0], 0.5
    else:
        total, exponent = vector_norm(parts, x, order, axes), 1
    settings = {"exponent": exponent, "epsilon": epsilon, **without_float16(parts, x)}
    return x * like(parts.call("inverse_length", InverseLength, total, **settings), x)


@expands(layers.UnitNormalization)
def _unit_norm(parts: Parts, x: Tensor) -> Tensor:
    return unit_length(parts, x, parts.source.axis, 2, 1e-12)


@expands("Normalize")
def _normalize(parts: Parts, x: Tensor) -> Tensor:
    return unit_length(parts, x, parts.source.axis, parts.source.order, parts.source.epsilon)


@expands(layers.Dot)
def _cosine(parts: Parts, inputs: list[Tensor]) -> Tensor:
    if not parts.source.normalize:
        raise CannotExpand("it is a single operation already")
    axes = (keras.tree.flatten(parts.source.axes) * 2)[:2]
    units = [ops.normalize(x, axis) for x, axis in zip(inputs, axes, strict=True)]
    return parts.call("dot", layers.Dot, units, axes=parts.source.axes)
