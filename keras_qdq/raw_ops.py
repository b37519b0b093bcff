"""Stand-ins for the QuantizeAndDequantize ops of `tf.raw_ops`, with their keywords and defaults.

They give TensorFlow's values wherever those are sound. docs/ops.md has the formulas, and lists the
differences. As in TensorFlow, `axis=-1` means one range for the whole tensor.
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
    """Rounds a tensor to a grid with no zero point, with one range given as Python numbers.

    Ties go to the even integer. The gradient is the identity.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor.
        signed_input: Whether the integers are signed.
        num_bits: The width of the integers: from 1 to 61 if signed, and from 1 to 62 if unsigned.
        range_given: Whether to use `input_min` and `input_max`. Otherwise the range is that of the
            finite values of `input`.
        input_min: The lower end of the range, as a Python number.
        input_max: The upper end of the range, as a Python number.
        name: A name for the op.

    Returns:
        The rounded values, with the shape and the type of `input`.

    Raises:
        tf.errors.InvalidArgumentError: For a bad width or range. Under XLA and on a GPU, a
            range that proves bad only at run time gives NaN instead.

    Example:
        >>> qdq.raw_ops.QuantizeAndDequantize(
        ...     input=[-1.3, 0.4, 9.0], input_min=-4.0, input_max=3.0, num_bits=3, range_given=True
        ... ).numpy()
        array([-1.,  0.,  3.], dtype=float32)
    """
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
    """Rounds a tensor to a grid with no zero point, with the range given as tensors.

    The gradient is the identity.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor.
        input_min: The lower end of the range: a scalar, or with `axis` one value per channel.
        input_max: The upper end of the range, shaped like `input_min`.
        signed_input: Whether the integers are signed.
        num_bits: The width of the integers: from 1 to 61 if signed, and from 1 to 62 if unsigned.
        range_given: Whether to use `input_min` and `input_max`. Otherwise the range is that of the
            finite values of `input`.
        round_mode: `"HALF_TO_EVEN"` or `"HALF_UP"`.
        narrow_range: Whether signed integers leave out their most negative value.
        axis: The axis that has one range per channel, or -1 for one range for the whole tensor.
        name: A name for the op.

    Returns:
        The rounded values, with the shape and the type of `input`.

    Raises:
        tf.errors.InvalidArgumentError: For a bad axis, shape, width or range. Under XLA and on a
            GPU, a range that proves bad only at run time gives NaN instead.

    Example:
        >>> qdq.raw_ops.QuantizeAndDequantizeV2(
        ...     input=[-1.3, 0.4, 9.0], input_min=-4.0, input_max=3.0, num_bits=3, range_given=True
        ... ).numpy()
        array([-1.,  0.,  3.], dtype=float32)
    """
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
    """Rounds a tensor as `QuantizeAndDequantizeV2` does, with `num_bits` given as a tensor.

    Ties go to the even integer. The gradient is the identity.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor.
        input_min: The lower end of the range: a scalar, or with `axis` one value per channel.
        input_max: The upper end of the range, shaped like `input_min`.
        num_bits: The width of the integers, as an int32 scalar: from 1 to 61 if signed, and from 1
            to 62 if unsigned.
        signed_input: Whether the integers are signed.
        range_given: Whether to use `input_min` and `input_max`. Otherwise the range is that of the
            finite values of `input`.
        narrow_range: Whether signed integers leave out their most negative value.
        axis: The axis that has one range per channel, or -1 for one range for the whole tensor.
        name: A name for the op.

    Returns:
        The rounded values, with the shape and the type of `input`.

    Raises:
        tf.errors.InvalidArgumentError: For a bad axis, shape, width or range. Under XLA and on a
            GPU, a range that proves bad only at run time gives NaN instead.

    Example:
        >>> qdq.raw_ops.QuantizeAndDequantizeV3(
        ...     input=[-1.3, 0.4, 9.0], input_min=-4.0, input_max=3.0, num_bits=3
        ... ).numpy()
        array([-1.,  0.,  3.], dtype=float32)
    """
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
    """Rounds a tensor as `QuantizeAndDequantizeV2` does, with no gradient outside a given range.

    The gradient passes where `input_min <= input <= input_max`, and everywhere if no range is
    given. The range itself gets a gradient of zero.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor.
        input_min: The lower end of the range: a scalar, or with `axis` one value per channel.
        input_max: The upper end of the range, shaped like `input_min`.
        signed_input: Whether the integers are signed.
        num_bits: The width of the integers: from 1 to 61 if signed, and from 1 to 62 if unsigned.
        range_given: Whether to use `input_min` and `input_max`. Otherwise the range is that of the
            finite values of `input`.
        round_mode: `"HALF_TO_EVEN"` or `"HALF_UP"`.
        narrow_range: Whether signed integers leave out their most negative value.
        axis: The axis that has one range per channel, or -1 for one range for the whole tensor.
        name: A name for the op.

    Returns:
        The rounded values, with the shape and the type of `input`.

    Raises:
        tf.errors.InvalidArgumentError: For a bad axis, shape, width or range. Under XLA and on a
            GPU, a range that proves bad only at run time gives NaN instead.

    Example:
        >>> qdq.raw_ops.QuantizeAndDequantizeV4(
        ...     input=[-1.3, 0.4, 9.0], input_min=-4.0, input_max=3.0, num_bits=3, range_given=True
        ... ).numpy()
        array([-1.,  0.,  3.], dtype=float32)
    """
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
    """Computes the gradients of `QuantizeAndDequantizeV4` for a given range.

    Args:
        gradients: The upstream gradient, shaped like `input`.
        input: The tensor that was quantized.
        input_min: The lower end of the range: a scalar, or with `axis` one value per channel.
        input_max: The upper end of the range, shaped like `input_min`.
        axis: The axis that has one range per channel, or -1 for one range for the whole tensor.
        name: A name for the op.

    Returns:
        The named tuple `(input_backprop, input_min_backprop, input_max_backprop)`. `input_backprop`
        is `gradients` where `input_min <= input <= input_max`, and 0 elsewhere. The gradients of
        the range are zeros.

    Raises:
        tf.errors.InvalidArgumentError: For a bad axis or shape.

    Example:
        >>> qdq.raw_ops.QuantizeAndDequantizeV4Grad(
        ...     gradients=[1.0, 1.0, 1.0], input=[-1.3, 0.4, 9.0], input_min=-4.0, input_max=3.0
        ... ).input_backprop.numpy()
        array([1., 1., 0.], dtype=float32)
    """
    return _range_ops.range_gradient(gradients, input, input_min, input_max, _axis(axis), name)


def _axis(axis: int) -> int | None:
    if axis < -1:
        raise _checks.invalid(f"axis must be -1 (per tensor) or more. Received: {axis}")
    return None if axis == -1 else axis
