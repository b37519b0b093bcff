"""The native kernels' argument checks, for the portable implementation and for graph tracing."""

from collections.abc import Sequence

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals import tf_api
from keras_qdq.ops import _devices
from keras_qdq.ops._types import FLOAT_TYPES, ROUND_MODES


def invalid(message: str) -> Exception:
    return tf.errors.InvalidArgumentError(None, None, message)


def float_tensor(x: object) -> tf.Tensor:
    tensor = tf.convert_to_tensor(x)
    if tensor.dtype not in FLOAT_TYPES:
        raise invalid(
            f"Only float16, bfloat16, float32 and float64 can be quantized: cast the input. "
            f"Received: {tensor.dtype.name}"
        )
    return tensor


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise invalid(f"{name} must be one of {', '.join(choices)}. Received: {value!r}")


def check_element(element: IntType) -> None:
    check_choice("round_mode", element.round_mode, ROUND_MODES)
    received = f"Received: {element.quant_min} and {element.quant_max}"
    if element.quant_min >= element.quant_max:
        raise invalid(f"quant_min must be less than quant_max. {received}")
    if element.symmetric and not element.quant_min <= 0 < element.quant_max:
        raise invalid(f"A symmetric format needs quant_min <= 0 < quant_max. {received}")


def channel_shape(x: tf.Tensor, axis: int | None) -> list[int | None]:
    """Returns the static shape of one value per channel of `x`. Refuses an axis that `x` lacks."""
    rank = x.shape.rank
    if axis is None:
        return []
    if rank is not None and not -rank <= axis < rank:
        raise invalid(f"axis {axis} is out of range for a tensor of rank {rank}")
    return [None if rank is None else x.shape[axis]]


def check_shapes(shape: Sequence[int | None] | tf.TensorShape, **tensors: tf.Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.shape.is_compatible_with(shape):
            raise invalid(f"{name} must have shape {shape}. Received: {tensor.shape}")


def with_shape(name: str, tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns `tensor` with a run-time check of its shape, so that it can't broadcast unnoticed."""
    actual = tf.shape(tensor)
    common = tf.minimum(tf.size(actual), tf.size(shape))
    same = (tf.size(actual) == tf.size(shape)) & tf.reduce_all(actual[:common] == shape[:common])
    return _after_assert(tensor, same, [f"{name} must have shape", shape, "Received:", actual])


def per_channel(name: str, tensor: tf.Tensor, x: tf.Tensor, axis: int | None) -> tf.Tensor:
    """Returns `tensor`, after checking that it holds one value per channel of `x`."""
    shape = channel_shape(x, axis)
    check_shapes(shape, **{name: tensor})
    if None not in shape and tensor.shape.is_fully_defined():
        return tensor
    expected = tf.zeros([0], tf.int32) if axis is None else tf.shape(x)[axis][None]
    return with_shape(name, tensor, expected)


def nan_or_error(values: tf.Tensor, valid: tf.Tensor, message: str) -> tf.Tensor:
    """Returns `values` if every channel is valid, and otherwise raises an error.

    A `{}` in the message stands for the first invalid channel. Under XLA and on a GPU, raising
    would cost a synchronization, so the invalid channels become NaN instead.
    """
    values = tf.where(valid, values, tf.constant(float("nan"), values.dtype))
    if tf_api.in_xla() or _devices.may_be_on_gpu(values):
        return values
    # The appended entry keeps argmin defined when there are no channels.
    channel = tf.argmin(tf.concat([tf.reshape(tf.cast(valid, tf.int32), [-1]), [1]], 0))
    if tf.executing_eagerly():
        if not tf.reduce_all(valid):
            raise invalid(message.format(int(channel)))
        return values
    text = tf.strings.format(message, channel) if "{}" in message else message
    return _after_assert(values, tf.reduce_all(valid), [text])


def _after_assert(tensor: tf.Tensor, condition: tf.Tensor, data: list[object]) -> tf.Tensor:
    if tf_api.in_xla():
        return tensor  # XLA drops assertions.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=data)]):
        return tf.identity(tensor)
