"""The portable implementation, in plain TensorFlow, of QuantizeAndDequantize V1-V4 and V4Grad."""

import tensorflow as tf

from keras_qdq.ops import _checks
from keras_qdq.ops._arithmetic import along, clip, divide, round_to_integer, tangent
from keras_qdq.ops._portable import finite_extremes, widen, with_gradient_of
from keras_qdq.ops._types import RangeGradients, RangeOptions

_NO_GRID = (
    "The range of channel {} has no grid: it must be finite, with min <= max, and a signed 1-bit "
    "format needs min < 0 and narrow_range=False."
)


def quantize_and_dequantize(
    x: tf.Tensor,
    input_min: tf.Tensor,
    input_max: tf.Tensor,
    num_bits: int | tf.Tensor,
    options: RangeOptions,
    masked_gradient: bool,
) -> tf.Tensor:
    t, axis = widen(x), options.axis
    zero = tf.zeros([], t.dtype)
    if options.range_given:
        low = _checks.per_channel("input_min", input_min, x, axis)
        high = _checks.per_channel("input_max", input_max, x, axis)
        low, high = (tf.stop_gradient(tf.cast(end, t.dtype)) for end in (low, high))
    else:
        least, greatest = finite_extremes(t, axis)
        low, high = tf.minimum(least, zero), tf.maximum(greatest, zero)

    quant_min, quant_max = _limits(num_bits, options, t.dtype)
    floor, ceiling, inverse_step, step, valid = _grid(low, high, quant_min, quant_max)
    if not options.range_given:
        # TensorFlow does not clip to a found range, so widen the limits to cover the data.
        floor = tf.where(quant_min < 0, tf.minimum(floor, low), floor)
        ceiling = tf.maximum(ceiling, high)
        valid |= tf.size(x, tf.int64) == 0
    step = _checks.nan_or_error(step, valid, _NO_GRID)

    clipped = clip(tf.stop_gradient(t), along(floor, t, axis), along(ceiling, t, axis))
    steps = round_to_integer(clipped * along(inverse_step, t, axis), options.round_mode)
    y = tf.stop_gradient(steps * along(step, t, axis))

    if masked_gradient and options.range_given:
        y += tf.where(_inside(t, low, high, axis), tangent(t), zero)
    else:
        y = with_gradient_of(t, y)
    if masked_gradient:  # V4 gives its range a zero gradient, where V1 to V3 give None.
        y += tf.where(False, widen(tf.reduce_sum(input_min) + tf.reduce_sum(input_max)), zero)
    return tf.cast(y, x.dtype)


def range_gradient(
    dy: tf.Tensor, x: tf.Tensor, input_min: tf.Tensor, input_max: tf.Tensor, axis: int | None
) -> RangeGradients:
    low = _checks.per_channel("input_min", input_min, x, axis)
    high = _checks.per_channel("input_max", input_max, x, axis)
    if not (dy.shape.is_fully_defined() and x.shape.is_fully_defined()):
        dy = _checks.with_shape("gradients", dy, tf.shape(x))
    dx = tf.where(_inside(x, low, high, axis), dy, tf.zeros([], dy.dtype))
    return RangeGradients(dx, tf.zeros_like(low), tf.zeros_like(high))


def _inside(x: tf.Tensor, low: tf.Tensor, high: tf.Tensor, axis: int | None) -> tf.Tensor:
    return (x >= along(low, x, axis)) & (x <= along(high, x, axis))


def _limits(
    num_bits: int | tf.Tensor, options: RangeOptions, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    signed, most = int(options.signed_input), options.most_bits
    if isinstance(num_bits, tf.Tensor):
        num_bits = _checks.per_channel("num_bits", num_bits, num_bits, None)
        one = tf.ones([], tf.int64)
        count = tf.bitwise.left_shift(one, tf.cast(clip(num_bits, 1, most) - signed, tf.int64))
        quant_max = _checks.nan_or_error(
            tf.cast(count - 1, dtype),
            (num_bits >= 1) & (num_bits <= most),
            f"num_bits must be between 1 and {most}.",
        )
    else:
        count = tf.constant(2 ** (num_bits - signed), tf.int64)
        quant_max = tf.cast(count - 1, dtype)
    return tf.cast((int(options.narrow_range) - count) * signed, dtype), quant_max


def _grid(
    low: tf.Tensor, high: tf.Tensor, quant_min: tf.Tensor, quant_max: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Returns `(floor, ceiling, inverse_step, step, valid)`, like `RangeGrid` in kernels/grid.h."""
    largest = tf.constant(low.dtype.max, low.dtype)

    def inverse_step(limit: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        return tf.where(limit * end > 0, tf.minimum(divide(limit, end), largest), largest)

    by_low, by_high = inverse_step(quant_min, low), inverse_step(quant_max, high)
    low_decides = by_low < by_high
    step = tf.where(low_decides, divide(low, quant_min), divide(high, quant_max))
    valid = (low >= -largest) & (low <= high) & (high <= largest) & (low_decides | (quant_max > 0))
    return (
        tf.where(low_decides, low, quant_min * step),
        tf.where(low_decides, quant_max * step, high),
        tf.minimum(by_low, by_high),
        step,
        valid & tf.math.is_finite(quant_max),
    )
