"""How the extremes of each training batch move the bounds of an activation.

- `"minmax"` takes the union of the bounds and the batch.
- `"ema"` takes `bounds * momentum + batch * (1 - momentum)`, and so forgets rare values.
- `"peak"` is `"minmax"` until the model changes so much that old extremes mean nothing, as it does
  early in training from scratch. To notice that, it cuts training into periods that double in
  length. If a period's typical batch is far narrower than an earlier period's was, the bounds
  become the extremes of that period alone. A rare value hardly moves the typical width.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_qdq.ops import _layer_ops as ops

_FIRST_PERIOD = 16
_FAR_NARROWER = 1 / 2


class History(NamedTuple):
    """What an observer remembers. Each field has the shape of the bounds."""

    kept_share: Any = 1.0
    """The factor for a batch's extremes, so that training clips as much as `calibrate` did."""
    extremes: Any = 0.0
    """The union of the batches' extremes in the current period."""
    log_widths: Any = 0.0
    """The sum of the logarithms of the batches' widths in the current period."""
    batches: Any = 0.0
    """The number of batches so far in the current period."""
    period: Any = _FIRST_PERIOD
    typical_width: Any = 0.0
    """The largest geometric mean of a period's widths since the bounds were last started anew."""

    def stacked(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.stack([np.broadcast_to(field, shape) for field in self]).astype(np.float32)


def take_in(
    seen: tf.Tensor, bounds: tf.Tensor, history: tf.Tensor, observer: str, momentum: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the bounds and the history after a batch. Extremes of (0, 0) stand for no batch."""
    return _traced(tuple(history.shape), observer, momentum)(seen, bounds, history)


@functools.cache  # A trace for each quantizer would double the time of a first training step.
def _traced(shape: tuple[int, ...], observer: str, momentum: float) -> Callable[..., Any]:
    update = functools.partial(_update, observer=observer, momentum=momentum)
    specs = map(tf.TensorSpec, (shape[1:], shape[1:], shape))
    return tf.function(update, autograph=False).get_concrete_function(*specs)


def _update(
    seen: tf.Tensor, bounds: tf.Tensor, history: tf.Tensor, observer: str, momentum: float
) -> tuple[tf.Tensor, tf.Tensor]:
    old = History(*tf.unstack(history))
    seen *= old.kept_share
    if observer == "ema":
        return ops.update_bounds(bounds, seen, momentum), history
    bounds = ops.unite(bounds, seen)
    if observer == "minmax":
        return bounds, history
    low, high = tf.unstack(seen, 2)
    has_data = tf.cast((width := high * 0.5 - low * 0.5) > ops.ZEROS_ONLY, tf.float32)
    new = old._replace(
        extremes=ops.unite(old.extremes, seen),
        log_widths=old.log_widths + tf.math.xlogy(has_data, width),
        batches=old.batches + has_data,
    )
    is_over = new.batches >= new.period
    end_period = functools.partial(_end_period, bounds, new, is_over)
    return tf.cond(tf.reduce_any(is_over), end_period, lambda: (bounds, tf.stack(new)))


def _end_period(bounds: tf.Tensor, old: History, is_over: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    typical = tf.exp(old.log_widths / old.period)
    is_stale = is_over & (typical < old.typical_width * _FAR_NARROWER)
    zeros = tf.zeros_like(typical)
    widest = tf.where(is_stale, typical, tf.maximum(typical, old.typical_width))
    new = History(old.kept_share, zeros, zeros, zeros, old.period * 2, widest)
    return tf.where(is_stale, old.extremes, bounds), tf.where(is_over, tf.stack(new), tf.stack(old))
