"""Rescales integer sums to the scale of an output, as a runtime's integer kernels do."""

from typing import NamedTuple

import tensorflow as tf

from keras_qdq.ops._instructions import rescale_in_float, rescale_twice_away, rescale_twice_up
from keras_qdq.ops._types import TensorLike


class Multiplier(NamedTuple):
    """A real factor, and the way in which an integer kernel rounds its product with a sum.

    `factor` and `shift` are scalars, or have one value per channel. `rounding` is one of:

    "float":       even(float32(sum) * float32(factor))
    "twice_away":  away(up(sum * factor) * shift)
    "twice_up":    up(up(sum * factor) * shift)

    `even`, `away` and `up` round to the nearest integer, and are named after where a tie goes. In
    the last two, `factor` has at most 31 significant bits, and `shift` is a float64.
    """

    rounding: str
    factor: TensorLike
    shift: TensorLike = 1.0


def rescale(sums: TensorLike, multiplier: Multiplier) -> tf.Tensor:
    """Applies the multiplier to integer sums, and returns whole numbers in float64."""
    rounding, factor, shift = multiplier
    if rounding == "float":
        return rescale_in_float(sums, factor)
    return (rescale_twice_up if rounding == "twice_up" else rescale_twice_away)(sums, factor, shift)
