"""The harm of many roundings from one backward pass.

Each enters the model as `x + knob * (rounded - x)`. The gradient for a knob at 0 is the first-order
effect of that one rounding.
"""

import tensorflow as tf

SAMPLES_APART = 16  # Each has a knob of its own, and so gives a measurement of its own.


def turned(knobs: tf.Tensor, change: tf.Tensor) -> tf.Tensor:
    """`change`, with each sample times one of `SAMPLES_APART` knobs."""
    if not change.shape.rank:
        return tf.cast(knobs[0], change.dtype) * tf.stop_gradient(change)
    settings = tf.gather(knobs, tf.range(tf.shape(change)[0]) % SAMPLES_APART)
    shape = [-1] + [1] * (change.shape.rank - 1)
    result = tf.cast(tf.reshape(settings, shape), change.dtype) * tf.stop_gradient(change)
    return tf.ensure_shape(result, change.shape)


def projected(y: tf.Tensor, draw: tf.Tensor | int = 0) -> tf.Tensor:
    """On a random direction, so that its change has the power of the relative change in `y`."""
    y = tf.cast(tf.where(tf.math.is_finite(y), y, tf.zeros_like(y)), tf.float32)
    size = tf.stop_gradient(tf.norm(y))
    seed = [draw, tf.bitcast(size, tf.int32)]  # Another for each batch, and the same in each run.
    return tf.math.divide_no_nan(
        tf.reduce_sum(y * tf.random.stateless_normal(tf.shape(y), seed)), size
    )
