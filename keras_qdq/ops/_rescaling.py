"""Bringing integer sums to the scale of an output, as a device's kernels do.

Integers are held in floats. `kernels/rescale.cc` is the same in C++.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.ops import _devices, _library
from keras_qdq.ops._arithmetic import as_tensor, clip
from keras_qdq.ops._types import NO_CLAMP, TensorLike


class Multiplier(NamedTuple):
    """A real factor as a kernel applies it. `factor` and `shift` are scalars, or one per channel.

    "float":       even(float32(sum) * float32(factor))
    "twice_away":  away(up(sum * factor) * shift)
    "twice_up":    up(up(sum * factor) * shift)

    `even`, `away` and `up` round to the nearest integer, and are named after where a tie goes. In
    the last two, `factor` has at most 31 significant bits, and `shift` is a float64.
    """

    rounding: str
    factor: TensorLike
    shift: TensorLike = 1.0


@without_autograph
def rescale(
    sums: tf.Tensor,
    multiplier: Multiplier,
    *,
    offset: TensorLike = 0.0,
    clamp: tuple[TensorLike, TensorLike] = NO_CLAMP,
    unit: TensorLike = 1.0,
) -> tf.Tensor:
    """`clip(multiplier(sums + offset), *clamp) * unit`, in the type of `sums`. No gradient."""
    rounding, *parts = multiplier
    constants = [as_tensor(value, tf.float64) for value in (offset, *parts, *clamp, unit)]
    if not _devices.may_be_on_gpu(sums) and (native := _library.native_ops(sums)):
        return native.keras_qdq_rescale(sums, *constants, rounding=rounding)
    offset, factor, shift, low, high, unit = constants
    y = tf.cast(sums, tf.float64) + offset
    if rounding == "float":
        y = tf.cast(tf.round(tf.cast(y, tf.float32) * tf.cast(factor, tf.float32)), tf.float64)
    else:
        y = _rounded_product(y, factor) * shift
        y = round_up(y) if rounding == "twice_up" else round_away(y)
    return tf.stop_gradient(tf.cast(clip(y, low, high) * unit, sums.dtype))


def round_up(x: tf.Tensor) -> tf.Tensor:
    return tf.floor(x + 0.5)


def round_away(x: tf.Tensor) -> tf.Tensor:
    return tf.sign(x) * round_up(tf.abs(x))


def _rounded_product(sums: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`up(sums * factor)`. The product has up to 62 bits, so it is taken in two parts."""
    coarse = tf.floor(factor * 2.0**16) * 2.0**-16
    fine = sums * (factor - coarse) + 0.5
    return tf.floor(sums * coarse + tf.floor(fine * 2.0**16) * 2.0**-16)
