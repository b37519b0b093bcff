"""A quantized cell in a loop over time."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.cells import SteadyDropout
from keras_qdq._catalog.tables import Weight
from keras_qdq._catalog.views import dimensions
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._targets import target_in_force
from keras_qdq.layers._activation_quantizer import ActivationQuantizer, Pending, step_ranges
from keras_qdq.layers._links import Source
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.ops._library import native_ops


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopStep:
    """One call of a recurrent layer, as a loop over time steps.

    All tensors lie on their grids, and a state keeps its grid from one time step to the next.
    """

    path: str
    body: Any
    """The model that maps a frame and the states to an output and the next states."""
    frame: Source | None
    """The source of the frames' grid, or None if the frames are integers."""
    output: Source
    states: list[Source]
    go_backwards: bool
    return_sequences: bool
    repeats_output: bool
    """Whether a masked time step repeats the last output, instead of giving 0.

    That output is then carried as the last of the states.
    """
    reads_variables: bool = True

    def advance(
        self, frame: tf.Tensor, valid: tf.Tensor | None, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        """Returns one time step's output and the next states. `valid` has a flag per sample."""
        results = self.body([frame, *states], training=training)[: 1 + len(states)]
        y, *updated = (tf.cast(result, tf.float32) for result in results)
        if valid is None:
            return [y, *updated]

        def select(new: tf.Tensor, old: Any) -> tf.Tensor:
            return tf.where(tf.reshape(valid, [-1] + [1] * (len(new.shape) - 1)), new, old)

        updated = list(map(select, updated, states))
        return [updated[-1] if self.repeats_output else select(y, 0.0), *updated]

    def run(
        self, sequence: tf.Tensor, valid: tf.Tensor | None, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        """Returns the outputs and the final states. One initial state may serve the whole batch.

        In training, each range stays fixed for the whole sequence. Afterwards it moves by the
        extremes of all time steps.
        """
        batch, length = dimensions(sequence)[:2]
        frames, flags = self._by_step(sequence), None if valid is None else self._by_step(valid)
        shapes = [(sequence.shape[0], *y.shape[1:]) for y in self.body.outputs[: 1 + len(states)]]
        states = [tf.broadcast_to(state, [batch, *state.shape[1:]]) for state in states]
        outputs = tf.zeros([batch, *shapes[0][1:]])
        if self.return_sequences:
            outputs = tf.TensorArray(tf.float32, length, element_shape=shapes[0])
        layers = keras_api.sublayers(self.body)
        observers = [layer for layer in layers if isinstance(layer, ActivationQuantizer)]
        sharers = [member for quantizer in observers for member in quantizer.sharing.group]
        held = _held_values(layers + sharers) if self.reads_variables else []
        outer = tf.compat.v1.get_default_graph()
        observed: set[ActivationQuantizer] = set()

        def step(time: tf.Tensor, outputs: Any, states: Any, reach: tf.Tensor) -> tuple[Any, ...]:
            with keras_api.Substituting(held), tf_api.hoisting(outer), _noting_ranges() as noted:
                is_valid = None if flags is None else flags.read(time)
                results = self.advance(frames.read(time), is_valid, states, training)
            for result, shape in zip(results, shapes, strict=True):
                result.set_shape(shape)
            if noted:
                observed.update(noted)
                seen = tf.stack([noted.get(quantizer, [0.0, 0.0]) for quantizer in observers])
                reach = tf.stop_gradient(tf.maximum(reach, tf.abs(seen)))
            outputs = outputs.write(time, results[0]) if self.return_sequences else results[0]
            return time + 1, outputs, results[1:], reach

        _, outputs, states, reach = tf.while_loop(
            lambda time, *_: time < length,
            step,
            (0, outputs, states, tf.zeros([len(observers), 2])),
            maximum_iterations=length,
        )
        for quantizer, extremes in zip(observers, tf.unstack(reach * [-1, 1]), strict=True):
            if quantizer in observed:
                quantizer.apply(Pending(tf.stop_gradient(extremes)), training)
        if self.return_sequences:
            outputs = keras.ops.swapaxes(outputs.stack(), 0, 1)
            outputs.set_shape((*sequence.shape[:2], *shapes[0][1:]))
        return [outputs, *states]

    def traced_inference(self, x: tf.Tensor, hook: object) -> Callable[..., list[tf.Tensor]]:
        """Returns `run` traced for inference. The body caches the trace while it stays valid."""
        run = functools.partial(self.run, training=False)
        traced = tf.function(run, autograph=False, reduce_retracing=True)
        if keras_api.in_stateless_scope():
            return traced
        target = target_in_force(self.states[0].quantizer.target_name)
        key = id(self.body), hook, target and target.name, native_ops(x) is None
        if key != getattr(self.body, "traced", [None])[0]:
            keras_api.set_untracked(self.body, traced=(key, traced))
        return self.body.traced[1]

    def _by_step(self, x: tf.Tensor) -> tf.TensorArray:
        steps = keras.ops.swapaxes(x, 0, 1)
        array = tf.TensorArray(x.dtype, dimensions(x)[1], element_shape=steps.shape[1:])
        return array.unstack(tf.reverse(steps, [0]) if self.go_backwards else steps)


def _held_values(layers: list[keras.Layer]) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Reads variables once for all time steps, so that what depends on them is computed once."""
    variables: list[keras.Variable] = []
    for layer in layers:
        is_steady = isinstance(layer, Quantizer | SteadyDropout | Weight)
        variables += layer.variables if is_steady else keras_api.learnable_weights(layer)
    return [(v, tf.convert_to_tensor(v)) for v in {id(v): v for v in variables}.values()]


@contextlib.contextmanager
def _noting_ranges() -> Iterator[dict[ActivationQuantizer, tf.Tensor]]:
    token = step_ranges.set(noted := dict[ActivationQuantizer, tf.Tensor]())
    try:
        yield noted
    finally:
        step_ranges.reset(token)
