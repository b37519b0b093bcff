"""Computes a function of a quantized tensor from a table, with one entry for each grid point.

GELU and its gradient take a dozen passes over the tensor. With two tables they take three.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.ops import _devices, _library
from keras_qdq.ops._instructions import as_float64, entries_at, nearest_product

Function: TypeAlias = Callable[[tf.Tensor], tf.Tensor]

_FEWEST_VALUES_PER_POINT = 8
_MOVING_OPS = ("Identity", "Reshape", "Transpose")


class Points(NamedTuple):
    """The `size` grid points `(first + i) * scale`. A scale of 0 means that nothing was rounded."""

    scale: tf.Tensor
    first: tf.Tensor
    size: int


def quantizer_of(x: tf.Tensor) -> tf.Operation | None:
    """Returns the native op on the CPU that has rounded `x`, if it has only been moved since."""
    if not tf.is_symbolic_tensor(x) or x.dtype != tf.float32 or _devices.may_be_on_gpu(x):
        return None
    op = x.op
    while op.type in _MOVING_OPS:
        op = op.inputs[0].op
    return op if op.type == "KerasQdqQuantize" else None


def points_of(x: tf.Tensor) -> Points | None:
    """Returns the grid points to which `x` has been rounded, if a table of them would save time.

    They come from the native op in the graph, since the quantizer has already updated its range.
    """
    if (op := quantizer_of(x)) is None or op.get_attr("axis") or x.shape.rank is None:
        return None
    low, (scale, zero_point) = op.get_attr("quant_min"), op.outputs[2:]
    size = op.get_attr("quant_max") - low + 1
    per_sample = math.prod(n or 64 for n in x.shape[1:])
    if size > 2**16 or per_sample < _FEWEST_VALUES_PER_POINT * size:
        return None
    return Points(tf.stop_gradient(scale), low - tf.stop_gradient(zero_point), size)


def tabulated(function: Function, x: tf.Tensor, points: Points) -> tf.Tensor:
    """Returns the elementwise `function(x)` from a table, with derivatives of any order."""

    def fill() -> tf.Tensor:
        return function((points.first + tf.range(float(points.size))) * points.scale)

    def from_table(x: tf.Tensor) -> tf.Tensor:
        return _library.usable_ops().keras_qdq_look_up(x, fill(), points.scale, points.first)

    @tf.custom_gradient
    def apply(x: tf.Tensor) -> tuple[tf.Tensor, Function]:
        y = tf.cond(points.scale > 0, lambda: from_table(x), lambda: function(x))
        return y, lambda dy: dy * tabulated(functools.partial(_slope, function), x, points)

    return apply(x)


def look_up(
    fill: Callable[[], tf.Tensor], x: tf.Tensor, scale: tf.Tensor, first: tf.Tensor
) -> tf.Tensor:
    """Reads a table whose entry i is for `(first + i) * scale`. NaN stays NaN. No gradient."""
    if x.dtype == tf.float32 and (native := _library.cpu_ops(x)):
        return native.keras_qdq_look_up(x, fill(), scale, first)
    index = nearest_product(tf.stop_gradient(x), 1 / as_float64(scale)) - as_float64(first)
    y = tf.cast(entries_at(filled_once(fill, scale), index), x.dtype)
    return tf.stop_gradient(tf.where(tf.math.is_nan(x), x, y))


def filled_once(fill: Callable[[], tf.Tensor], scale: tf.Tensor) -> tf.Tensor:
    """Returns `fill()`. Under XLA it runs in a branch, or XLA would repeat it for each index."""
    if tf_api.in_xla():
        return tf.cond(scale > 0, fill, lambda: tf.zeros_like(fill()))
    return fill()


def _slope(function: Function, x: tf.Tensor) -> tf.Tensor:
    x = tf.identity(x)  # In a loop's gradient, the tape can't follow a tensor of the forward pass.
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x, unconnected_gradients="zero")
