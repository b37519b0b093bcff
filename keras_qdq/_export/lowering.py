"""Linear layers as the few TensorFlow ops that runtimes have integer kernels for.

Every convolution becomes one two-dimensional, channels-last op, with its dilation as an attribute.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_qdq._catalog.linear import ConvTranspose, dilated
from keras_qdq._catalog.views import View, dimensions, reshape_like

Multiply: TypeAlias = Callable[[Callable[[np.ndarray], tf.Tensor], np.ndarray], tf.Tensor]
"""Gets the one op that takes the kernel, and the kernel as `[*taps, inputs, outputs]`."""


def lower(view: View, x: tf.Tensor, kernel: np.ndarray, multiply: Multiply) -> tf.Tensor:
    """`view.multiply(x, kernel)`. It only moves the kernel's values, and pads them with zeros."""
    if view.product == "dense":
        return multiply(functools.partial(tf.matmul, x), kernel)
    if view.product == "scaling":
        return _scale(x, kernel, multiply)
    rank = view.layer.rank
    if isinstance(view, ConvTranspose):
        with tf.init_scope():
            kernel = np.asarray(dilated(kernel, view.layer.dilation_rate))
        if rank == 3:
            return multiply(functools.partial(view.multiply_undilated, x), kernel)
    elif view.product == "depthwise":
        kernel = kernel[..., None, :]
    if rank == 3:
        return _convolve_volume(view, x, kernel, multiply)
    if rank == 1:
        return tf.squeeze(_convolve(view, tf.expand_dims(x, 1), kernel[None], multiply), 1)
    return _convolve(view, x, kernel, multiply)


def lower_to_dense(x: tf.Tensor, kernel: np.ndarray, multiply: Multiply) -> tf.Tensor:
    """A 1x1 convolution as a dense layer."""
    return multiply(functools.partial(tf.matmul, x), kernel.reshape(kernel.shape[-2:]))


def lower_to_pointwise(x: tf.Tensor, kernel: np.ndarray, multiply: Multiply) -> tf.Tensor:
    """A dense layer as a 1x1 convolution."""
    image = tf.reshape(x, [1, 1, -1, kernel.shape[0]])
    y = multiply(lambda taps: tf.nn.conv2d(image, taps, 1, "VALID"), kernel[None, None])
    return reshape_like(y, x, [kernel.shape[1]])


