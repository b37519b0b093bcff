"""Where time lies in a tensor, and whether a layer can do without the rest of the sequence.

No table says that. Each layer is tried: on a random sequence, and on a few single steps of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._internals import keras_api


@dataclasses.dataclass(frozen=True)
class Timing:
    axis: int
    lead: int = 0
    """How many steps have been padded on in front. A frame comes with that many earlier ones."""

    @classmethod
    def of(cls, whole: tf.Tensor, frame: tf.Tensor, length: int) -> "Timing | None":
        """Finds the axis on which a sequence of `length` differs from one of its frames."""
        if len(whole.shape) != len(frame.shape):
            return None
        gaps = np.subtract(whole.shape, frame.shape).tolist()
        if length - 1 not in gaps or np.count_nonzero(gaps) != 1:
            return None
        axis = gaps.index(length - 1)
        return cls(axis, frame.shape[axis] - 1) if frame.shape[axis] else None


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A tensor's value for one whole sequence."""

    value: tf.Tensor
    timing: Timing | None = None
    """None if it has no time axis."""
    is_summary: bool = False
    """Whether it has none, and yet changes with each step, as the last output of an RNN does."""

    def ending_at(self, time: int) -> tf.Tensor:
        """The whole sequence, rotated until that step is its last."""
        if self.timing is None:
            return self.value
        rotated = tf.roll(self.value, -time - self.timing.lead - 1, self.timing.axis)
        return keras_api.carry_attributes(self.value, rotated)

    def at(self, time: int) -> tf.Tensor:
        if self.timing is None:
            return self.value
        bounds = self.timing.axis, time, time + self.timing.lead + 1
        window, mask = cut(self.value, *bounds), keras_api.get_mask(self.value)
        if mask is not None:
            has_time = len(mask.shape) > self.timing.axis
            keras_api.set_mask(window, cut(mask, *bounds) if has_time else mask)
        return window

    def scrambled(self, rng: np.random.Generator) -> "Sample":
        """Gives it values in which no dependence hides, as one might behind a dead ReLU."""
        x = self.value
        if self.timing is None or not (x.dtype.is_floating or x.dtype.is_bool):
            return self
        noise = rng.normal(size=x.shape)
        value = tf.constant(noise > 0 if x.dtype.is_bool else noise, x.dtype)
        return dataclasses.replace(self, value=keras_api.carry_attributes(x, value))


def cut(x: tf.Tensor, axis: int, start: int, stop: int | None = None) -> tf.Tensor:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def each_sample(structure: Any, function: Callable[..., Any], *args: Any) -> Any:
    return keras.tree.map_structure(
        lambda x: function(x, *args) if isinstance(x, Sample) else x, structure
    )


def agree(a: tf.Tensor, b: tf.Tensor) -> bool:
    """Up to the order of a float sum."""
    first, second = np.asarray(a, np.float64), np.asarray(b, np.float64)
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, 1e-5 * size, True)
