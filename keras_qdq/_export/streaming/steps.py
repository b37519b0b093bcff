"""Where time lies in a tensor, and what each call becomes when it gets one frame at a time."""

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


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One tensor that a layer keeps from step to step."""

    layer: str
    name: str
    inner_shape: tuple[int, ...]
    """As the layer sees it, for one sample. The first size is 1 unless an axis is in the batch."""
    source: Source | None
    lasts: bool = False
    """Whether Keras too keeps it from one batch to the next."""
    start: keras.KerasTensor | None = None
    """Its first value, if that is not zero."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In the file, after the batch."""
        return self.inner_shape[self.inner_shape[0] == 1 :]

    def filled(self, start: tf.Tensor | None, batch: int) -> np.ndarray:
        """In the file's shape, from a value that may serve the whole batch, or else with zeros."""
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
"""Takes the arguments of a call for one frame. It reads the memory, and updates it."""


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
    """`slots` are for its first states. The others start as in any call."""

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
    """The past takes the place of the padding. `operation` is `convolution` or its wrapper."""

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        convolution.padding = "valid"
        try:
            return operation(_after_history(args[0], slot, 1, memory), **kwargs)
        finally:
            convolution.padding = "causal"

    return run


def padded(rest: FrameCall | None, axis: int, slot: Slot) -> FrameCall:
    """Likewise for a layer that pads. `rest` is the layer, if it does more than that."""

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        x = cut(rest(args, kwargs, memory), axis, slot.inner_shape[axis]) if rest else args[0]
        return _after_history(x, slot, axis, memory)

    return run


def reshaped(shape: list[int], timing: Timing) -> FrameCall:
    """In place of a reshape to `shape`, which has the length of the sequence in it."""
    sizes = [timing.lead + 1 if axis == timing.axis else n for axis, n in enumerate(shape)]
    return lambda args, *_: tf.reshape(args[0], [-1, *sizes[1:]])


def with_first_steps(inner: FrameCall, axes: dict[int, int]) -> FrameCall:
    """For operands that repeat one value over time: by their positions, the axis of that."""

    def run(args: Any, kwargs: Any, memory: Memory) -> Any:
        flat = keras.tree.flatten(args)
        flat = [cut(x, axes[n], 0, 1) if n in axes else x for n, x in enumerate(flat)]
        return inner(keras.tree.pack_sequence_as(args, flat), kwargs, memory)

    return run


def _after_history(x: tf.Tensor, slot: Slot, axis: int, memory: Memory) -> tf.Tensor:
    window = tf.concat([slot.read(memory), x], axis)
    slot.write(memory, cut(window, axis, 1, 1 + slot.inner_shape[axis]))
    return window
