"""Finding the starting value of a learned weight range."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format
from keras_qdq.ops import _groups
from keras_qdq.ops import _layer_ops as ops

_TRIALS = np.geomspace(1.0, 0.15, 24, dtype=np.float32)
"""The candidate ranges, as shares of the widest range."""
_VALUES_AT_ONCE = 2**16  # This many values stay in the CPU's cache for all trials.


def least_squares_bounds(
    weight: tf.Tensor, fmt: Format, importance: np.ndarray | None = None
) -> np.ndarray:
    """Tries a few ranges for each scale, and returns the bounds with the least squared error.

    `importance` has the shape of `weight`, and holds a factor for the squared error of each value.
    """
    element, trials, columns = fmt.element, _TRIALS, _as_columns(weight, fmt)
    if fmt.group_size:  # So few values have no long tail, and the best range is near the widest.
        trials = np.geomspace(1.0, max(1 - 2 ** (2 - element.num_bits), 0.4), 8, dtype=np.float32)
    factors = None if importance is None else np.sqrt(_as_columns(importance, fmt))
    widest = ops.finite_bounds(columns, -1)
    scale, zero_point = (np.asarray(values) for values in ops.grid(widest, element))
    low, high = element.quant_min - zero_point, element.quant_max - zero_point
    values = np.asarray(tf.cast(columns, tf.float32))
    errors = np.zeros((len(trials), len(scale)), np.float32)
    width = min(len(scale), max(_VALUES_AT_ONCE // len(values), 256))
    height = _VALUES_AT_ONCE // width
    for left in range(0, len(scale), width):
        part = np.s_[left : left + width]
        for top in range(0, len(values), height):
            steps = values[top : top + height, part] / np.maximum(scale[part], 1e-38)
            own = None if factors is None else factors[top : top + height, part]
            errors[:, part] += [_error(steps, t, low[part], high[part], own) for t in trials]
    bounds = np.asarray(widest) * trials[errors.argmin(0)]
    return bounds.reshape(2, *fmt.scale_shape(weight.shape))


def _as_columns(values: Any, fmt: Format) -> tf.Tensor:
    """Reshapes `values` into a matrix with one column for each scale."""
    if fmt.group_size:
        return _groups.as_columns(values, fmt)
    last = values if fmt.axis is None else tf.experimental.numpy.moveaxis(values, fmt.axis, -1)
    return tf.reshape(last, [-1, np.prod(fmt.scale_shape(values.shape), dtype=int)])


def _error(
    steps: np.ndarray, share: float, low: np.ndarray, high: np.ndarray, factors: np.ndarray | None
) -> np.ndarray:
    """Returns each column's squared rounding error, with its scale multiplied by `share`."""
    exact = steps * (1 / share)
    error = np.rint(exact)
    np.minimum(np.maximum(error, low, out=error), high, out=error)
    error -= exact
    if factors is not None:
        error *= factors
    return np.einsum("ij,ij->j", error, error) * share**2
