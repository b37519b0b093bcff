"""The state that activation and weight quantizers have in common."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format
from keras_qdq._saving import BaseLayer
from keras_qdq._schemes import Role
from keras_qdq._targets import DEFAULT, target_in_force

# A learned range is trained in log space. Under Adam it moves this many times faster than a
# weight does; the gradient is divided by as much, so under SGD it moves like a batch-norm gain.
_RANGE_SPEED = 8.0
_LARGEST_LOG_STEP = 0.05


class Quantizer(BaseLayer):
    """Rounds one tensor. Its flags and bounds are weights, so they save and reach traced code.

    `bounds` holds the minimum and maximum, with one column per channel. See `ops._bounds`.
    """

    def __init__(
        self,
        fmt: Format,
        learn_range: bool,
        *,
        role: Role | None = None,
        target_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs["autocast"] = False
        super().__init__(**kwargs)
        self.asked_format, self.role, self.target_name = fmt, role, target_name
        self.learn_range = learn_range
        self.enabled = self.add_state("enabled", 1)
        self.live = self.add_state("live", 1)

    @property
    def format(self) -> Format:
        """The format to round to: the requested one, as the target adapts it for the role."""
        asked, target = self.asked_format, target_in_force(self.target_name) or DEFAULT
        element = target.element_for(asked.element, self.role)
        return asked if element is asked.element else dataclasses.replace(asked, element=element)

    def add_bounds(self, shape: tuple[int, ...], initial: Any = 0.0) -> None:
        self.bounds = self.add_state("bounds", initial, shape)
        if self.learn_range:
            self.range_step = self.add_weight(
                name="range_step",
                shape=shape,
                initializer="zeros",
                dtype="float32",
                autocast=False,
                constraint=_TakeStep(self),
            )

    def learned_bounds(self) -> tf.Tensor:
        """Returns the bounds, in a form that gives a learned range its gradient.

        That form is `bounds * exp(range_step / speed)`, where `range_step` is always 0.
        """
        bounds = tf.convert_to_tensor(self.bounds)
        if not self.learn_range:
            return bounds
        return bounds * tf.exp(self.range_step * (self.live / _RANGE_SPEED))

    @property
    def num_bits(self) -> int:
        return self.format.element.num_bits

    @property
    def axis(self) -> int | None:
        return self.asked_format.axis

    @property
    def frozen(self) -> bool:
        """Whether the range has stopped moving, through `freeze` or `trainable=False`."""
        return not (self.trainable and np.asarray(self.live))

    def freeze(self) -> None:
        """Stops the range from moving, also in a function that is already traced."""
        self.live.assign(0)

    def unfreeze(self) -> None:
        """Lets the range move again after `freeze`."""
        self.live.assign(1)


class _TakeStep(keras.constraints.Constraint):
    """Moves each update of `range_step` into the bounds, and resets `range_step` to zero.

    As a result the bounds keep their sign, weight decay finds nothing to shrink, and the momentum
    that an optimizer still holds for a frozen range is thrown away.
    """

    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        quantizer = self._quantizer
        log_step = tf.clip_by_value(step * _RANGE_SPEED, -_LARGEST_LOG_STEP, _LARGEST_LOG_STEP)
        moves = tf.math.is_finite(log_step) & (quantizer.live > 0)
        quantizer.bounds.assign(quantizer.bounds * tf.where(moves, tf.exp(log_step), 1.0))
        return tf.zeros_like(step)
