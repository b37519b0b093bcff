"""Tracks the time axis of tensors, and defines how each kind of call runs on one frame.

A frame is one time step of a sequence.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite.graph import Values
from keras_qdq.layers._hook import current_hook
from keras_qdq.layers._links import Source
from keras_qdq.layers._recurrence import Recurrence


@dataclasses.dataclass(frozen=True)
class Timing:
    axis: int
    lead: int = 0
    """The number of time steps padded on in front. A frame includes that many earlier steps."""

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
    """The tensor's time axis, or None if it has no time axis."""
    is_summary: bool = False
    """Whether the tensor has no time axis but changes with time, like an RNN's last output."""

    def ending_at(self, time: int) -> tf.Tensor:
        """Returns the whole sequence, rotated so that the time step `time` comes last."""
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
        """Returns a copy with random values, so that a dead ReLU can't hide a dependence."""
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
    """Returns whether two tensors are equal, up to the error from reordering a float sum."""
    first, second = np.asarray(a, np.float64), np.asarray(b, np.float64)
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, 1e-5 * size, True)


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One tensor that a layer keeps from one time step to the next."""

    layer: str
    name: str
    inner_shape: tuple[int, ...]
    """The shape that the layer sees for one sample.

    The first size is 1, unless another axis has been merged into the batch.
    """
    source: Source | None
    lasts: bool = False
    """Whether Keras also keeps this state from one batch to the next."""
    start: keras.KerasTensor | None = None
    """The initial value, or None if that is zero."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in the file, without the batch axis."""
        return self.inner_shape[self.inner_shape[0] == 1 :]

    def filled(self, start: tf.Tensor | None, batch: int) -> np.ndarray:
        """Returns `start` broadcast to `batch` samples in the file's shape, or zeros for None."""
        values = np.zeros((batch * self.inner_shape[0], *self.inner_shape[1:]), np.float32)
        values[:] = 0 if start is None else start
        return values.reshape(batch, *self.shape)

    def read(self, memory: "Memory") -> tf.Tensor:
        x = current_hook().state(memory[self], self.source, self.layer)
        return x if self.inner_shape[0] == 1 else tf.reshape(x, (-1, *self.inner_shape[1:]))

    def write(self, memory: "Memory", x: tf.Tensor) -> None:
        x = x if self.inner_shape[0] == 1 else tf.reshape(x, (-1, *self.shape))
        memory[self] = current_hook().state(x, self.source, self.layer)


Memory: TypeAlias = dict[Slot, tf.Tensor]
FrameCall: TypeAlias = Callable[[Any, dict[str, Any], Memory], Any]
"""A function that runs a call on one frame's arguments. It reads and updates the memory."""


def unchanged(operation: keras.Operation) -> FrameCall:
    return lambda args, kwargs, _: operation(*args, **kwargs)


def graph(model: keras.Model, calls: list[tuple[Call, FrameCall]]) -> FrameCall:
    def run(args: Any, _: Any, memory: Memory) -> list[tf.Tensor]:
        values = Values()
        values.bind(model.inputs, args[0])
        for call, frame_call in calls:
            values.bind(call.outputs, frame_call(values[call.args], values[call.kwargs], memory))
        return values[list(model.outputs)]

    return run


def recurrent(layer: Recurrence, slots: list[Slot]) -> FrameCall:
    """Returns the frame call of a recurrent layer.

    `slots` hold the layer's first few states. Its remaining states start as in an ordinary call.
    """

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        step, valid = layer.step, kwargs.get("valid")
        known = [slot.read(memory) for slot in slots] or kwargs.get("initial_state") or []
        x, *states = layer.admitted(args[0], known)
        if x.shape[1] == 1:
            y, *states = step.advance(tf.squeeze(x, 1), valid, states, training=False)
            y = tf.expand_dims(y, 1) if step.return_sequences else y
        else:
            y, *states = current_hook().loop(step, x, valid, states, training=False)
        for slot, state in zip(slots, states, strict=False):
            slot.write(memory, state)
        return layer.options.returned([y, *states])

    return run


def causal(operation: keras.Layer, convolution: keras.Layer, slot: Slot) -> FrameCall:
    """Returns the frame call of a causal convolution, with stored frames in place of the padding.

    `operation` is `convolution` or its wrapper.
    """

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        convolution.padding = "valid"
        try:
            return operation(_after_history(args[0], slot, 1, memory), **kwargs)
        finally:
            convolution.padding = "causal"

    return run


def padded(rest: FrameCall | None, axis: int, slot: Slot) -> FrameCall:
    """Returns the frame call of a layer that pads, with stored frames in place of the padding.

    `rest` runs the layer if it does more than pad, and is None otherwise.
    """

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        x = cut(rest(args, kwargs, memory), axis, slot.inner_shape[axis]) if rest else args[0]
        return _after_history(x, slot, axis, memory)

    return run


def reshaped(shape: list[int], timing: Timing) -> FrameCall:
    """Returns the frame call of a reshape to `shape`, which includes the sequence length."""
    sizes = [timing.lead + 1 if axis == timing.axis else n for axis, n in enumerate(shape)]
    return lambda args, *_: tf.reshape(args[0], [-1, *sizes[1:]])


def with_first_steps(inner: FrameCall, axes: dict[int, int]) -> FrameCall:
    """Wraps `inner` so that operands which repeat one value over time are cut to one time step.

    `axes` maps the position of each such operand to its time axis.
    """

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        flat = keras.tree.flatten(args)
        flat = [cut(x, axes[n], 0, 1) if n in axes else x for n, x in enumerate(flat)]
        return inner(keras.tree.pack_sequence_as(args, flat), kwargs, memory)

    return run


def _after_history(x: tf.Tensor, slot: Slot, axis: int, memory: Memory) -> tf.Tensor:
    window = tf.concat([slot.read(memory), x], axis)
    slot.write(memory, cut(window, axis, 1, 1 + slot.inner_shape[axis]))
    return window
