"""One view of every layer that multiplies by a kernel and adds a bias: `x @ kernel + bias`.

In this view the output channels come last, in the kernel and in the result.
"""

import dataclasses
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_qdq._internals import keras_api
from keras_qdq.ops._matmul import training_matmul

VIEWS: dict[str, type["View"]] = {}
"""The views, by class name. Saved plans hold these names, so they must never change."""


@dataclasses.dataclass(frozen=True)
class View:
    layer: keras.Layer

    product: ClassVar[str] = "dense"
    """What a device runs: "dense", "conv", "depthwise", "transposed" or "scaling"."""
    kernel_axis: ClassVar[int] = -1
    """The axis of the output channels in the layer's own kernel."""
    is_batch_norm: ClassVar[bool] = False
    is_table: ClassVar[bool] = False
    """Whether the kernel is an embedding table, and must be rounded as the embedding rounds it."""

    @classmethod
    def has_kernel(cls) -> bool:
        return cls.product != "scaling"

    def fits(self) -> bool:
        """Whether this layer's settings allow the view. To allow more, add another view."""
        return True

    def is_pointwise(self) -> bool:
        """Whether the layer is a convolution that computes the same as a dense layer."""
        return False

    def kernel(self) -> tf.Tensor | None:
        kernel = tf.convert_to_tensor(self.stored_kernel())
        return self.arrange(tf.cast(kernel, self.layer.variable_dtype))

    def stored_kernel(self) -> Any:
        """Returns the kernel in the layer's own layout, with any LoRA factors merged in."""
        return self.layer.kernel

    def kernel_variable(self) -> keras.Variable:
        """Returns the kernel's variable. With LoRA, that is the base weight without the factors."""
        return next(iter(keras_api.lora_weights(self.layer) or [self.stored_kernel()]))

    def arrange(self, kernel: tf.Tensor) -> tf.Tensor:
        """Rearranges a tensor from the layout of the layer's kernel into the layout of the view."""
        return kernel

    def put_back(self, kernel: Any, stored: Any) -> np.ndarray:
        """Undoes `arrange`. `stored` supplies what the view leaves out, such as other gates."""
        values = np.asarray(stored).copy()
        values.put(self.arrange(tf.reshape(tf.range(values.size), values.shape)), kernel)
        return values

    def gain(self) -> tf.Tensor | None:
        """Returns the factor for each channel that is applied before the bias, if there is one."""
        return None

    def bias(self) -> tf.Tensor | None:
        bias = self.layer.bias
        return None if bias is None else tf.convert_to_tensor(bias)

    def channel_axis(self, rank: int) -> int | None:
        """Returns the channel axis of the layer's output, or None if the channels span several."""
        return rank - 1

    def count_channels(self, kernel: tf.Tensor | None, output_shape: Any) -> int:
        axis = self.channel_axis(len(output_shape))
        return output_shape[axis] if kernel is None else kernel.shape[-1]

    def prepare(self, x: tf.Tensor) -> tf.Tensor:
        """Rearranges the layer's input so that its channels come last."""
        return _move_axis(x, self.channel_axis(len(x.shape)), len(x.shape) - 1)

    def multiply(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return ops.matmul(x, kernel)

    def matrix_geometry(self) -> dict[str, Any] | None:
        """If `multiply` is one matrix product, returns its window as `ops._products` takes it."""
        return {} if self.product == "dense" or self.is_pointwise() else None

    def multiply_in_training(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.product == "dense":
            return training_matmul(x, kernel)
        if not self.is_pointwise():
            return self.multiply(x, kernel)
        # Use a matmul, since TensorFlow's gradient of a convolution takes one small product for
        # each image.
        return training_matmul(x, tf.reshape(kernel, kernel.shape[-2:]))

    def taps(self, sizes: tuple[int, ...]) -> np.ndarray | None:
        """Returns the input position that each output reads with each tap of the kernel.

        `sizes` are the input's spatial sizes. Positions count from 1, and 0 is padding. Returns
        None if each output reads only its own position.
        """
        return None

    def restore(self, y: tf.Tensor) -> tf.Tensor:
        """Rearranges the result as the layer would return it."""
        return _move_axis(y, len(y.shape) - 1, self.channel_axis(len(y.shape)))


def dimensions(x: tf.Tensor) -> list[int | tf.Tensor]:
    """Returns the shape of `x`, with an int for each known size and a tensor for each other."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def up_to_last_window(x: tf.Tensor, window: Any, strides: Any, first_axis: int = 1) -> tf.Tensor:
    """Cuts off the end of a volume that no window reaches under "same" padding.

    Without oneDNN, TensorFlow's 3-D CPU kernels shift each window by half the length of that end.
    Their own gradients, XLA and all runtimes do not shift the windows.
    """
    if len(x.shape) != 5:
        return x
    pairs = zip(
        np.broadcast_to(window, 3).tolist(), np.broadcast_to(strides, 3).tolist(), strict=True
    )
    for axis, (width, stride) in enumerate(pairs, first_axis):
        if stride > width + 1:
            end = (dimensions(x)[axis] - 1) // stride * stride + width
            x = x[(*[slice(None)] * axis, slice(end))]
    return x


def reshape_tail(x: tf.Tensor, count: int, sizes: list[int]) -> tf.Tensor:
    """Reshapes the last `count` axes to `sizes`, by a constant shape if that is possible."""
    head = list(x.shape)[: len(x.shape) - count]
    if list(x.shape) == head + sizes:
        return x
    if head.count(None) > 1:
        return tf.reshape(x, dimensions(x)[: len(head)] + sizes)
    return tf.reshape(x, [-1 if size is None else size for size in head] + sizes)


def _move_axis(x: tf.Tensor, source: int | None, destination: int | None) -> tf.Tensor:
    return x if source == destination else ops.moveaxis(x, source, destination)
