"""Normalization: a gain and a bias for each channel, and layer norm and RMS norm."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.attention import rowwise_product
from keras_qdq._catalog.parts import CannotOpen, Holder, Parts, Primitive, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, expands, linear_row, runs_as
from keras_qdq._catalog.rows import COMPUTES, Row
from keras_qdq._catalog.views import View
from keras_qdq._saving import serializable


class Scaling(View):
    """A gain and a bias for each channel. Devices run it as a 1x1 depthwise convolution."""

    product = "scaling"

    def kernel(self) -> None:
        return None

    def gain(self) -> tf.Tensor | None:
        gain = self.layer.gain
        return None if gain is None else tf.convert_to_tensor(gain)

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return x * kernel


class BatchNorm(Scaling):
    """Batch norm with no layer to fold into. It is folded into the identity."""

    is_batch_norm = True

    def fits(self) -> bool:
        return not getattr(self.layer, "renorm", False)

    def gain(self) -> None:
        return None

    def bias(self) -> None:
        return None

    def channel_axis(self, rank: int) -> int:
        return self.layer.axis % rank


class Rescaling(Scaling):
    def fits(self) -> bool:
        ranks = {np.ndim(self.layer.scale), np.ndim(self.layer.offset)}
        last = keras.config.image_data_format() == "channels_last"
        return ranks <= ({0, 1} if last else {0})

    def gain(self) -> tf.Tensor:
        return tf.cast(self.layer.scale, self.layer.variable_dtype)

    def bias(self) -> tf.Tensor:
        return tf.cast(self.layer.offset, self.layer.variable_dtype)


def pure_gain(layer: keras.Operation) -> float | None:
    """The factor of a layer that only multiplies by a positive number."""
    if type(layer) is not layers.Rescaling or layer.activity_regularizer:
        return None
    is_pure = np.ndim(layer.scale) == 0 and layer.scale > 0 and not np.any(layer.offset)
    return float(layer.scale) if is_pure else None


class Normalization(Scaling):
    def fits(self) -> bool:
        return len(self.layer.axis) <= 1

    def _statistics(self) -> tuple[tf.Tensor, tf.Tensor]:
        layer = self.layer
        given = layer.input_mean is not None
        pair = (layer.mean, layer.variance) if given else (layer.adapt_mean, layer.adapt_variance)
        mean, variance = (tf.reshape(tf.cast(v, layer.variable_dtype), [-1]) for v in pair)
        return mean, tf.maximum(tf.sqrt(variance), keras.config.epsilon())

    def gain(self) -> tf.Tensor:
        _, deviation = self._statistics()
        return deviation if self.layer.invert else 1 / deviation

    def bias(self) -> tf.Tensor:
        mean, deviation = self._statistics()
        return mean if self.layer.invert else -mean / deviation

    def channel_axis(self, rank: int) -> int:
        return (*self.layer.axis, -1)[0] % rank


@serializable
class ChannelScale(Holder):
    """`x * gain + bias` along the last axis: the trained half of a layer norm."""

    fields = ("shape", "use_gain", "use_bias")

    def build(self, input_shape: Any) -> None:
        self.gamma = self.hold("gamma") if self.use_gain else None
        self.beta = self.hold("beta") if self.use_bias else None

    @property
    def gain(self) -> tf.Tensor:
        if self.gamma is None:
            return tf.ones([], self.variable_dtype)
        return tf.reshape(self.gamma, [-1])

    @property
    def bias(self) -> tf.Tensor | None:
        return None if self.beta is None else tf.reshape(self.beta, [-1])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        scaled = inputs * tf.cast(self.gain, inputs.dtype)
        return scaled if self.beta is None else scaled + self.bias


def _sum_of_squares(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(x), axis=-1, keepdims=True)


@tf.custom_gradient
def _with_quick_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """One pass over `x`, where TensorFlow's takes three."""
    return _sum_of_squares(x), lambda dy: x * (2 * dy)


@serializable
class SumOfSquares(Primitive):
    """Over the last axis. Devices run it as a matrix product, so no square is ever rounded."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        return _with_quick_gradient(inputs) if training else _sum_of_squares(inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], 1)


@serializable
class InverseNorm(Primitive):
    """`1 / sqrt(x / size + epsilon)`, where `x` is a sum of `size` squares."""

    fields = ("size", "epsilon")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.math.rsqrt(inputs / self.size + self.epsilon)


add_layers(linear_row(BatchNorm), "BatchNormalization")
add_layers(linear_row(Rescaling), "Rescaling")
add_layers(linear_row(Normalization), "Normalization")
add_classes(linear_row(Scaling), ChannelScale)
add_classes(COMPUTES, SumOfSquares)
runs_as("SumOfSquares")(lambda _: rowwise_product(lambda x: [x, tf.expand_dims(x, -2)]))
add_classes(Row(function="inverse_norm", has_pole=True), InverseNorm)


@expands(layers.LayerNormalization, layers.RMSNormalization)
def _normalization(parts: Parts, x: Tensor) -> Tensor:
    """`c * InverseNorm(SumOfSquares(c)) * gamma + beta`, with `c = x - mean(x)` or just `x`."""
    layer, rank, original = parts.source, len(x.shape), x.shape
    axes = sorted(axis % rank for axis in keras.tree.flatten(layer.axis))
    if len(axes) == 1:
        x = x if axes == [rank - 1] else ops.moveaxis(x, axes[0], -1)
    elif axes == list(range(axes[0], rank)) and None not in original[1:]:
        x = ops.reshape(x, (-1, *original[1 : axes[0]], math.prod(original[axes[0] :])))
    else:
        raise CannotOpen(
            "it normalizes over several axes that are not the last, or of unknown size"
        )
    if isinstance(layer, layers.LayerNormalization):
        centered = x - ops.mean(x, axis=-1, keepdims=True)
        gamma, beta = layer.gamma, layer.beta
        x = x if layer.rms_scaling else centered
    else:
        centered, gamma, beta = x, layer.scale, None
    squares = parts.call("sum_of_squares", SumOfSquares, centered)
    settings = {"size": x.shape[-1], "epsilon": layer.epsilon}
    y = x * parts.call("inverse_norm", InverseNorm, squares, **settings)
    if gamma is not None or beta is not None:
        uses = {"use_gain": gamma is not None, "use_bias": beta is not None}
        shape = tuple(original[axis] for axis in axes)
        y = parts.call("scale", ChannelScale, y, (gamma, beta), shape=shape, **uses)
    if len(axes) > 1:
        return ops.reshape(y, (-1, *original[1:]))
    return y if axes == [rank - 1] else ops.moveaxis(y, -1, axes[0])
