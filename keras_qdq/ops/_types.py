"""The values that the ops take and return."""

import math
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

TensorLike: TypeAlias = Any  # Whatever `tf.convert_to_tensor` takes.

FLOAT_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
ROUND_MODES = ("HALF_TO_EVEN", "HALF_UP")
GRADIENTS = ("identity", "mask", "learned")

Clamp: TypeAlias = tuple[float, float]
NO_CLAMP: Clamp = (-math.inf, math.inf)


class RangeOptions(NamedTuple):
    """The attributes of QuantizeAndDequantize V1 to V4. `axis=None` means the whole tensor."""

    signed_input: bool
    narrow_range: bool
    range_given: bool
    round_mode: str
    axis: int | None

    @property
    def most_bits(self) -> int:
        return 61 if self.signed_input else 62


class RangeGradients(NamedTuple):
    """The outputs of `QuantizeAndDequantizeV4Grad`, under TensorFlow's names."""

    input_backprop: tf.Tensor
    """The gradient of `input`: the upstream gradient inside the range, and 0 outside it."""
    input_min_backprop: tf.Tensor
    """The gradient of `input_min`, which is all zeros."""
    input_max_backprop: tf.Tensor
    """The gradient of `input_max`, which is all zeros."""


class Affine(NamedTuple):
    """A bias or a batch norm, which computes `x * gain + offset` along the last axis.

    When `live` is 1, `gain` and `offset` came from this batch's `mean` and `inverse_variance`, and
    the gradient of `x` includes the path through those statistics.

    Either the first one, the first two or all five fields are set. Without the statistics, `offset`
    and `gain` may also be scalars, or columns with an entry for each row of `x`.
    """

    offset: tf.Tensor
    gain: tf.Tensor | None = None
    mean: tf.Tensor | None = None
    inverse_variance: tf.Tensor | None = None
    live: tf.Tensor | None = None


class Quantization(NamedTuple):
    """A quantized tensor, the bounds to keep for the next batch, and the grid that was used."""

    y: tf.Tensor
    bounds: tf.Tensor
    scale: tf.Tensor
    zero_point: tf.Tensor


def compute_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the type in which tensors of `dtype` are quantized."""
    return tf.float64 if dtype == tf.float64 else tf.float32
