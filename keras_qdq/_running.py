"""Runs a model over data under a hook, and restores the state that a run changes."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._data import input_specs
from keras_qdq._internals import keras_api
from keras_qdq._internals.tf_api import without_autograph
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import layers_of, stateful_layers
from keras_qdq.layers._float_weights import shifts_of
from keras_qdq.layers._hook import PLAIN, LayerHook, using_hook
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._quantizer import Quantizer


def traced(
    model: keras.Layer, hook: LayerHook = PLAIN, around: Callable[..., Any] = operator.call
) -> Callable[[Any], Any]:
    """Returns the model's inference as a function that is traced once for all batch sizes.

    `around` wraps each run: it gets a function that runs the model, and its result is returned.
    """

    @without_autograph
    def infer(inputs: Any) -> Any:
        with using_hook(hook), steady_ranges():
            return around(lambda: model(inputs, training=False))

    specs = input_specs(model) if isinstance(model, keras.Model) else None
    if specs is None:
        return tf.function(infer, reduce_retracing=True)
    unnamed = keras.tree.map_structure(lambda spec: tf.TensorSpec(spec.shape, spec.dtype), specs)
    # Called directly, a concrete function spares users TensorFlow's warning about retracing.
    concrete = tf.function(infer).get_concrete_function(unnamed)
    return lambda inputs: concrete(keras.tree.map_structure(tf.constant, inputs))


class _TracingLoops(LayerHook):
    def loop(
        self, step: LoopStep, x: tf.Tensor, valid: Any, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        if not tf.executing_eagerly():
            return super().loop(step, x, valid, states, training)
        return step.traced_inference(x, self)(x, valid, states)


QUICK = _TracingLoops()
"""The hook for a few eager calls in a `Sandbox`. It traces only loops, which are slow eagerly."""


def untraced(model: keras.Layer, hook: LayerHook = QUICK) -> Callable[[Any], Any]:
    """Returns the model's inference as an eager function, which must be called in a `Sandbox`.

    Use it instead of `traced` for so few batches that tracing would take longer than running.
    """

    def infer(inputs: Any) -> Any:
        with using_hook(hook), steady_ranges():
            return model(keras.tree.map_structure(tf.constant, inputs), training=False)

    return infer


class Sandbox(keras_api.Redirecting):
    """A context in which this thread has a private copy of a model's switches and running state.

    A tool can therefore switch rounding on and off while other threads go on using the model. In
    the sandbox, a layer whose rounding is off has its float weights, even if `optimize_weights` has
    replaced them.
    """

    def __init__(self, model: keras.Layer) -> None:
        switches = [quantizer.enabled for quantizer in layers_of(model, Quantizer)]
        private = (*switches, *running_state(model))
        super().__init__({id(v): tf.Variable(v.numpy(), trainable=False) for v in private})
        self._shifts = {
            id(weight): (tf.constant(shift), wrapper.weight_quantizers[0].enabled)
            for wrapper, weight, shift in shifts_of(model)
        }

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        if id(variable) not in self._shifts:
            return value
        shift, enabled = self._shifts[id(variable)]
        value = keras_api.stored_value(variable) if value is None else value
        return value - shift * tf.cast(1 - tf.convert_to_tensor(enabled), shift.dtype)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        if id(update[0]) not in self._shifts:  # Writing back a read value would shift it twice.
            super().add_update(update)


def watch(observe: Callable[..., None], *tensors: tf.Tensor) -> None:
    """Hands tensors to `observe`, as float32 arrays, whenever the traced function gets here."""
    tf.numpy_function(observe, [tf.cast(x, tf.float32) for x in tensors], [])


def running_state(model: keras.Layer) -> list[keras.Variable]:
    """Returns the variables that inference may change.

    These are recurrent states, seeds, and the statistics of a batch norm with `training=True`.
    """
    lasting = [w for q in layers_of(model, Quantizer) for w in q.weights]
    excluded = set(map(id, lasting + keras_api.learnable_weights(model)))
    states = [rnn.states for rnn in stateful_layers(model)]
    variables = [*model.variables, *keras.tree.flatten(states)]
    return [v for v in variables if v is not None and id(v) not in excluded]


@contextlib.contextmanager
def switched(quantizers: Iterable[Quantizer], enabled: bool) -> Iterator[None]:
    """Turns the rounding of `quantizers` on or off inside the context."""
    switches = [quantizer.enabled for quantizer in quantizers]
    with restoring(switches):
        for switch in switches:
            switch.assign(float(enabled))
        yield


@contextlib.contextmanager
def restoring(variables: list[keras.Variable], *, only_on_error: bool = False) -> Iterator[None]:
    """Restores the current values of `variables` when the context exits."""
    values = [np.asarray(variable).copy() for variable in variables]
    keep = False
    try:
        yield
        keep = only_on_error
    finally:
        if not keep:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
