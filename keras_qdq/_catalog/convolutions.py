"""Convolutions, as layers and as operations."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.parts import CannotExpand, Holder, Parts, Tensor
from keras_qdq._catalog.registry import add_classes, add_layers, expands, linear_row, row_of
from keras_qdq._catalog.views import View, up_to_last_window
from keras_qdq._saving import serializable

_FUNCTIONS = {"conv": ops.conv, "depthwise": ops.depthwise_conv, "transposed": ops.conv_transpose}
_GEOMETRY = ("strides", "padding", "data_format", "dilation_rate")


class Conv(View):
    product = "conv"

    def is_pointwise(self) -> bool:
        sizes = {*self.layer.kernel_size, *self.layer.strides}
        return self.product == "conv" and sizes == {1} and self.layer.groups == 1

    def channel_axis(self, rank: int) -> int:
        return rank - 1 if self.layer.data_format == "channels_last" else 1

    def prepare(self, x: tf.Tensor) -> tf.Tensor:
        x = super().prepare(x)
        if self.layer.padding == "causal":
            past = self.layer.dilation_rate[0] * (self.layer.kernel_size[0] - 1)
            x = tf.pad(x, [[0, 0], [past, 0], [0, 0]])
        return x

    def options(self) -> dict[str, object]:
        return {
            "strides": list(self.layer.strides),
            "padding": "same" if self.layer.padding == "same" else "valid",
            "dilation_rate": tuple(self.layer.dilation_rate),
            "data_format": "channels_last",
        }

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.layer.padding == "same":
            x = up_to_last_window(x, self.layer.kernel_size, self.layer.strides)
        return ops.conv(x, kernel, **self.options())

    def matrix_geometry(self) -> dict[str, Any] | None:
        layer = self.layer
        if self.product != "conv" or layer.groups > 1 or self.is_pointwise():
            return super().matrix_geometry()
        padding = "SAME" if layer.padding == "same" else "VALID"
        sizes = {"window": layer.kernel_size, "strides": layer.strides}
        return sizes | {"dilations": layer.dilation_rate, "padding": padding}

    def taps(self, sizes: tuple[int, ...]) -> np.ndarray:
        # Number the positions, and convolve with a one-hot kernel that has one output channel for
        # each tap. Each channel then holds the number of the position that its tap reads.
        positions = np.arange(1.0, math.prod(sizes) + 1).reshape(1, *sizes, 1)
        count = math.prod(self.layer.kernel_size)
        one_hot = np.eye(count).reshape(*self.layer.kernel_size, 1, count)
        convolve = self.multiply if self.product != "depthwise" else Conv(self.layer).multiply
        return np.int32(convolve(tf.constant(positions), tf.constant(one_hot))).reshape(-1, count)


class DepthwiseConv(Conv):
    product = "depthwise"

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(kernel, [*self.layer.kernel_size, -1])

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        options = {**self.options(), "strides": tuple(self.layer.strides)}
        return ops.depthwise_conv(x, tf.reshape(kernel, self.layer.kernel.shape), **options)


class ConvTranspose(Conv):
    product = "transposed"
    kernel_axis = -2

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matrix_transpose(kernel)

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # Without oneDNN, TensorFlow has no dilated transposed convolution on a CPU.
        kernel = tf.linalg.matrix_transpose(_dilated(kernel, self.layer.dilation_rate))
        options = {**self.options(), "dilation_rate": 1}
        return ops.conv_transpose(x, kernel, output_padding=self.layer.output_padding, **options)


@serializable
class Convolution(Holder):
    """A convolution (one of `_FUNCTIONS`) whose kernel belongs to no Keras convolution layer."""

    fields: tuple[str, ...] = ("product", "shape", "learns", *_GEOMETRY, "output_padding")
    product, learns, output_padding = "conv", True, None

    def build(self, input_shape: Any) -> None:
        self.kernel, self.bias = (
            self.hold("kernel", initializer="zeros", trainable=self.learns),
            None,
        )
        self.rank, self.kernel_size = len(self.shape) - 2, tuple(self.shape[:-2])
        channels = input_shape[-1 if self.data_format == "channels_last" else 1]
        self.groups = channels // self.shape[-2] if self.product == "conv" else 1

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        view = row_of(self).view(self)  # type: ignore[union-attr, misc]
        y, bias = (
            view.multiply(view.prepare(inputs), tf.cast(view.kernel(), inputs.dtype)),
            view.bias(),
        )
        return view.restore(y if bias is None else y + bias)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.shape_with(input_shape, self.shape)

    def shape_with(self, input_shape: Any, kernel_shape: Any) -> Any:
        options = {name: getattr(self, name) for name in _GEOMETRY}
        options |= {"output_padding": self.output_padding} if self.product == "transposed" else {}
        symbols = map(keras.KerasTensor, (input_shape, kernel_shape))
        return _FUNCTIONS[self.product](*symbols, **options).shape


_ROWS = {view.product: linear_row(view) for view in (Conv, DepthwiseConv, ConvTranspose)}
add_layers(_ROWS["conv"], "Conv1D Conv2D Conv3D")
add_layers(_ROWS["depthwise"], "DepthwiseConv1D DepthwiseConv2D")
add_layers(_ROWS["transposed"], "Conv1DTranspose Conv2DTranspose Conv3DTranspose")
add_classes(lambda layer: _ROWS[layer.product], Convolution)


def geometry_of(source: keras.Operation, rank: int, **changes: Any) -> dict[str, Any]:
    """Returns the settings of a convolution as a `Convolution` takes them."""
    found = {name: getattr(source, name) for name in _GEOMETRY} | changes
    for name in ("strides", "dilation_rate"):
        found[name] = tuple(np.broadcast_to(found[name], rank).tolist())
    return found | {"data_format": found["data_format"] or keras.config.image_data_format()}


def _convolve(parts: Parts, product: str, x: Tensor, kernel: Any, **changes: Any) -> Tensor:
    if isinstance(kernel, keras.KerasTensor) or not isinstance(x, keras.KerasTensor):
        raise CannotExpand("its kernel is neither a weight nor a constant")
    learns = id(kernel) in parts.learnable or getattr(kernel, "trainable", False)
    if not isinstance(kernel, keras.Variable):
        dtype = "float64" if x.dtype == "float64" else "float32"
        kernel = keras.Variable(np.asarray(kernel), dtype=dtype, trainable=False, name="kernel")
    config = geometry_of(parts.source, len(x.shape) - 2, **changes)
    config |= {"product": product, "shape": tuple(kernel.shape), "learns": learns}
    config["trainable"] = kernel.trainable or not learns
    return parts.call(product, Convolution, x, [kernel], **config)


@expands("Conv", "DepthwiseConv", "ConvTranspose", in_any_scheme=True, takes_weights=True)
def _operation(parts: Parts, x: Tensor, kernel: Any) -> Tensor:
    if (name := type(parts.source).__name__) == "ConvTranspose":
        extra = parts.source.output_padding
        extra = extra if extra is None else np.broadcast_to(extra, len(x.shape) - 2).tolist()
        return _convolve(parts, "transposed", x, kernel, output_padding=extra)
    return _convolve(parts, "conv" if name == "Conv" else "depthwise", x, kernel)


@expands("SeparableConv", in_any_scheme=True, takes_weights=True)
def _separable_operation(parts: Parts, x: Tensor, depthwise: Any, pointwise: Any) -> Tensor:
    x = _convolve(parts, "depthwise", x, depthwise)
    return _convolve(parts, "conv", x, pointwise, strides=1, dilation_rate=1)


@expands(layers.SeparableConv1D, layers.SeparableConv2D, in_any_scheme=True)
def _separable(parts: Parts, x: Tensor) -> Tensor:
    layer = parts.source
    is_1d = layer.rank == 1
    shared = "kernel_size", "strides", "padding", "dilation_rate", "depth_multiplier", "data_format"
    cls = layers.DepthwiseConv1D if is_1d else layers.DepthwiseConv2D
    config = {name: getattr(layer, name) for name in shared}
    x = parts.call("depthwise", cls, x, (layer.depthwise_kernel,), use_bias=False, **config)
    cls, weights = layers.Conv1D if is_1d else layers.Conv2D, (layer.pointwise_kernel, layer.bias)
    config = {n: getattr(layer, n) for n in ("filters", "data_format", "use_bias", "activation")}
    return parts.call("pointwise", cls, x, weights, kernel_size=1, **config)


def _dilated(kernel: tf.Tensor, rates: Sequence[int]) -> tf.Tensor:
    """Returns the kernel with zeros between its taps, for an op that does not support dilation."""
    for axis, rate in enumerate(rates):
        if rate > 1:
            taps = tf.unstack(kernel, axis=axis)
            gap = [tf.zeros_like(taps[0])] * (rate - 1)
            kernel = tf.stack([part for tap in taps for part in (*gap, tap)][rate - 1 :], axis)
    return kernel
