"""`predict` and `evaluate` fold and round each weight once, and not for each batch.

The results are hidden arguments of the traced step. They belong to one call on one thread, and go
when it returns, so they can't be stale.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._exact_linear import IntegerWeights, integer_weights
from keras_qdq.layers._exactness import exact_kernels
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._steps import prepared_weights
from keras_qdq.ops._arithmetic import wide_division

_HOOKS = [
    f"on_{loop}_{at}"
    for loop in ("test", "predict")
    for at in ("begin", "batch_begin", "batch_end")
]


@dataclasses.dataclass
class _Run:
    """One call of `predict` or `evaluate`."""

    model: keras.Model
    preparation: Any = None
    weights: list[tf.Tensor] | None = None


_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


class _Preparation:
    """The part of inference that needs no data, as a function of its own."""

    def __init__(self, model: keras.Model) -> None:
        self._wrappers = [layer for layer in model.layers if isinstance(layer, Quantized)]
        self._layout: dict[Any, Any] = {}

    @functools.cached_property
    def compute(self) -> Any:
        with tf.init_scope():
            return tf.function(self._tensors, autograph=False).get_concrete_function()

    def arguments(self) -> dict[Any, Any]:
        """For the step that is being traced."""
        tensors = iter(tf_api.given_at_each_call(_weights_of_run, self.compute.structured_outputs))

        def take(value: Any) -> Any:
            return next(tensors) if isinstance(value, tf.TensorSpec) else value

        return {key: tf.nest.map_structure(take, entry) for key, entry in self._layout.items()}

    @steady_ranges()
    def _tensors(self) -> list[tf.Tensor]:
        tensors = []

        def give(value: Any) -> Any:
            if not tf.is_tensor(value):
                return value
            tensors.append(value)
            return tf.TensorSpec.from_tensor(value)

        for wrapper in self._wrappers:
            with wide_division(bool(wrapper.target_name)):
                for key, entry in _entries(wrapper):
                    self._layout[key] = tf.nest.map_structure(give, entry)
        return tensors


def _entries(wrapper: Quantized) -> Iterator[tuple[Any, Any]]:
    for step in map(wrapper.step, range(len(wrapper.links))):
        if isinstance(step, LinearStep):
            kernel = (folded := step.folded()).rounded_kernel()
            yield step.link, (folded := folded._replace(kernel=kernel, rounded=kernel))
            if exact_kernels(step):
                yield (step.link, IntegerWeights), integer_weights(step, folded)
        else:
            yield from ((q, q.apply(weight).y) for q, weight in step.weights_to_round())


def _weights_of_run() -> list[tf.Tensor]:
    run = _run.get()
    assert run is not None
    if run.weights is None:  # Not before the first batch: `SwapEMAWeights` acts as the run begins.
        run.weights = run.preparation.compute()
    return run.weights


@contextlib.contextmanager
def one_run(model: keras.Model, callbacks: Any) -> Iterator[None]:
    """Around `predict` or `evaluate`. It prepares nothing if a weight may change on the way."""
    listed = getattr(callbacks, "callbacks", None) or keras.tree.flatten(callbacks or [])
    hooks = [getattr(callback, name, None) for callback in listed for name in _HOOKS]
    may_change = any(not getattr(hook, "__module__", "").startswith("keras.src") for hook in hooks)
    may_change |= any(wrapper.placement.training for wrapper in layers_of(model, Quantized))
    # Hidden arguments do not reach into the loop that `steps_per_execution` makes.
    is_plain = tf.executing_eagerly() and not model.run_eagerly and model.steps_per_execution == 1
    token = _run.set(_Run(model) if is_plain and not may_change else None)
    try:
        yield
    finally:
        _run.reset(token)


def with_preparation(model: keras.Model, make: Callable[[], Any]) -> Callable[..., Any]:
    """Two step functions in one: for a run, and for single batches. `make` gives one, untraced."""
    for_runs, for_batches, preparation = make(), make(), _Preparation(model)

    def function(data: Any) -> Any:
        if (run := _run.get()) is None or run.model is not model:
            return for_batches(data)
        run.preparation = run.preparation or preparation
        return for_runs(data)

    return function


@contextlib.contextmanager
def using_preparation(model: keras.Model) -> Iterator[None]:
    """Around the model's call in a step. A replica's thread is in no run, and rounds for itself."""
    run = _run.get()
    is_prepared = run and run.model is model and run.preparation and not tf.executing_eagerly()
    token = prepared_weights.set(run.preparation.arguments() if run and is_prepared else None)
    try:
        yield
    finally:
        prepared_weights.reset(token)
