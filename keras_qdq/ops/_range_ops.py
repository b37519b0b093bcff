"""Runs QuantizeAndDequantize V1 to V4 and V4Grad, natively if possible and else portably."""

import tensorflow as tf

from keras_qdq.ops import _checks, _library, _portable_raw
from keras_qdq.ops._types import ROUND_MODES, RangeGradients, RangeOptions, TensorLike


def quantize_and_dequantize_v1(
    x: tf.Tensor,
    input_min: float,
    input_max: float,
    num_bits: int,
    options: RangeOptions,
    name: str | None,
) -> tf.Tensor:
    x = _checks.float_tensor(x)
    _check_bits(num_bits, options)
    native = _library.native_ops(x)
    if native is not None:
        return native.keras_qdq_quantize_and_dequantize(
            x, options.signed_input, num_bits, options.range_given, input_min, input_max, name
        )
    low, high = tf.constant(input_min, tf.float32), tf.constant(input_max, tf.float32)
    with tf.name_scope(name or "QuantizeAndDequantize"):
        return _portable_raw.quantize_and_dequantize(x, low, high, num_bits, options, False)


def quantize_and_dequantize(
    x: tf.Tensor,
    input_min: TensorLike,
    input_max: TensorLike,
    num_bits: int | tf.Tensor,
    options: RangeOptions,
    masked_gradient: bool,
    name: str | None = None,
) -> tf.Tensor:
    """Runs V2 by default, V4 with `masked_gradient`, and V3 if `num_bits` is a tensor."""
    x = _checks.float_tensor(x)
    low, high = tf.convert_to_tensor(input_min, x.dtype), tf.convert_to_tensor(input_max, x.dtype)
    signed, narrow, given, round_mode, axis = options
    # The native ops count axes from the front, which takes a known rank.
    native = _library.native_ops(x) if axis is None or axis >= 0 else None
    if native is None or not tf.executing_eagerly():  # Else the native kernel checks, faster.
        _check_bits(num_bits, options)
        _checks.check_choice("round_mode", round_mode, ROUND_MODES)
        shape = _checks.channel_shape(x, axis)
        if given:
            _checks.check_shapes(shape, input_min=low, input_max=high)
    if native is None:
        with tf.name_scope(name or "QuantizeAndDequantize"):
            return _portable_raw.quantize_and_dequantize(
                x, low, high, num_bits, options, masked_gradient
            )

    axis = -1 if axis is None else axis
    if isinstance(num_bits, tf.Tensor):
        return native.keras_qdq_quantize_and_dequantize_v3(
            x, low, high, num_bits, signed, given, narrow, axis, round_mode, masked_gradient, name
        )
    if masked_gradient:
        op = native.keras_qdq_quantize_and_dequantize_v4
    else:
        op = native.keras_qdq_quantize_and_dequantize_v2
    return op(x, low, high, signed, num_bits, given, round_mode, narrow, axis, name)


def range_gradient(
    dy: TensorLike,
    x: TensorLike,
    input_min: TensorLike,
    input_max: TensorLike,
    axis: int | None,
    name: str | None,
) -> RangeGradients:
    """Runs QuantizeAndDequantizeV4Grad."""
    x = _checks.float_tensor(x)
    dy, low, high = (tf.convert_to_tensor(value, x.dtype) for value in (dy, input_min, input_max))
    native = _library.native_ops(x)
    if native is None or not tf.executing_eagerly():
        _checks.check_shapes(x.shape, gradients=dy)
        _checks.check_shapes(_checks.channel_shape(x, axis), input_min=low, input_max=high)
    if native is None:
        with tf.name_scope(name or "QuantizeAndDequantizeV4Grad"):
            return _portable_raw.range_gradient(dy, x, low, high, axis)
    axis = -1 if axis is None else axis
    return native.keras_qdq_quantize_and_dequantize_v4_grad(dy, x, low, high, axis, name)


def _check_bits(num_bits: int | tf.Tensor, options: RangeOptions) -> None:
    if isinstance(num_bits, tf.Tensor):
        _checks.check_shapes([], num_bits=num_bits)
    elif not 1 <= num_bits <= options.most_bits:
        raise _checks.invalid(
            f"num_bits must be between 1 and {options.most_bits}. Received: {num_bits}"
        )
