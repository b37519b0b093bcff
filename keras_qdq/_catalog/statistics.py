"""Sums of squares, and the variances and norms that are made of them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_qdq._catalog.moving import Rounded
from keras_qdq._catalog.parts import (
    CannotExpand,
    Parts,
    Primitive,
    Tensor,
    axes_of,
    policy_for,
    require_floats,
)
from keras_qdq._catalog.products import rowwise_product
from keras_qdq._catalog.registry import DeviceOp, Usage, add_classes, expands, runs_as
from keras_qdq._catalog.rows import COMPUTES
from keras_qdq._catalog.sizes import reshaped, sizes_of, with_merged_axes
from keras_qdq._graph.shapes import product
from keras_qdq._saving import serializable

_MOST_SQUARES = 2**15
"""The most squares of 8-bit values that fit the 32-bit accumulator of a matrix product."""


def _sum_of_squares(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(x), axis=-1, keepdims=True)


@tf.custom_gradient
def _with_quick_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """Sums the squares. Its gradient takes one pass over `x`, where TensorFlow's takes three."""
    return _sum_of_squares(x), lambda dy: x * (2 * dy)


@serializable
class SumOfSquares(Primitive):
    """Sums squares over the last axis. Devices use a matrix product, which rounds no square."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        return _with_quick_gradient(inputs) if training else _sum_of_squares(inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], 1)


@serializable
class LongSumOfSquares(Primitive):
    """Sums or averages more squares than a matrix product takes, or a free number of them."""

    fields = ("axes", "is_mean")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        reduce = tf.reduce_mean if self.is_mean else tf.reduce_sum
        return reduce(tf.square(inputs), list(self.axes), keepdims=True)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(input_shape))


add_classes(COMPUTES, SumOfSquares, LongSumOfSquares)
runs_as("SumOfSquares")(lambda _: rowwise_product(lambda x: [x, tf.expand_dims(x, -2)]))


@runs_as("LongSumOfSquares")
def _long_sum_op(usage: Usage) -> DeviceOp:
    name = "mean_of_squares" if usage.layer.is_mean else "sum_of_squares"
    return DeviceOp(name, {"axes": tuple(usage.layer.axes), "keepdims": True})


def without_float16(parts: Parts, x: Tensor) -> dict[str, Any]:
    """Returns layer options that use float32 where float16 could not hold the squares of `x`."""
    dtypes = x.dtype, getattr(parts.source, "compute_dtype", None)
    return {"dtype": "float32"} if "float16" in dtypes else {}


def like(y: Tensor, x: Tensor) -> Tensor:
    """Casts `y` to the dtype of `x` through a layer's policy, which export can set to float32."""
    return y if y.dtype == x.dtype else Rounded(dtype=policy_for(x))(y)


def squares(parts: Parts, x: Tensor, axes: list[int], *, is_mean: bool) -> tuple[Tensor, int]:
    """Returns the sum or the mean of the squares, as a tensor and a number to divide it by.

    A matrix product sums over as many of the last axes as fit its accumulator. A plain reduction
    handles the remaining axes.
    """
    sizes, wide = [x.shape[axis] for axis in axes], without_float16(parts, x)
    if None in sizes or sizes[-1] > _MOST_SQUARES:
        return parts.call("squares", LongSumOfSquares, x, axes=axes, is_mean=is_mean, **wide), 1
    first = next(n for n in range(len(axes)) if np.prod(sizes[n:]) <= _MOST_SQUARES)
    y = parts.call("sum_of_squares", SumOfSquares, with_merged_axes(x, axes[first:])[0], **wide)
    if axes[first:] != [len(x.shape) - 1]:
        y = reshaped(y, [1 if size.axis in axes[first:] else size for size in sizes_of(x)])
    y = (ops.mean if is_mean else ops.sum)(y, axes[:first], keepdims=True) if first else y
    return y, (product(sizes[first:]) or 1) if is_mean else 1


def _kept_or_dropped(y: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return y if keepdims else ops.squeeze(y, axes)


def _mean_and_variance(parts: Parts, x: Tensor, axis: Any) -> list[Tensor]:
    require_floats(x)
    axes = axes_of(x, axis)
    mean = ops.mean(x, axes, keepdims=True)
    total, count = squares(parts, x - mean, axes, is_mean=True)
    variance = like(total if count == 1 else total * (1 / count), x)
    return [_kept_or_dropped(y, axes, parts.source.keepdims) for y in (mean, variance)]


@expands("Moments")
def _moments(parts: Parts, x: Tensor) -> Any:
    if parts.source.synchronized:
        raise CannotExpand("it is synchronized across devices")
    return tuple(_mean_and_variance(parts, x, parts.source.axes))


@expands("Var")
def _variance(parts: Parts, x: Tensor) -> Tensor:
    return _mean_and_variance(parts, x, parts.source.axis)[1]


@expands("Std")
def _deviation(parts: Parts, x: Tensor) -> Tensor:
    return ops.sqrt(_variance(parts, x))


def vector_norm(parts: Parts, x: Tensor, order: Any, axes: list[int]) -> Tensor:
    """Returns the vector norm over `axes`, which stay in the result with a size of 1."""
    if order == 2:
        return like(ops.sqrt(squares(parts, x, axes, is_mean=False)[0]), x)
    reduce = {1: ops.sum, np.inf: ops.max, -np.inf: ops.min}.get(order)
    if reduce is None:
        raise CannotExpand("only the norms of order 1, 2 and infinity have an integer form")
    return reduce(ops.abs(x), axes, keepdims=True)


@expands("Norm")
def _norm(parts: Parts, x: Tensor) -> Tensor:
    require_floats(x)
    order, axes = parts.source.ord, axes_of(x, parts.source.axis)
    if len(axes) > 1 and order not in (None, "fro"):
        raise CannotExpand("the only matrix norm with an integer form is the Frobenius norm")
    y = vector_norm(parts, x, 2 if order in (None, "fro") else order, axes)
    return _kept_or_dropped(y, axes, parts.source.keepdims)


@expands("Average")
def _average(parts: Parts, x: Tensor, weights: Any = None) -> Tensor:
    axis = parts.source.axis
    if weights is None:
        return ops.mean(x, axis)
    if isinstance(weights, keras.KerasTensor) or np.ndim(weights) != 1 or np.ndim(axis):
        raise CannotExpand("it divides by the sum of its weights")
    shares = np.float32(np.asarray(weights) / np.sum(weights))
    return ops.tensordot(x, shares, ([axis or 0], [0]))


@expands("Ptp")
def _spread(parts: Parts, x: Tensor) -> Tensor:
    options = {"axis": parts.source.axis, "keepdims": parts.source.keepdims}
    return ops.max(x, **options) - ops.min(x, **options)
