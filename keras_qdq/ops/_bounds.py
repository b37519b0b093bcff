"""Computes a grid from the range of a tensor, in plain TensorFlow.

`kernels/grid.h` does the same in C++.

`bounds` is a float32 tensor of shape `[2]` or `[2, channels]` that holds `(min <= 0, max >= 0)`.
Bounds of exactly `(0, 0)` are *unseen*: no data has been observed. `(0, ZEROS_ONLY)` means that
only zeros have been observed. Both are called *blank*, since they say nothing about the magnitude
of the data.
"""

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.ops import _arithmetic
from keras_qdq.ops._arithmetic import clip, divide, round_straight_through, tangent

ZEROS_ONLY = 1e-30
_FLOAT32 = np.finfo(np.float32)


def is_unseen(bounds: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.equal(bounds, 0.0), axis=0)


def is_blank(bounds: tf.Tensor) -> tf.Tensor:
    low, high = tf.unstack(bounds, 2)
    return high - low <= ZEROS_ONLY


def unite(bounds: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Returns the smallest bounds that cover both. In a tie the gradient goes to `bounds`."""
    (low, high), (other_low, other_high) = tf.unstack(bounds, 2), tf.unstack(other, 2)
    return tf.stack([tf.minimum(low, other_low), tf.maximum(high, other_high)])


def widest(stacked: tf.Tensor) -> tf.Tensor:
    """Returns the union of many bounds, which are stacked along a new first axis."""
    lows, highs = tf.unstack(stacked, axis=1)
    return tf.stack([tf.reduce_min(lows, axis=0), tf.reduce_max(highs, axis=0)])


def from_extremes(least: tf.Tensor, greatest: tf.Tensor) -> tf.Tensor:
    """Returns the bounds of data with these extremes. `least > greatest` stands for no data."""
    low = clip(tf.cast(least, tf.float32), _FLOAT32.min, 0.0)
    high = clip(tf.cast(greatest, tf.float32), 0.0, _FLOAT32.max)
    zeros_only = (least <= greatest) & (high - low <= ZEROS_ONLY)
    return tf.stack([tf.where(zeros_only, 0.0, low), tf.where(zeros_only, ZEROS_ONLY, high)])


@without_autograph
def update_bounds(bounds: tf.Tensor, observed: tf.Tensor, momentum: float | None) -> tf.Tensor:
    """Returns the bounds updated with the range of one batch.

    The update is a moving average, or a running min and max if `momentum` is None.
    """
    bounds = tf.convert_to_tensor(bounds, tf.float32)
    observed = tf.convert_to_tensor(observed, tf.float32)
    if momentum is None:
        moved = unite(bounds, observed)
    else:
        keep = np.float32(momentum)
        moved = bounds * keep + observed * (np.float32(1) - keep)
    return tf.where(is_unseen(observed), bounds, tf.where(is_blank(bounds), observed, moved))


def scale_for(low: tf.Tensor, high: tf.Tensor, element: IntType) -> tf.Tensor:
    """Returns the scale `(high - low) / (quant_max - quant_min)`.

    For a symmetric type, it returns the smallest scale whose grid reaches both `low` and `high`.
    """
    if not element.symmetric:  # Halved, the width cannot overflow.
        return divide(high * 0.5 - low * 0.5, _steps(element) / 2)
    scale = divide(high, _steps(element))
    if element.quant_min < 0:
        scale = tf.maximum(divide(low, float(element.quant_min)), scale)
    return scale


def zero_point_for(low: tf.Tensor, scale: tf.Tensor, element: IntType) -> tf.Tensor:
    """Returns the unrounded zero point, `quant_min - low / scale`, of an asymmetric type."""
    return float(element.quant_min) - divide(low, scale)


def _steps(element: IntType) -> np.float32:
    """Returns the number of quantization steps in a range that starts at 0."""
    return np.float32(element.quant_max) - np.float32(0 if element.symmetric else element.quant_min)


@without_autograph
def grid(bounds: tf.Tensor, element: IntType) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the float32 `(scale, zero_point)` that cover `bounds`, differentiably.

    Unseen bounds give `(0, 0)`, which means "do not quantize". Bounds too narrow to give a scale
    get the grid of `(0, 1)`.
    """
    bounds = tf.convert_to_tensor(bounds, tf.float32)
    low, high = tf.unstack(bounds, 2)
    scale = scale_for(low, high, element)
    too_narrow = is_blank(bounds) | (scale < _FLOAT32.tiny)
    scale = tf.where(too_narrow, 1 / _steps(element), tf.minimum(scale, _FLOAT32.max))
    if element.power_of_two:
        scale = tf.minimum(_arithmetic.next_power_of_two(scale), 2.0**127) + tangent(scale)

    unseen = is_unseen(bounds)
    if element.symmetric:
        return tf.where(unseen, 0.0, scale), tf.zeros_like(scale)
    zero_point = zero_point_for(tf.where(too_narrow, 0.0, low), scale, element)
    limits = float(element.quant_min), float(element.quant_max)
    zero_point = clip(round_straight_through(zero_point), *limits)
    return tf.where(unseen, 0.0, scale), tf.where(unseen, 0.0, zero_point)


def grid_in_use(
    bounds: tf.Tensor,
    new_bounds: tf.Tensor,
    shared: tf.Tensor | None,
    element: IntType,
    observe: tf.Tensor | float,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the grid of the old bounds. While observing, `new_bounds` replace blank ones."""
    if isinstance(observe, tf.Tensor) or observe:
        filled = tf.where(is_blank(bounds), tf.stop_gradient(new_bounds), bounds)
        bounds = _arithmetic.choose(observe, filled, bounds)
    return grid(bounds if shared is None else unite(bounds, shared), element)
