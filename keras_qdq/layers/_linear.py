"""One view of every layer that multiplies by a kernel and adds a bias.

In this view the output channels come last, in the kernel and in the result.
"""

import dataclasses
import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import ops


@dataclasses.dataclass(frozen=True)
class Linear:
    layer: keras.Layer

    def fits(self) -> bool:
        """Whether this layer's settings allow the view."""
        return True

    def kernel(self) -> tf.Tensor | None:
        """The kernel, with any LoRA factors merged in."""
        return self.arrange(
            tf.cast(tf.convert_to_tensor(self.layer.kernel), self.layer.variable_dtype)
        )

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        """Rearranges a tensor of the shape of the layer's kernel."""
        return kernel

    def gain(self) -> tf.Tensor | None:
        """A factor for each channel, applied before the bias."""
        return None

    def bias(self) -> tf.Tensor | None:
        bias = self.layer.bias
        return None if bias is None else tf.convert_to_tensor(bias)

    def channel_axis(self, rank: int) -> int | None:
        """Where the layer's own output has its channels; None if they span several axes."""
        return rank - 1

    def prepare(self, x: tf.Tensor) -> tf.Tensor:
        """Rearranges the layer's input so that its channels come last."""
        return _move_axis(x, self.channel_axis(len(x.shape)), len(x.shape) - 1)

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return ops.matmul(x, kernel)

    def restore(self, y: tf.Tensor) -> tf.Tensor:
        """Rearranges the result as the layer would return it."""
        return _move_axis(y, len(y.shape) - 1, self.channel_axis(len(y.shape)))


class Dense(Linear):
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


class Conv(Linear):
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


class DepthwiseConv(Conv):
    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(kernel, [*self.layer.kernel_size, -1])

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        options = {**self.options(), "strides": tuple(self.layer.strides)}
        return ops.depthwise_conv(x, tf.reshape(kernel, self.layer.kernel.shape), **options)


class ConvTranspose(Conv):
    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matrix_transpose(kernel)

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # Without oneDNN, TensorFlow has no dilated transposed convolution on a CPU.
        kernel = dilated(tf.linalg.matrix_transpose(kernel), self.layer.dilation_rate)
        options = {**self.options(), "dilation_rate": 1}
        return ops.conv_transpose(x, kernel, output_padding=self.layer.output_padding, **options)


class Scaling(Linear):
    """A gain and a bias for each channel. Devices run it as a 1x1 depthwise convolution."""

    def kernel(self) -> None:
        return None

    def gain(self) -> tf.Tensor | None:
        gain = self.layer.gain
        return None if gain is None else tf.convert_to_tensor(gain)

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return x * kernel


class BatchNorm(Scaling):
    """Batch norm with no layer to fold into. It is folded into the identity."""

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


def dilated(kernel: tf.Tensor, rates: Sequence[int]) -> tf.Tensor:
    """The kernel with zeros between its taps, for an op that has no dilation."""
    for axis, rate in enumerate(rates):
        if rate > 1:
            taps = tf.unstack(kernel, axis=axis)
            gap = [tf.zeros_like(taps[0])] * (rate - 1)
            kernel = tf.stack([part for tap in taps for part in (*gap, tap)][rate - 1 :], axis)
    return kernel


def dimensions(x: tf.Tensor) -> list[int | tf.Tensor]:
    """The shape of `x`, with a tensor only for each size that is unknown."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def reshape_tail(x: tf.Tensor, count: int, sizes: list[int]) -> tf.Tensor:
    """Reshapes the last `count` axes to `sizes`, by a constant shape where that is possible."""
    head = list(x.shape)[: len(x.shape) - count]
    if list(x.shape) == head + sizes:
        return x
    if head.count(None) > 1:
        return tf.reshape(x, dimensions(x)[: len(head)] + sizes)
    return tf.reshape(x, [-1 if size is None else size for size in head] + sizes)


def _move_axis(x: tf.Tensor, source: int | None, destination: int | None) -> tf.Tensor:
    return x if source == destination else ops.moveaxis(x, source, destination)


def _reorder(x: tf.Tensor, labels: str, wanted: str) -> tf.Tensor:
    if labels == wanted:
        return x
    ellipsis = "".join(str(n) for n in range(len(x.shape) - len(labels) + 1))
    labels, wanted = labels.replace(".", ellipsis), wanted.replace(".", ellipsis)
    return tf.transpose(x, [labels.index(axis) for axis in wanted])
