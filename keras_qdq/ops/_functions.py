"""The public ops."""

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.ops import _checks, _layer_ops, _range_ops
from keras_qdq.ops._arithmetic import as_tensor
from keras_qdq.ops._types import RangeOptions, TensorLike, compute_dtype


@without_autograph
def quantize_and_dequantize(
    x: TensorLike,
    input_min: TensorLike | None = None,
    input_max: TensorLike | None = None,
    *,
    num_bits: int | tf.Tensor = 8,
    signed_input: bool = True,
    narrow_range: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    axis: int | None = None,
) -> tf.Tensor:
    """Rounds `x` to a grid with no zero point, as TensorFlow's QuantizeAndDequantizeV4 does.

    The result is `round(clip(x, low, high) / scale) * scale`. The scale is the smallest one at
    which the integers cover the range, and `low` and `high` are the ends of that grid. The gradient
    passes where `input_min <= x <= input_max`, and everywhere if no range is given.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor.
        input_min: With `input_max`, the range to cover, converted to the type of `x`: scalars, or
            with `axis` one value per channel. By default, the range of the finite values of `x`.
        input_max: The upper end of the range. See `input_min`.
        num_bits: The width of the integers. May be a scalar tensor.
        signed_input: Whether the integers are signed.
        narrow_range: Whether signed integers leave out their most negative value.
        round_mode: `"HALF_TO_EVEN"` or `"HALF_UP"`.
        axis: The axis that has one range per channel, counted as in NumPy.

    Returns:
        The rounded values, with the shape and the type of `x`.

    Raises:
        ValueError: If only one of `input_min` and `input_max` is given.
        tf.errors.InvalidArgumentError: For a bad axis, shape, width or range. Under XLA and on a
            GPU, a range that proves bad only at run time gives NaN instead.

    Example:
        >>> quantize_and_dequantize([-1.3, 0.4, 9.0], -4.0, 3.0, num_bits=3).numpy()
        array([-1.,  0.,  3.], dtype=float32)
    """
    if (input_min is None) != (input_max is None):
        raise ValueError(
            "Give both input_min and input_max, or neither to use the range of the data. "
            f"Received: input_min={input_min}, input_max={input_max}"
        )
    x = _checks.float_tensor(x)
    given = input_min is not None
    low, high = (as_tensor(end if given else 0, x.dtype) for end in (input_min, input_max))
    if axis is not None and x.shape.rank is not None:
        _checks.channel_shape(x, axis)
        axis %= x.shape.rank
    if not isinstance(num_bits, int):
        num_bits = as_tensor(num_bits, tf.int32)
    options = RangeOptions(signed_input, narrow_range, given, round_mode, axis)
    return _range_ops.quantize_and_dequantize(x, low, high, num_bits, options, masked_gradient=True)


@without_autograph
def fake_quantize(
    x: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike,
    *,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> tf.Tensor:
    """Rounds `x` to the grid that a scale and a zero point define, and returns floats.

    The result is `(clip(round(x / scale) + zero_point, quant_min, quant_max) - zero_point) *
    scale`.

    Ties go to the even integer. The gradient passes to `x` inside the grid's range, ends included.

    The derivative by `scale` is `round(x / scale) - x / scale` inside the range, and the integer
    limit minus `zero_point` outside it (LSQ: Esser et al., 2020, "Learned Step Size Quantization").
    The derivative by `zero_point` is 0 inside the range, and `-scale` outside it (LSQ+: Bhalgat
    et al., 2020, "LSQ+: Improving low-bit quantization through learnable offsets and better
    initialization"). No gradient scaling is applied.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor.
        scale: The positive quantization step: a scalar, or with `axis` one value per channel.
        zero_point: The integer that stands for 0, as a scalar or shaped like `scale`. A float is
            rounded, and passes its gradient straight through.
        quant_min: The least integer.
        quant_max: The greatest integer.
        axis: The axis that has one scale per channel, counted as in NumPy.

    Returns:
        The rounded values, with the shape and the type of `x`.

    Raises:
        tf.errors.InvalidArgumentError: For a bad axis, shape, limit or scale. Under XLA and on a
            GPU, a scale that is not positive and finite gives NaN instead.

    Example:
        >>> fake_quantize([-1.0, 0.3, 9.0], 0.5, 1, quant_min=0, quant_max=7).numpy()
        array([-0.5,  0.5,  3. ], dtype=float32)
    """
    x = _checks.float_tensor(x)
    dtype = compute_dtype(x.dtype)
    step, zero = as_tensor(scale, dtype), as_tensor(zero_point, dtype)
    if axis is not None and zero.shape.rank == 0:
        zero = tf.broadcast_to(zero, tf.shape(step))
    element = IntType(quant_min, quant_max, symmetric=False)
    return _layer_ops.snap(x, step, zero, element, axis=axis, gradient="learned", strict=True)
