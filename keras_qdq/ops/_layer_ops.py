"""The ops that layers are made of. Each runs natively where it can, and portably elsewhere.

`_bounds` explains `bounds`. Tensors may be float16, bfloat16, float32 or float64. Axes count as in
NumPy, and `axis=None` treats the whole tensor as one channel.
"""

import math

import tensorflow as tf

from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.ops import _portable
from keras_qdq.ops._bounds import ZEROS_ONLY, grid, update_bounds
from keras_qdq.ops._types import Affine, IntFormat, Quantization, compute_dtype

__all__ = [
    "ZEROS_ONLY",
    "Affine",
    "IntFormat",
    "Quantization",
    "channel_moments",
    "finite_bounds",
    "grid",
    "quantize",
    "snap",
    "update_bounds",
]


@without_autograph
def finite_bounds(x: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """The bounds of the finite values of `x`; unseen where it has none. No gradient."""
    x = tf.convert_to_tensor(x)
    return _portable.finite_bounds(x, axis)


@without_autograph
def channel_moments(x: tf.Tensor, live: tf.Tensor | float) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and biased variance over all but the last axis. No gradient.

    Both are zeros when `x` is empty, or when `live` is 0, which costs the native op no work.
    """
    x, live = tf.convert_to_tensor(x), _as(live, tf.float32)
    return _portable.channel_moments(x, live)


@without_autograph
def snap(
    x: tf.Tensor,
    scale: tf.Tensor | float,
    zero_point: tf.Tensor | float,
    *,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
    round_mode: str = "HALF_TO_EVEN",
    gradient: str = "mask",
) -> tf.Tensor:
    """`(clip(round(x / scale) + zero_point, quant_min, quant_max) - zero_point) * scale`.

    A channel whose scale is 0 passes through unchanged. `gradient` is one of:

    - `"identity"`: all of it goes to `x`.
    - `"mask"`: it goes to `x` inside the grid's range, ends included.
    - `"learned"`: as `"mask"`, and `scale` and `zero_point` get the gradients of LSQ and LSQ+.
    """
    x = tf.convert_to_tensor(x)
    dtype = compute_dtype(x.dtype)
    scale, zero_point = _as(scale, dtype), _as(zero_point, dtype)
    return _portable.snap(
        x,
        scale,
        zero_point,
        quant_min=quant_min,
        quant_max=quant_max,
        axis=axis,
        round_mode=round_mode,
        gradient=gradient,
    )


@without_autograph
def quantize(
    x: tf.Tensor,
    bounds: tf.Tensor,
    fmt: IntFormat,
    *,
    axis: int | None = None,
    enabled: tf.Tensor | float = 1.0,
    observe: tf.Tensor | float = 0.0,
    momentum: float | None = None,
    shared: tf.Tensor | None = None,
    clamp: tuple[float, float] = (-math.inf, math.inf),
    affine: Affine | None = None,
    gradient: str = "mask",
) -> Quantization:
    """Batch norm or bias, ReLU, observer and quantizer, natively in one pass over `x`.

    The grid comes from the bounds as they were before this batch. Only blank channels, while
    observing, use the batch's own, at the cost of a second pass.

    Args:
        x: The tensor.
        bounds: Its range so far.
        fmt: The integers to round to.
        axis: The axis that has one range per channel.
        enabled: 0 or 1. At 0 nothing is rounded, and the returned scale is 0.
        observe: 0 or 1. At 1 the returned bounds take in this batch, as in `update_bounds`.
        momentum: See `update_bounds`.
        shared: Bounds that the grid must cover as well.
        clamp: Limits, rounded to float32, to clip to after `affine`, with a ReLU's gradient.
        affine: Applied first. Needs `axis=None`.
        gradient: As in `snap`. `"learned"` reaches `bounds` and `shared` through `grid`.
    """
    x, bounds = tf.convert_to_tensor(x), _as(bounds, tf.float32)
    shared = None if shared is None else _as(shared, tf.float32)
    enabled, observe = (_as(f, tf.float32) if _is_tensor(f) else f for f in (enabled, observe))
    if affine is not None:
        dtype = compute_dtype(x.dtype)
        affine = Affine(*(None if field is None else _as(field, dtype) for field in affine))
    return _portable.quantize(
        x,
        bounds,
        fmt,
        axis=axis,
        enabled=enabled,
        observe=observe,
        momentum=momentum,
        shared=shared,
        clamp=clamp,
        affine=affine,
        gradient=gradient,
    )


def _is_tensor(flag: object) -> bool:
    return not isinstance(flag, int | float)


def _as(value: object, dtype: tf.DType) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)
