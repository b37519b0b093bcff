"""The portable implementation, in plain TensorFlow, of the ops that `_layer_ops` documents.

Gradients come from adding `tangent` terms, which are zero, to values that carry no gradient. So
forward mode, higher-order derivatives, vectorization and SavedModel work with no extra code.
"""

import math

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq.ops import _arithmetic, _bounds
from keras_qdq.ops._arithmetic import (
    along,
    choose,
    clip,
    computed_once,
    is_finite,
    other_axes,
    round_to_integer,
    tangent,
    values_only,
)
from keras_qdq.ops._types import Affine, Quantization, compute_dtype


def widen(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, compute_dtype(x.dtype))


def finite_reach(x: tf.Tensor, axis: int | None) -> tf.Tensor:
    """Returns the greatest finite value of `-x` and of `x` in one reduction, or -inf if none."""
    x = tf.stop_gradient(widen(x))
    both = tf.where(is_finite(x), tf.stack([-x, x]), tf.constant(-math.inf, x.dtype))
    if (axes := other_axes(x, axis)) is None:
        return tf.reduce_max(tf.reshape(both, [2, -1]), 1)
    return tf.reduce_max(both, tf.convert_to_tensor(axes, tf.int32) + 1)


def finite_extremes(x: tf.Tensor, axis: int | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the least and the greatest finite value, or `(inf, -inf)` if there is none."""
    negated_low, high = tf.unstack(finite_reach(x, axis), 2)
    return -negated_low, high


def finite_bounds(x: tf.Tensor, axis: int | None) -> tf.Tensor:
    return _bounds.from_extremes(*finite_extremes(x, axis))


def channel_moments(x: tf.Tensor, live: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    x = tf.stop_gradient(widen(x))
    axes = other_axes(x, -1)
    # The second pass also corrects the rounding error of the first.
    guess = tf.reduce_mean(x, axes)
    error = tf.reduce_mean(x - guess, axes)
    variance = tf.maximum(tf.reduce_mean(tf.square(x - guess), axes) - tf.square(error), 0.0)
    wanted, zero = tf.not_equal(live, 0.0) & (tf.size(x, tf.int64) > 0), tf.zeros([], x.dtype)
    return tf.where(wanted, guess + error, zero), tf.where(wanted, variance, zero)


def activate(x: tf.Tensor, affine: Affine | None, clamp: tuple[float, float]) -> tf.Tensor:
    """Returns `clip(x * gain + offset, *clamp)` in the compute type, with a ReLU's gradient."""
    t = widen(x)
    if affine is not None:
        if affine.live is not None and not values_only.get():
            t -= _batch_statistics_tangent(t, affine)
        if affine.gain is not None:
            t *= affine.gain
        t += affine.offset
    low, high = (tf.cast(tf.constant(limit, tf.float32), t.dtype) for limit in clamp)
    if clamp[1] < math.inf:
        t = tf.where(t >= high, high, t)
    if clamp[0] > -math.inf:
        t = tf.where(t <= low, low, t)
    return t


def _batch_statistics_tangent(x: tf.Tensor, affine: Affine) -> tf.Tensor:
    """Returns zeros with the gradient that reaches `x` through the batch's mean and variance."""
    live = tf.not_equal(affine.live, 0.0) & is_finite(x)
    axes, zero = other_axes(x, -1), tf.zeros([], x.dtype)
    change = tf.where(live, tangent(x), zero)
    centered = tf.stop_gradient(tf.where(live, x - affine.mean, zero))
    weight = tf.stop_gradient(tf.where(live, centered * affine.inverse_variance, zero))
    return tf.reduce_mean(change, axes) + weight * tf.reduce_mean(change * centered, axes)


def snap(
    x: tf.Tensor,
    scale: tf.Tensor,
    zero_point: tf.Tensor,
    element: IntType,
    axis: int | None,
    gradient: str,
) -> tf.Tensor:
    t = widen(x)
    free_scale = along(scale, t, axis)
    free_zero_point = along(_arithmetic.round_straight_through(zero_point), t, axis)
    scale, zero_point = tf.stop_gradient(free_scale), tf.stop_gradient(free_zero_point)
    low, high = float(element.quant_min) - zero_point, float(element.quant_max) - zero_point
    zero = tf.zeros([], t.dtype)

    exact = _arithmetic.divide(tf.stop_gradient(t), scale)
    steps = tf.stop_gradient(clip(round_to_integer(exact, element.round_mode), low, high))
    y = steps * scale
    if values_only.get():
        pass
    elif gradient == "identity":
        y = with_gradient_of(t, y)
    else:
        inside = (t >= low * scale) & (t <= high * scale)
        y += tf.where(inside, tangent(t), zero)
        if gradient == "learned":
            y += tangent(free_scale) * tf.where(inside, steps - exact, steps)
            y -= tangent(free_zero_point) * tf.where(inside, zero, scale)
    return tf.cast(tf.where(tf.equal(scale, 0.0), t, y), x.dtype)


@tf.custom_gradient
def with_gradient_of(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, object]:
    """Returns `y`, and sends its whole gradient to `x`. Unlike `tangent`, it allows inf in `x`."""
    return tf.identity(y), lambda dy: (dy, None)


def quantize(
    x: tf.Tensor,
    bounds: tf.Tensor,
    element: IntType,
    axis: int | None,
    enabled: tf.Tensor | float,
    observe: tf.Tensor | float,
    momentum: float | None,
    shared: tf.Tensor | None,
    clamp: tuple[float, float],
    affine: Affine | None,
    gradient: str,
) -> Quantization:
    t = activate(x, affine, clamp)
    new_bounds = bounds
    if isinstance(observe, tf.Tensor) or observe:
        updated = _bounds.update_bounds(bounds, finite_bounds(t, axis), momentum)
        new_bounds = choose(observe, updated, bounds)
    scale, zero_point = _bounds.grid_in_use(bounds, new_bounds, shared, element, observe)
    scale, zero_point = computed_once((choose(enabled, scale, tf.zeros_like(scale)), zero_point))
    y = snap(t, tf.cast(scale, t.dtype), tf.cast(zero_point, t.dtype), element, axis, gradient)
    state = (new_bounds, scale, zero_point)
    return Quantization(tf.cast(y, x.dtype), *map(tf.stop_gradient, state))
