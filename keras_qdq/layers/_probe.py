"""The one hook into a running model.

Layers hand each of their steps to the current probe, and the plain `Probe` just runs it. A tool
that watches overrides a method and calls the inherited one. Export returns other tensors.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._epilogue import Epilogue
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._operation_step import OperationStep
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.layers._weights import WeightSlot


class Probe:
    rounds = True
    """False if `activation` does not round, so that steps can't rely on their inputs' grids."""

    def linear(self, step: LinearStep, x: tf.Tensor, training: Any) -> tuple[tf.Tensor, Epilogue]:
        """Runs a linear layer on a prepared input."""
        return step.run(x, training)

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: Any) -> Any:
        """Runs any other wrapped layer."""
        rounded = [self.weight(quantizer, slot, training) for quantizer, slot in step.weights]
        return step.run(args, kwargs, rounded, training)

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: Any) -> tf.Tensor:
        """Rounds one of that layer's weights."""
        return quantizer.apply(slot.value(), training).y

    def activation(
        self, quantizer: ActivationQuantizer, x: tf.Tensor, epilogue: Epilogue, training: Any
    ) -> tf.Tensor:
        """Rounds `epilogue(x)`."""
        return quantizer.apply(x, epilogue, training)

    def unrounded(self, x: tf.Tensor, epilogue: Epilogue) -> tf.Tensor:
        """Finishes an output that has no quantizer."""
        return epilogue(x)


class Unrounding(Probe):
    """Rounds the weights, and no activation."""

    rounds = False

    def activation(self, quantizer: Any, x: tf.Tensor, epilogue: Epilogue, training: Any) -> Any:
        return epilogue(x)


PLAIN = Probe()
_current = contextvars.ContextVar("probe", default=PLAIN)
current_probe = _current.get


@contextlib.contextmanager
def probing(probe: Probe) -> Iterator[None]:
    """Holds for this thread, and for the functions that it traces meanwhile."""
    token = _current.set(probe)
    try:
        yield
    finally:
        _current.reset(token)
