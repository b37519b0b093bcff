"""The float arithmetic that all runtime kernels build on. Its values are held in float64."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_qdq.ops._arithmetic import divide
from keras_qdq.ops._instructions import as_float64 as as_float64
from keras_qdq.ops._instructions import round_to_float32 as round_to_float32
from keras_qdq.ops._types import TensorLike


def ratio(numerator: TensorLike, denominator: TensorLike) -> tf.Tensor:
    """Divides in float64."""
    return divide(as_float64(numerator), as_float64(denominator))


def ratio32(numerator: TensorLike, denominator: TensorLike) -> tf.Tensor:
    """Divides in float32."""
    return round_to_float32(ratio(numerator, denominator))


def product_ratio(a: TensorLike, b: TensorLike, y: TensorLike) -> tf.Tensor:
    """Returns `a * b / y`, computed in float32."""
    return ratio32(round_to_float32(as_float64(a) * as_float64(b)), y)


def window_means(x: tf.Tensor, window: Any, strides: Any, padding: Any, **attrs: Any) -> tf.Tensor:
    """Computes an `average_pool` node without rounding."""
    layout = "channels_first" if attrs.get("channels_first") else "channels_last"
    padding = "same" if padding == "same" else "valid"
    if len(window) < 3:
        return keras.ops.average_pool(x, window, strides, padding, layout)
    for axis, own in enumerate(zip(window, strides, strict=True), _first_image_axis(attrs)):
        rows = keras.ops.swapaxes(x, axis, -1)  # TensorFlow has no 3-D pooling in float64.
        *others, size = keras.ops.shape(rows)
        means = keras.ops.average_pool(
            tf.reshape(rows, (-1, size, 1)), *own, padding, "channels_last"
        )
        x = keras.ops.swapaxes(tf.reshape(means, (*others, keras.ops.shape(means)[1])), axis, -1)
    return x


def _first_image_axis(attrs: Any) -> int:
    return 2 if attrs.get("channels_first") else 1


def half_pixel_centres(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Returns where the centre of each new pixel lies among the old ones."""
    return ratio((tf.range(new) + 0.5) * old, new) - 0.5


def resize(x: tf.Tensor, positions: Callable[..., Any], **attrs: Any) -> tf.Tensor:
    """Resizes an image bilinearly. `positions(old, new)` gives each new pixel's source position."""
    for n, axis in enumerate(range(first := _first_image_axis(attrs), first + 2)):
        old = as_float64(keras.ops.shape(x)[axis])
        new = as_float64(attrs["size"][n]) if "size" in attrs else old * attrs["factors"][n]
        at = tf.clip_by_value(positions(old, new), 0, old - 1)
        neighbours = tf.floor(at), tf.minimum(tf.floor(at) + 1, old - 1)
        left, right = (tf.gather(x, tf.cast(own, tf.int32), axis=axis) for own in neighbours)
        x = left + (right - left) * tf.reshape(at - neighbours[0], [-1] + [1] * (3 - axis))
    return x
