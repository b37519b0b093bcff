"""Dense layers and convolutions."""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.parts import Parts, Tensor
from keras_qdq._catalog.registry import add_layers, expands, linear_row
from keras_qdq._catalog.views import View, reshape_tail


class Dense(View):
    pass


class EinsumDense(Dense):
    """An einsum that is a matrix product once its axes are reordered and merged."""

    def _labels(self) -> tuple[str, str, str]:
        """The axes of input, kernel and output. A dot stands for an ellipsis."""
        x, kernel, y = self.layer.equation.replace("...", ".").replace("->", ",").split(",")
        return x, kernel, y

    def _kernel_axes(self) -> tuple[dict[str, int], dict[str, int]]:
        """The sizes of the kernel's summed axes, and of those that reach the output."""
        x, kernel, y = self._labels()
        sizes = dict(zip(kernel, self.layer.kernel.shape, strict=True))
        return {a: sizes[a] for a in x if a in sizes}, {a: sizes[a] for a in y if a in sizes}

    def _free_axes(self) -> str:
        x, kernel, _ = self._labels()
        return "".join(axis for axis in x if axis not in kernel)

    def fits(self) -> bool:
        _, kernel, y = self._labels()
        summed, kept = self._kernel_axes()
        return (
            sorted(kernel) == sorted([*summed, *kept])
            and sorted(y) == sorted([*self._free_axes(), *kept])
            and set(self.layer.bias_axes or "") <= set(kept)
        )

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        summed, kept = self._kernel_axes()
        kernel = _reorder(kernel, self._labels()[1], "".join([*summed, *kept]))
        return tf.reshape(kernel, [math.prod(summed.values()), math.prod(kept.values())])

    def bias(self) -> tf.Tensor | None:
        if (bias := super().bias()) is None:
            return None
        _, kept = self._kernel_axes()
        shape = [size if axis in self.layer.bias_axes else 1 for axis, size in kept.items()]
        return tf.reshape(tf.broadcast_to(tf.reshape(bias, shape), list(kept.values())), [-1])

    def channel_axis(self, rank: int) -> int | None:
        _, kept = self._kernel_axes()
        return rank - 1 if list(kept) == [self._labels()[2][-1]] else None

    def prepare(self, x: tf.Tensor) -> tf.Tensor:
        summed, _ = self._kernel_axes()
        x = _reorder(x, self._labels()[0], self._free_axes() + "".join(summed))
        return reshape_tail(x, len(summed), [math.prod(summed.values())])

    def restore(self, y: tf.Tensor) -> tf.Tensor:
        _, kept = self._kernel_axes()
        y = reshape_tail(y, 1, list(kept.values()))
        return _reorder(y, self._free_axes() + "".join(kept), self._labels()[2])


def passing_axes(layer: keras.Operation) -> int:
    """How many leading axes an `EinsumDense` passes on, if its `output_shape` hides their sizes."""
    if type(layer) is not layers.EinsumDense or None not in layer.partial_output_shape:
        return 0
    x, kernel, y = layer.equation.replace("->", ",").split(",")
    lead = x[: next((n for n in range(len(x)) if x[n] != y[n : n + 1]), len(x))]
    is_plain = "." not in x and not set(lead) & {*kernel, *(layer.bias_axes or "")}
    return len(lead) if is_plain and set(x[len(lead) :] + y[len(lead) :]) <= set(kernel) else 0


def keeping_sizes(layer: layers.EinsumDense) -> dict[str, object]:
    """The changes to the config of such a layer with which it keeps them."""
    if not (count := passing_axes(layer)):
        return {}
    x, kernel, y = layer.equation.replace("->", ",").split(",")
    equation = f"...{x[count:]},{kernel}->...{y[count:]}"
    return {"equation": equation, "output_shape": layer.partial_output_shape[count - 1 :]}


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
        return ops.conv(x, kernel, **self.options())

    def taps(self, sizes: tuple[int, ...]) -> np.ndarray:
        # A kernel with one channel for each tap copies the numbers of the positions that it meets.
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


add_layers(linear_row(Dense), "Dense")
add_layers(linear_row(EinsumDense), "EinsumDense")
add_layers(linear_row(Conv), "Conv1D Conv2D Conv3D")
add_layers(linear_row(DepthwiseConv), "DepthwiseConv1D DepthwiseConv2D")
add_layers(linear_row(ConvTranspose), "Conv1DTranspose Conv2DTranspose Conv3DTranspose")


@expands(layers.SeparableConv1D, layers.SeparableConv2D, holds_kernels=True)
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
    """The kernel with zeros between its taps, for an op that has no dilation."""
    for axis, rate in enumerate(rates):
        if rate > 1:
            taps = tf.unstack(kernel, axis=axis)
            gap = [tf.zeros_like(taps[0])] * (rate - 1)
            kernel = tf.stack([part for tap in taps for part in (*gap, tap)][rate - 1 :], axis)
    return kernel


def _reorder(x: tf.Tensor, labels: str, wanted: str) -> tf.Tensor:
    if labels == wanted:
        return x
    ellipsis = "".join(str(n) for n in range(len(x.shape) - len(labels) + 1))
    labels, wanted = labels.replace(".", ellipsis), wanted.replace(".", ellipsis)
    return tf.transpose(x, [labels.index(axis) for axis in wanted])
