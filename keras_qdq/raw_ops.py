"""Stand-ins for the QuantizeAndDequantize ops of `tf.raw_ops`, with their keywords and defaults.

They give TensorFlow's values wherever those are sound; docs/ops.md lists where they are not. As in
TensorFlow, `axis=-1` means one range for the whole tensor.
"""

import tensorflow as tf

from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.ops import _checks, _range_ops
from keras_qdq.ops._types import RangeGradients, RangeOptions, TensorLike

__all__ = [
    "QuantizeAndDequantize",
    "QuantizeAndDequantizeV2",
    "QuantizeAndDequantizeV3",
    "QuantizeAndDequantizeV4",
    "QuantizeAndDequantizeV4Grad",
]


@without_autograph
def QuantizeAndDequantize(
    *,
    input: TensorLike,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    input_min: float = 0,
    input_max: float = 0,
    name: str | None = None,
) -> tf.Tensor:
    """Quantizes and dequantizes per tensor, with a constant range. The gradient is the identity."""
    options = RangeOptions(signed_input, False, range_given, "HALF_TO_EVEN", None)
    return _range_ops.quantize_and_dequantize_v1(
        input, input_min, input_max, num_bits, options, name
    )


@without_autograph
def QuantizeAndDequantizeV2(
    *,
    input: TensorLike,
    input_min: TensorLike,
    input_max: TensorLike,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> tf.Tensor:
    """Quantizes and dequantizes, with the range as tensors. The gradient is the identity."""
    options = RangeOptions(signed_input, narrow_range, range_given, round_mode, _axis(axis))
    return _range_ops.quantize_and_dequantize(
        input, input_min, input_max, num_bits, options, False, name
    )


@without_autograph
def QuantizeAndDequantizeV3(
    *,
    input: TensorLike,
    input_min: TensorLike,
    input_max: TensorLike,
    num_bits: TensorLike,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> tf.Tensor:
    """V2 with `num_bits` as an int32 tensor. The gradient is the identity."""
    options = RangeOptions(signed_input, narrow_range, range_given, "HALF_TO_EVEN", _axis(axis))
    bits = tf.convert_to_tensor(num_bits, tf.int32)
    return _range_ops.quantize_and_dequantize(
        input, input_min, input_max, bits, options, False, name
    )


@without_autograph
def QuantizeAndDequantizeV4(
    *,
    input: TensorLike,
    input_min: TensorLike,
    input_max: TensorLike,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> tf.Tensor:
    """V2 with a gradient that stops outside a given range."""
    options = RangeOptions(signed_input, narrow_range, range_given, round_mode, _axis(axis))
    return _range_ops.quantize_and_dequantize(
        input, input_min, input_max, num_bits, options, True, name
    )


@without_autograph
def QuantizeAndDequantizeV4Grad(
    *,
    gradients: TensorLike,
    input: TensorLike,
    input_min: TensorLike,
    input_max: TensorLike,
    axis: int = -1,
    name: str | None = None,
) -> RangeGradients:
    """`(input_backprop, input_min_backprop, input_max_backprop)`.

    The first is `gradients` where `input_min <= input <= input_max`. All else is zero.
    """
    return _range_ops.range_gradient(gradients, input, input_min, input_max, _axis(axis), name)


def _axis(axis: int) -> int | None:
    if axis < -1:
        raise _checks.invalid(f"axis must be -1 (per tensor) or more. Received: {axis}")
    return None if axis == -1 else axis