def lower_by_phases(view: View, x: tf.Tensor, kernel: np.ndarray, multiply: Multiply) -> tf.Tensor:
    """A transposed convolution as a plain one, with a set of channels for each phase of the stride.

    Output `q * stride + r` is the sum over `j` of `x[q - j] * kernel[j * stride + r]`.
    """
    layer, channels = view.layer, kernel.shape[-1]
    with tf.init_scope():
        kernel = np.asarray(dilated(kernel, layer.dilation_rate))
    image, kernel = (tf.expand_dims(x, 1), kernel[None]) if layer.rank == 1 else (x, kernel)
    strides, reach = np.array((1, *layer.strides)[-2:]), np.array(kernel.shape[:2])
    first = np.array(transposed_size(view, [1, 1]))
    cropped = np.maximum(reach - first, 0) // 2 * (layer.padding == "same")
    lead = -cropped % strides  # These zeros make the crop a whole number of strides.
    taps, skipped = -(-(reach + lead) // strides), (cropped + lead) // strides
    groups = -(-first // strides)
    kernel = np.pad(
        kernel, [*zip(lead, taps * strides - reach - lead, strict=True), (0, 0), (0, 0)]
    )
    kernel = kernel.reshape(taps[0], strides[0], taps[1], strides[1], -1, channels)[::-1, :, ::-1]
    kernel = kernel.transpose(0, 2, 4, 1, 3, 5).reshape(*taps, -1, strides.prod() * channels)
    padding = np.stack([taps - 1 - skipped, groups + skipped - 1], 1)
    padded = tf.pad(image, [(0, 0), *padding, (0, 0)])
    y = multiply(lambda taps: tf.nn.conv2d(padded, taps, 1, "VALID"), kernel)
    height, width = (n + int(g) - 1 for n, g in zip(dimensions(image)[1:3], groups, strict=True))
    down, across = strides.tolist()
    y = tf.transpose(tf.reshape(y, [-1, width, down, across * channels]), [0, 2, 1, 3])
    y = tf.reshape(y, [-1, height * down, width * across, channels])
    if (excess := groups * strides - first).any():
        y = y[:, : -excess[0] or None, : -excess[1] or None]
    return tf.squeeze(y, 1) if layer.rank == 1 else y


def _scale(x: tf.Tensor, gain: np.ndarray, multiply: Multiply) -> tf.Tensor:
    image = x if len(x.shape) == 4 else tf.reshape(x, [-1, 1, 1, gain.size])
    op = functools.partial(_depthwise, image, strides=[1] * 4, padding="VALID")
    y = multiply(op, gain.reshape(1, 1, 1, -1))
    return y if image is x else reshape_like(y, x, [gain.size])


def _depthwise(x: tf.Tensor, kernel: np.ndarray, /, **geometry: object) -> tf.Tensor:
    kernel = kernel.reshape(*kernel.shape[:2], x.shape[-1], -1)
    return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, **geometry)


def _convolve(view: View, x: tf.Tensor, kernel: np.ndarray, multiply: Multiply) -> tf.Tensor:
    layer = view.layer
    if view.product == "transposed":
        return multiply(functools.partial(_convolve_transposed, view, x), kernel)
    # A missing height is 1, but some depthwise kernels want both strides alike.
    strides, dilations = ([1, *(v[-2:] * 2)[:2], 1] for v in (layer.strides, layer.dilation_rate))
    padding = "SAME" if layer.padding == "same" else "VALID"
    geometry = {"strides": strides, "padding": padding, "dilations": dilations}
    if view.product == "depthwise":
        return multiply(functools.partial(_depthwise, x, **geometry), kernel)
    return multiply(lambda taps: tf.raw_ops.Conv2D(input=x, filter=taps, **geometry), kernel)


def transposed_size(view: View, sizes: list[Any]) -> list[Any]:
    """The height and width that a transposed convolution makes of an image's."""
    layer = view.layer
    shape = layer.compute_output_shape((1,) * (layer.rank + 2))
    from_one = (1, *(shape[1:-1] if layer.data_format == "channels_last" else shape[2:]))[-2:]
    growth = zip(sizes, (1, *layer.strides)[-2:], from_one, strict=True)
    return [(size - 1) * stride + first for size, stride, first in growth]


def _convolve_transposed(view: View, x: tf.Tensor, kernel: np.ndarray) -> tf.Tensor:
    batch, *sizes, _ = dimensions(x)
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=[batch, *transposed_size(view, sizes), view.layer.filters],
        filter=kernel.swapaxes(-1, -2),
        out_backprop=x,
        strides=[1, *(1, *view.layer.strides)[-2:], 1],
        padding=view.layer.padding.upper(),
    )


def _convolve_volume(view: View, x: tf.Tensor, kernel: np.ndarray, multiply: Multiply) -> tf.Tensor:
    """Moves the depth into the batch, and the kernel's taps in depth into the channels."""
    layer = view.layer
    if None in x.shape[1:]:
        return multiply(functools.partial(view.multiply, x), kernel)
    _, depth, height, width, channels = x.shape
    taps, stride, dilation = kernel.shape[0], layer.strides[0], layer.dilation_rate[0]
    reach = (taps - 1) * dilation + 1
    is_same = layer.padding == "same"
    planes = -(-depth // stride) if is_same else (depth - reach) // stride + 1
    span = (planes - 1) * stride + 1
    missing = max(span + reach - 1 - depth, 0)
    x = tf.reshape(x, [-1, depth, height * width * channels])
    x = tf.pad(x, [[0, 0], [missing // 2, missing - missing // 2], [0, 0]])
    x = tf.stack([x[:, t * dilation : t * dilation + span : stride] for t in range(taps)], axis=-1)
    kernel = kernel.transpose(1, 2, 3, 0, 4).reshape(*kernel.shape[1:3], -1, kernel.shape[-1])
    y = _convolve(view, tf.reshape(x, [-1, height, width, channels * taps]), kernel, multiply)
    return tf.reshape(y, [-1, planes, *y.shape[1:]])
