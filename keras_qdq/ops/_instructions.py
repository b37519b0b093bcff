"""The functions that a fused program runs as one instruction each. See `_fusion`.

They work on float64. `kernels/instructions.cc` has the same functions in C++, under the same names.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.ops import _arithmetic
from keras_qdq.ops._types import TensorLike

Calls: TypeAlias = dict[tf.Operation, tuple[str, list[tf.Tensor]]]
recorded_calls = contextvars.ContextVar[Calls | None]("recorded_calls", default=None)
"""While a program is traced, this maps each result to its instruction and operands."""


def as_float64(x: TensorLike) -> tf.Tensor:
    return _arithmetic.as_tensor(x, tf.float64)


def _instruction(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    @functools.wraps(function)
    def call(*operands: Any) -> tf.Tensor:
        tensors = list(map(as_float64, operands))
        if (calls := recorded_calls.get()) is None:
            return function(*tensors)
        result = tf.compat.v1.placeholder(tf.float64)
        calls[result.op] = function.__name__, tensors
        return result

    return call


binade = _instruction(_arithmetic.binade)
clip = _instruction(_arithmetic.clip)


@_instruction
def round_to_float32(x: tf.Tensor) -> tf.Tensor:
    """Rounds to float32, and returns the result in float64.

    Applied to one product, quotient or sum, this gives float32's own result. Unlike plain float32
    arithmetic, no graph optimizer reorders it.
    """
    return as_float64(tf.cast(x, tf.float32))


@_instruction
def round_up(x: tf.Tensor) -> tf.Tensor:
    """Rounds to the nearest integer, with ties upward."""
    return tf.floor(x + 0.5)


@_instruction
def round_away(x: tf.Tensor) -> tf.Tensor:
    """Rounds to the nearest integer, with ties away from zero."""
    return tf.sign(x) * round_up(tf.abs(x))


@_instruction
def nearest_product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.math.rint(a * b)


@_instruction
def rescale_in_float(sums: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return as_float64(tf.round(tf.cast(sums, tf.float32) * tf.cast(factor, tf.float32)))


@_instruction
def rescale_twice_up(sums: tf.Tensor, factor: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    return round_up(_rounded_product(sums, factor) * shift)


@_instruction
def rescale_twice_away(sums: tf.Tensor, factor: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    return round_away(_rounded_product(sums, factor) * shift)


def _rounded_product(sums: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Returns `round_up(sums * factor)`, in two parts since the product has up to 62 bits."""
    coarse = tf.floor(factor * 2.0**16) * 2.0**-16
    fine = sums * (factor - coarse) + 0.5
    return tf.floor(sums * coarse + tf.floor(fine * 2.0**16) * 2.0**-16)


@_instruction
def entries_at(table: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Returns `table[index]`, with each index truncated and then clipped to the table's ends."""
    inside = tf.where(index > 0, tf.minimum(index, table.shape[0] - 1), as_float64(0))
    return tf.gather(table, tf.cast(inside, tf.int32))


@_instruction
def sum_in_order(x: tf.Tensor) -> tf.Tensor:
    """Sums along the last axis in float32, from left to right."""
    terms = tf.cast(x, tf.float32)
    if not tf_api.in_xla():
        with tf.device("CPU"):
            return as_float64(tf.cumsum(terms, -1)[..., -1:])
    columns = tf.transpose(terms, np.roll(range(len(x.shape)), 1))
    return as_float64(tf.foldl(tf.add, columns))[..., None]
