"""Layers that apply a gain and a bias to each channel."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.parts import CannotExpand, Holder, Parts, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, expands, linear_row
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
    """Returns the factor of a `Rescaling` that only multiplies by a positive number, else None."""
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
    """Computes `x * gain + bias` along the last axis, which is the trained part of a layer norm."""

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


add_layers(linear_row(BatchNorm), "BatchNormalization")
add_layers(linear_row(Rescaling), "Rescaling")
add_layers(linear_row(Normalization), "Normalization")
add_classes(linear_row(Scaling), ChannelScale)


@expands("BatchNorm")
def _batch_norm(
    parts: Parts, x: Tensor, mean: Any, variance: Any, offset: Any = None, scale: Any = None
) -> Tensor:
    """Expands a batch norm with constant statistics into one multiplication and one addition."""
    given = [own for own in (mean, variance, offset, scale) if own is not None]
    if any(isinstance(own, keras.KerasTensor) for own in given):
        raise CannotExpand("its statistics are not constants; use the layer BatchNormalization")
    gain = ops.rsqrt(ops.add(variance, parts.source.epsilon)) * (1 if scale is None else scale)
    bias = (0 if offset is None else offset) - mean * gain
    shape = [-1] + [1] * (len(x.shape) - 1 - parts.source.axis % len(x.shape))
    return x * np.reshape(gain, shape) + np.reshape(bias, shape)
