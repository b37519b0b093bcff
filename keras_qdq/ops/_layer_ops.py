"""The ops that layers are made of. Each runs natively where it can, and portably elsewhere.

`_bounds` explains `bounds`. Tensors may be float16, bfloat16, float32 or float64. Axes count as in
NumPy, and `axis=None` treats the whole tensor as one channel.
"""

from typing import Any

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals.tf_api import in_xla, without_autograph
from keras_qdq.ops import _checks, _library, _portable
from keras_qdq.ops._arithmetic import as_tensor, computed_once
from keras_qdq.ops._bounds import (
    ZEROS_ONLY,
    from_extremes,
    grid,
    is_blank,
    unite,
    update_bounds,
    widest,
)
from keras_qdq.ops._sharing import shared_under_xla
from keras_qdq.ops._types import GRADIENTS, NO_CLAMP, Affine, Clamp, Quantization, compute_dtype


@without_autograph
def finite_bounds(x: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    """Returns the bounds of the finite values of `x`, or (0, 0) if it has none. No gradient."""
    x = _checks.float_tensor(x)
    _checks.channel_shape(x, axis)
    if native := _library.native_ops(x):
        return native.keras_qdq_finite_bounds(x, _axes(axis))
    return _portable.finite_bounds(x, axis)


@without_autograph
def channel_moments(x: tf.Tensor, live: tf.Tensor | float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean and the biased variance over all but the last axis, with no gradient.

    Both are zeros when `x` is empty or `live` is 0. The native op then does no work.
    """
    x, live = _checks.float_tensor(x), as_tensor(live, tf.float32)
    _checks.channel_shape(x, -1)
    _checks.check_shapes([], live=live)
    if native := _library.native_ops(x):
        mean, variance = native.keras_qdq_channel_moments(x, live, compute_dtype(x.dtype))
        return mean, variance
    return _portable.channel_moments(x, live)


@without_autograph
def snap(
    x: tf.Tensor,
    scale: tf.Tensor | float,
    zero_point: tf.Tensor | float,
    element: IntType,
    *,
    axis: int | None = None,
    gradient: str = "mask",
    strict: bool = False,
) -> tf.Tensor:
    """Rounds `x` to a given grid.

    The result is `(clip(round(x / scale) + zero_point, quant_min, quant_max) - zero_point) *
    scale`.

    A channel whose scale is 0 passes through unchanged, unless `strict` demands that every scale
    be positive. `gradient` is one of:

    - `"identity"`: the whole gradient goes to `x`.
    - `"mask"`: the gradient goes to `x` inside the grid's range, ends included.
    - `"learned"`: as `"mask"`, and `scale` and `zero_point` get the gradients of LSQ and LSQ+.
    """
    x = _checks.float_tensor(x)
    dtype = compute_dtype(x.dtype)
    scale, zero_point = as_tensor(scale, dtype), as_tensor(zero_point, dtype)
    _checks.check_shapes(_checks.channel_shape(x, axis), scale=scale, zero_point=zero_point)
    _checks.check_element(element)
    _checks.check_choice("gradient", gradient, GRADIENTS)
    if native := _library.native_ops(x):
        attributes = element.quant_min, element.quant_max, _axes(axis), element.round_mode
        return native.keras_qdq_snap(x, scale, zero_point, *attributes, gradient, strict)
    if strict:
        scale = _checks.per_channel("scale", scale, x, axis)
        zero_point = _checks.per_channel("zero_point", zero_point, x, axis)
        scale = _checks.nan_or_error(
            scale,
            (scale > 0) & tf.math.is_finite(scale) & tf.math.is_finite(zero_point),
            "The scale of channel {} must be positive and finite, and its zero point finite.",
        )
    shared_snap = shared_under_xla(_portable.snap)
    if gradient == "identity" and in_xla():  # No function needs to be traced for that gradient.
        scale, zero_point = tf.stop_gradient(scale), tf.stop_gradient(zero_point)
        y = shared_snap(tf.stop_gradient(x), scale, zero_point, element, axis, gradient)
        return _portable.with_gradient_of(x, y)
    return shared_snap(x, scale, zero_point, element, axis, gradient)


@without_autograph
def quantize(
    x: tf.Tensor,
    bounds: tf.Tensor,
    element: IntType,
    *,
    axis: int | None = None,
    enabled: tf.Tensor | float = 1.0,
    observe: tf.Tensor | float = 0.0,
    momentum: float | None = None,
    shared: tf.Tensor | None = None,
    clamp: Clamp = NO_CLAMP,
    affine: Affine | None = None,
    gradient: str = "mask",
) -> Quantization:
    """Applies a batch norm or bias and a ReLU, observes the range, and quantizes the result.

    The native op does all of this in one pass over `x`, since the grid comes from the bounds as
    they were before this batch. While observing, a channel with blank bounds uses the range of
    this batch instead, which costs a second pass.

    Args:
        x: The tensor.
        bounds: Its range so far.
        element: The integers to round to.
        axis: The axis that has one range per channel.
        enabled: 0 or 1. At 0 nothing is rounded, and the returned scale is 0.
        observe: 0 or 1. At 1 the returned bounds include this batch, as in `update_bounds`.
        momentum: See `update_bounds`.
        shared: Bounds that the grid must cover as well.
        clamp: Limits, rounded to float32, to clip to after `affine`, with a ReLU's gradient.
        affine: Applied first. Needs `axis=None`.
        gradient: As in `snap`. `"learned"` reaches `bounds` and `shared` through `grid`.
    """
    x, bounds = _checks.float_tensor(x), as_tensor(bounds, tf.float32)
    shared = None if shared is None else as_tensor(shared, tf.float32)
    enabled, observe = _flag(enabled), _flag(observe)
    fields = _affine_fields(affine, x, axis)
    shape = [2, *_checks.channel_shape(x, axis)]
    _checks.check_shapes(shape, bounds=bounds, **({} if shared is None else {"shared": shared}))
    _checks.check_element(element)
    _checks.check_choice("gradient", gradient, GRADIENTS)
    if momentum is not None and not 0 <= momentum <= 1:
        raise _checks.invalid(f"momentum must be None, or from 0 to 1. Received: {momentum}")
    if not clamp[0] <= clamp[1]:
        raise _checks.invalid(f"clamp must be (low, high). Received: {clamp}")

    if native := _library.native_ops(x):
        outputs = native.keras_qdq_quantize(
            x,
            bounds,
            enabled,
            observe,
            [] if shared is None else [shared],
            fields,
            **vars(element),
            axis=_axes(axis),
            gradient=gradient,
            momentum=-1.0 if momentum is None else float(momentum),
            floor=float(clamp[0]),
            ceiling=float(clamp[1]),
        )
        return Quantization(*outputs)
    affine = Affine(*fields) if fields else None
    options = axis, enabled, observe, momentum, shared, clamp, affine, gradient
    return shared_under_xla(_portable.quantize)(x, bounds, element, *options)


@without_autograph
def quantize_to_own_range(
    x: tf.Tensor, element: IntType, axis: int | None, enabled: tf.Tensor | float
) -> Quantization:
    """Quantizes `x` to its current range, as for a weight, with a straight-through gradient."""
    if not in_xla():
        blank = tf.zeros([2] if axis is None else [2, x.shape[axis] or tf.shape(x)[axis]])
        return quantize(
            x, blank, element, axis=axis, enabled=enabled, observe=1.0, gradient="identity"
        )
    result = _to_own_range(
        tf.stop_gradient(x := _checks.float_tensor(x)), element, axis, _flag(enabled)
    )
    return result._replace(y=_portable.with_gradient_of(x, result.y))


@shared_under_xla
def _to_own_range(x: tf.Tensor, element: IntType, axis: int | None, enabled: Any) -> Quantization:
    bounds = _portable.finite_bounds(x, axis)
    return _portable.quantize(
        x, bounds, element, axis, enabled, 0.0, None, None, NO_CLAMP, None, "identity"
    )


@without_autograph
@shared_under_xla
def round_and_observe(
    x: tf.Tensor,
    known_grid: tuple[tf.Tensor, tf.Tensor] | None,
    is_first: tf.Tensor | None,
    element: IntType,
    gradient: str,
    affine: Affine | None,
    clamp: Clamp,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Works like `quantize` under XLA, with a grid that is known before the batch.

    Where `is_first` is true, the batch is rounded to its own range instead. If `known_grid` is
    None, nothing is rounded. The second result is the `finite_reach` of the batch.
    """
    t = _portable.activate(x, Affine(*_affine_fields(affine, x, None)) if affine else None, clamp)
    y, reach = t, tf.cast(_portable.finite_reach(t, None), tf.float32)
    if known_grid is not None:
        if is_first is not None:
            negated_low, high = tf.unstack(reach)
            pairs = zip(grid(from_extremes(-negated_low, high), element), known_grid, strict=True)
            known_grid = computed_once(tuple(tf.where(is_first, *pair) for pair in pairs))
        scale, zero_point = (tf.cast(part, t.dtype) for part in known_grid)
        y = _portable.snap(t, scale, zero_point, element, None, gradient)
    return tf.cast(y, x.dtype), reach


def _flag(flag: tf.Tensor | float) -> tf.Tensor | float:
    return float(flag) if isinstance(flag, int | float) else as_tensor(flag, tf.float32)


def _axes(axis: int | None) -> list[int]:
    return [] if axis is None else [axis]


def _affine_fields(affine: Affine | None, x: tf.Tensor, axis: int | None) -> list[tf.Tensor]:
    """Returns the fields of `affine` that are set, checked and cast to the compute type."""
    if affine is None:
        return []
    fields = [as_tensor(field, compute_dtype(x.dtype)) for field in affine if field is not None]
    if axis is not None:
        raise _checks.invalid("affine needs one range for the whole tensor: pass axis=None")
    if len(fields) not in (1, 2, 5) or any(field is None for field in affine[: len(fields)]):
        raise _checks.invalid("affine must have its first 1, 2 or 5 fields, and no others")
    vectors = dict(zip(Affine._fields, fields[:4], strict=False))
    shape, rank = _checks.channel_shape(x, -1), fields[0].shape.rank
    if len(fields) <= 2 and rank not in (None, 1):
        shape = [*x.shape[:-1], 1] if rank else []
    _checks.check_shapes(shape, **vectors)
    return fields
