"""Linear layers as the few TensorFlow ops that runtimes have integer kernels for.

Every convolution becomes one two-dimensional, channels-last op, with its dilation as an attribute.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_qdq.layers import _linear
from keras_qdq.layers._linear import dimensions

Finish = Callable[[tf.Tensor], tf.Tensor]


def multiply(view: _linear.Linear, x: tf.Tensor, kernel: tf.Tensor, finish: Finish) -> tf.Tensor:
    """`view.multiply(x, kernel)`, with `finish` applied right behind the op that takes the kernel.

    `kernel` is an eager tensor, so that the op's kernel is a constant in its final layout.
    """
    if isinstance(view, _linear.Dense):
        return finish(tf.matmul(x, kernel))
    if isinstance(view, _linear.Scaling):
        return _scale(x, kernel, finish)
    rank = view.layer.rank
    if rank == 3 and isinstance(view, _linear.ConvTranspose):
        return finish(view.multiply(x, kernel))
    if rank == 3:
        return _convolve_volume(view, x, kernel, finish)
    if rank == 1:
        y = _convolve(view, tf.expand_dims(x, 1), _reshaped(kernel, [1, *kernel.shape]))
        return tf.squeeze(finish(y), 1)
    return finish(_convolve(view, x, kernel))


def sum_of_squares(x: tf.Tensor) -> tf.Tensor:
    """Over the last axis, as a matrix product, which sums in 32 bits."""
    rows = tf.reshape(x, [-1, 1, x.shape[-1]])
    return reshape_like(tf.matmul(rows, rows, transpose_b=True), x, [1])


def _reshaped(kernel: tf.Tensor, shape: list[int]) -> tf.Tensor:
    with tf.init_scope():
        return tf.reshape(kernel, shape)


def reshape_like(y: tf.Tensor, x: tf.Tensor, tail: list[int]) -> tf.Tensor:
    """`y` with the shape of `x`, but for the last axis."""
    head = list(x.shape[:-1])
    if head.count(None) > 1:
        return tf.reshape(y, dimensions(x)[:-1] + tail)
    return tf.reshape(y, [-1 if size is None else size for size in head] + tail)


def _scale(x: tf.Tensor, gain: tf.Tensor, finish: Finish) -> tf.Tensor:
    channels = gain.shape[-1]
    image = x if len(x.shape) == 4 else tf.reshape(x, [-1, 1, 1, channels])
    y = tf.raw_ops.DepthwiseConv2dNative(
        input=image, filter=_reshaped(gain, [1, 1, channels, 1]), strides=[1] * 4, padding="VALID"
    )
    return finish(y) if image is x else reshape_like(finish(y), x, [channels])


def _convolve(view: _linear.Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    layer = view.layer
    # A missing height is 1, but some depthwise kernels want both strides alike.
    strides, dilations = ([1, *(v[-2:] * 2)[:2], 1] for v in (layer.strides, layer.dilation_rate))
    padding = "SAME" if layer.padding == "same" else "VALID"
    if isinstance(view, _linear.ConvTranspose):
        return _convolve_transposed(layer, x, kernel)
    if isinstance(view, _linear.DepthwiseConv):
        kernel = _reshaped(kernel, [*kernel.shape[:2], x.shape[-1], -1])
        return tf.raw_ops.DepthwiseConv2dNative(
            input=x, filter=kernel, strides=strides, padding=padding, dilations=dilations
        )
    return tf.raw_ops.Conv2D(
        input=x, filter=kernel, strides=strides, padding=padding, dilations=dilations
    )


def _convolve_transposed(layer: tf.Module, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    strides, dilations = ((1, *values)[-2:] for values in (layer.strides, layer.dilation_rate))
    extra = (None, None, *(layer.output_padding or ()))[-2:]
    with tf.init_scope():
        kernel = tf.linalg.matrix_transpose(_linear.dilated(kernel, dilations))
    batch, *sizes, _ = dimensions(x)
    for axis, (stride, taps) in enumerate(zip(strides, kernel.shape, strict=False)):
        if extra[axis] is None:
            sizes[axis] = sizes[axis] * stride + (layer.padding != "same") * max(taps - stride, 0)
        else:
            trimmed = 2 * (taps // 2) if layer.padding == "same" else 0
            sizes[axis] = (sizes[axis] - 1) * stride + taps - trimmed + extra[axis]
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=[batch, *sizes, kernel.shape[2]],
        filter=kernel,
        out_backprop=x,
        strides=[1, *strides, 1],
        padding=layer.padding.upper(),
    )


def _convolve_volume(
    view: _linear.Linear, x: tf.Tensor, kernel: tf.Tensor, finish: Finish
) -> tf.Tensor:
    """Moves the depth into the batch, and the kernel's taps in depth into the channels."""
    layer = view.layer
    if None in x.shape[1:]:
        return finish(view.multiply(x, kernel))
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
    with tf.init_scope():
        kernel = tf.transpose(kernel, [1, 2, 3, 0, 4])
        kernel = tf.reshape(kernel, [*kernel.shape[:2], -1, kernel.shape[-1]])
    y = finish(_convolve(view, tf.reshape(x, [-1, height, width, channels * taps]), kernel))
    return tf.reshape(y, [-1, planes, *y.shape[1:]])
