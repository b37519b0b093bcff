"""The float arithmetic that the kernels of all runtimes build on. It is held in float64."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq.ops._arithmetic import divide
from keras_qdq.ops._types import TensorLike


def as_float64(x: TensorLike) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float64), tf.float64)


def round_to_float32(x: TensorLike) -> tf.Tensor:
    """Rounds to float32, and returns the result in float64.

    Applied to one product, quotient or sum, this gives float32's own result. Unlike plain float32
    arithmetic, no graph optimizer reorders it.
    """
    return as_float64(tf.cast(as_float64(x), tf.float32))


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
    return keras.ops.average_pool(x, window, strides, padding, layout)


def resize(x: tf.Tensor, sizes: Any, positions: Callable[..., Any], **attrs: Any) -> tf.Tensor:
    """Interpolates an image linearly. `positions(old, new)` says where each result is read."""
    for axis, size in enumerate(sizes, 2 if attrs.get("channels_first") else 1):
        old = attrs["shapes"][0][axis]
        at = np.clip(positions(old, size), 0, old - 1).astype(np.float64)
        before = at.astype(np.int32)
        left, right = (tf.gather(x, np.minimum(before + n, old - 1), axis=axis) for n in (0, 1))
        x = left + (right - left) * (at - before).reshape(-1, *[1] * (3 - axis))
    return x
