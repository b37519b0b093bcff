"""The one hook into a running model.

Wrappers hand each layer call to the current hook. The plain `LayerHook` just runs the call, and the
default `DeviceHook` adds a target's exact arithmetic. A tool that watches the model overrides a
method and calls the inherited one. The hook of `export` returns other tensors instead.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.rows import is_float
from keras_qdq._internals import keras_api, tf_api
from keras_qdq._targets import target_in_force
from keras_qdq.layers._activation_quantizer import ActivationQuantizer, Pending
from keras_qdq.layers._exact_linear import exact_linear, exact_scaling
from keras_qdq.layers._exact_operations import requantized, with_exact_result, with_operands_on_grid
from keras_qdq.layers._exactness import exact_kernels, requantizing_kernels
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._links import Link, Source
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._plan import WeightSlot
from keras_qdq.layers._steps import OperationStep, Step, prepared
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops._arithmetic import wide_division
from keras_qdq.ops._epilogues import as_epilogue


class LayerHook:
    finds_ranges = False
    """Whether the hook also gets the inputs of the quantizers that their target bypasses."""

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        """Runs a whole call of a wrapper, including its output quantizers."""
        if isinstance(step, LinearStep):
            x = step.prepare(args[0], kwargs.get("mask", keras_api.get_mask(args[0])))
            y = self._finish(step, 0, self.linear(step, x, training), training)
            return step.view.restore(y)
        with keras_api.keeping_training_flag():
            outputs = self.operation(step, args, kwargs, training)
        if isinstance(outputs, Pending):
            return keras_api.carry_attributes(outputs.x, self._finish(step, 0, outputs, training))
        flat = keras.tree.flatten(outputs)
        for n, y in enumerate(flat):
            if is_float(y):
                x, affine = as_epilogue(y) if training and step.outputs else (y, None)
                flat[n] = self._finish(step, n, Pending(x, affine, step.plan.clamp), training)
                keras_api.carry_attributes(y, flat[n])
        return keras.tree.pack_sequence_as(outputs, flat)

    def _finish(self, step: Step, output: int, x: Pending, training: bool) -> tf.Tensor:
        return self.activation(step.outputs[output], x, training) if step.outputs else self.value(x)

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        """Runs a linear layer on a prepared input."""
        return step.run(x, training)

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        """Runs any other wrapped layer. A single output may be returned as a `Pending`."""
        rounded = [self.weight(quantizer, slot, training) for quantizer, slot in step.slots()]
        return step.run(args, kwargs, rounded, training)

    def loop(
        self, step: LoopStep, x: tf.Tensor, valid: Any, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        """Runs a recurrence. The layer calls of its body go through this hook too."""
        return step.run(x, valid, states, training)

    def state(self, x: tf.Tensor, source: Source | None, layer: str) -> tf.Tensor:
        """Sees a state that `layer` keeps between calls, as it is read or written.

        The state lies on the grid of `source`.
        """
        return x

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        """Rounds one weight of a layer that `operation` runs."""
        known = prepared(quantizer)
        return quantizer.apply(slot.value(), training).y if known is None else known

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        return quantizer.apply(x, training)

    def value(self, x: Pending) -> tf.Tensor:
        """Finishes an output that is not rounded."""
        return x.value()


class DeviceHook(LayerHook):
    """In inference, computes each layer call in the integer arithmetic of its target, if any."""

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        with wide_division(step.target is not None and not training):
            return super().run(step, args, kwargs, training)

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        if step.placement.prepares_input and not training:
            return exact_scaling(step, x)
        if training or not exact_kernels(step):
            return super().linear(step, x, training)
        return exact_linear(step, x)

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        if training or not (kernels := exact_kernels(step)):
            return super().operation(step, args, kwargs, training)
        args = with_operands_on_grid(kernels, step, args)
        simulate = functools.partial(super().operation, step, args, kwargs, training)
        return with_exact_result(kernels, step, args, simulate)

    def loop(
        self, step: LoopStep, x: tf.Tensor, valid: Any, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        """Traces the loop, since an eager one would refill lookup tables at each time step."""
        if training or not tf.executing_eagerly():
            return super().loop(step, x, valid, states, training)
        with using_hook(DEVICE):
            return step.traced_inference(x, DEVICE)(x, valid, states)

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        if not training and tf_api.is_recording_gradients():
            quantizer.check_can_learn_range()
        if training or not target_in_force(quantizer.target_name):
            return super().activation(quantizer, x, training)
        if kernels := requantizing_kernels(quantizer):
            codings = quantizer.arrival.source.coding(), Source(quantizer).coding()
            x = x._replace(exact=requantized(kernels, x.value(), *codings))
        simulate = functools.partial(super().activation, quantizer, x, training)
        with wide_division(True):
            return x.exact.instead_of(simulate) if x.exact else simulate()


class UnroundingHook(LayerHook):
    """Rounds the weights and no activation, so no layer call may rely on its input's grid."""

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        step = dataclasses.replace(step, link=Link())
        if isinstance(step, LinearStep):
            step = dataclasses.replace(step, dynamic=None)
        return super().run(step, args, kwargs, training)

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        return x.value()


def without_quantizers(step: Any) -> Any:
    """Returns a copy of a layer call that rounds neither its output nor its kernel.

    Other weights still go through `LayerHook.weight`.
    """
    step = dataclasses.replace(step, link=Link(), outputs=[], target=None)
    is_linear = isinstance(step, LinearStep)
    return dataclasses.replace(step, weights=[], dynamic=None) if is_linear else step


PLAIN, DEVICE, UNROUNDED = LayerHook(), DeviceHook(), UnroundingHook()
_current: contextvars.ContextVar[LayerHook] = contextvars.ContextVar("hook", default=DEVICE)
current_hook = _current.get


@contextlib.contextmanager
def using_hook(hook: LayerHook) -> Iterator[None]:
    """Makes `hook` the current hook for this thread, and for the functions traced meanwhile."""
    token = _current.set(hook)
    try:
        yield
    finally:
        _current.reset(token)
