"""`predict` and `evaluate` fold and round each weight once per call, and not for each batch.

The prepared weights are hidden arguments of the traced step function. They belong to one call on
one thread, and are dropped when it returns, so they can't be stale.

With a target, the step function also has a lean trace for when all quantizers round. See
`layers/_settled.py`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.layers._activation_quantizer import steady_ranges
from keras_qdq.layers._control import are_all_rounding, layers_of, target_holders
from keras_qdq.layers._exact_linear import IntegerWeights, can_pack, integer_weights
from keras_qdq.layers._exactness import exact_kernels
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._settled import is_settled, settled
from keras_qdq.layers._steps import prepared_weights
from keras_qdq.ops._arithmetic import wide_division

_EAGER_RUNS = 10
"""How often a preparation runs eagerly before it is traced. Tracing takes about as long."""
_HOOKS = [
    f"on_{loop}_{at}"
    for loop in ("test", "predict")
    for at in ("begin", "batch_begin", "batch_end")
]


@dataclasses.dataclass
class _Run:
    """One call of `predict` or `evaluate`."""

    model: keras.Model
    is_settled: bool
    preparation: Any = None
    weights: list[tf.Tensor] | None = None


_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


def _traced_on_first_call(function: Callable[[], Any]) -> Callable[[], Any]:
    """Traces `function` lazily, without counting toward TensorFlow's warning about retracing."""
    concrete = functools.cache(tf.function(function, autograph=False).get_concrete_function)
    return lambda: concrete()()


class _Preparation:
    """The part of inference that needs no data."""

    def __init__(self, model: keras.Model) -> None:
        self._wrappers = [layer for layer in model.layers if isinstance(layer, Quantized)]
        self._layout: dict[Any, Any] = {}
        self._traced = _traced_on_first_call(self._tensors)
        self._runs, self._packs = 0, False

    def compute(self) -> list[tf.Tensor]:
        self._runs += 1
        return self._tensors() if self._runs <= _EAGER_RUNS else self._traced()

    def arguments(self) -> dict[Any, Any]:
        """Returns the prepared weights, as hidden arguments of the function being traced."""
        self._packs = can_pack(tf.constant(0.0))
        with tf.init_scope():
            example = _weights_of_run()
        given = iter(tf_api.given_at_each_call(_weights_of_run, example))

        def take(value: Any) -> Any:
            return next(given) if isinstance(value, tf.TensorSpec) else value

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
                for key, entry in _entries(wrapper, self._packs):
                    self._layout[key] = tf.nest.map_structure(give, entry)
        return tensors


def _entries(wrapper: Quantized, packs: bool) -> Iterator[tuple[Any, Any]]:
    for step in map(wrapper.step, range(len(wrapper.links))):
        if isinstance(step, LinearStep):
            kernel = (folded := step.folded()).rounded_kernel()
            folded = folded._replace(kernel=kernel, rounded=kernel)
            if is_exact := exact_kernels(step):
                yield (step.link, IntegerWeights), integer_weights(step, folded, packs)
            if not (is_exact and is_settled()):
                yield step.link, folded
        else:
            yield from ((q, q.apply(weight).y) for q, weight in step.weights_to_round())


@contextlib.contextmanager
def rounding_weights_once(model: keras.Model) -> Iterator[None]:
    """Rounds the weights once, for a loop that runs the layers many times within one function."""
    entries: dict[Any, Any] = {}
    for wrapper in (layer for layer in model.layers if isinstance(layer, Quantized)):
        with wide_division(bool(wrapper.target_name)):
            entries.update(_entries(wrapper, can_pack(tf.constant(0.0))))
    token = prepared_weights.set(entries)
    try:
        yield
    finally:
        prepared_weights.reset(token)


def _weights_of_run() -> list[tf.Tensor]:
    run = _run.get()
    assert run is not None
    if run.weights is None:  # Not before the first batch: `SwapEMAWeights` acts as the run begins.
        run.weights = run.preparation.compute()
    return run.weights


@contextlib.contextmanager
def one_run(model: keras.Model, callbacks: Any) -> Iterator[None]:
    """Wraps a call of `predict` or `evaluate`. If a weight may change, nothing is prepared."""
    listed = getattr(callbacks, "callbacks", None) or keras.tree.flatten(callbacks or [])
    hooks = [getattr(callback, name, None) for callback in listed for name in _HOOKS]
    may_change = any(not getattr(hook, "__module__", "").startswith("keras.src") for hook in hooks)
    may_change |= any(wrapper.placement.training for wrapper in layers_of(model, Quantized))
    # Hidden arguments do not reach into the loop that `steps_per_execution` makes.
    is_plain = tf.executing_eagerly() and not model.run_eagerly and model.steps_per_execution == 1
    is_run = is_plain and not may_change
    token = _run.set(
        _Run(model, _can_settle(model) and bool(are_all_rounding(model))) if is_run else None
    )
    try:
        yield
    finally:
        _run.reset(token)


def _can_settle(model: keras.Model) -> bool:
    """Whether the model may use settled inference.

    A custom `test_step` or `predict_step`, or a layer that always trains, may change a range or a
    switch.
    """
    own = model.own_steps.methods if model.own_steps else ()
    if "test_step" in own or "predict_step" in own or tf.distribute.has_strategy():
        return False
    has_target = any(layer.target_name for layer in target_holders(model))
    return has_target and not any(w.placement.training for w in layers_of(model, Quantized))


def with_preparation(model: keras.Model, make: Callable[[], Any]) -> Callable[..., Any]:
    """Returns a step function that chooses among four traces.

    There are traces for a whole `predict` or `evaluate` and for single batches, each settled or
    not. `make` returns a new, untraced step function.
    """
    variants = {key: (make(), _Preparation(model)) for key in itertools.product((0, 1), (0, 1))}
    can_settle = _can_settle(model)
    check = _traced_on_first_call(functools.partial(are_all_rounding, model))

    def function(data: Any) -> Any:
        run = _run.get()
        if is_run := run is not None and run.model is model:
            is_lean = run.is_settled
        else:
            is_plain = tf.executing_eagerly() and not tf_api.is_recording_gradients()
            is_lean = can_settle and is_plain and bool(check())
        step, preparation = variants[is_run, is_lean]
        if run and is_run:
            run.preparation = run.preparation or preparation
        with settled(is_lean):
            return step(data)

    return function


@contextlib.contextmanager
def using_preparation(model: keras.Model) -> Iterator[None]:
    """Gives the prepared weights to the model's call in `predict_step` or `test_step`.

    A replica's thread does not see the run, and so rounds the weights itself.
    """
    run = _run.get()
    is_prepared = run and run.model is model and run.preparation and not tf.executing_eagerly()
    token = prepared_weights.set(run.preparation.arguments() if run and is_prepared else None)
    try:
        yield
    finally:
        prepared_weights.reset(token)
