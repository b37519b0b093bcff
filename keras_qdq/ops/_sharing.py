"""Traces a portable op once for all of its calls under XLA, which inlines them anyway.

A portable quantizer is over a hundred TensorFlow ops, and a model has hundreds of quantizers.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.ops._arithmetic import computed_once, divides_widely, values_only

_Function = TypeVar("_Function", bound=Callable[..., Any])
_traces: dict[Hashable, Any] = {}


def split_tensors(nested: Any) -> tuple[list[tf.Tensor], Hashable, Callable[..., Any]]:
    """Separates the tensors in `nested` from its other leaves.

    Returns the tensors, a hashable key for everything else, and a function that rebuilds `nested`
    around new tensors.
    """
    leaves = tf.nest.flatten(nested)
    layout = tf.nest.pack_sequence_as(nested, [0] * len(leaves))
    settings = tuple(tf.Tensor if tf.is_tensor(leaf) else leaf for leaf in leaves)

    def put_in(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        filled = [next(given) if leaf is tf.Tensor else leaf for leaf in settings]
        return tf.nest.pack_sequence_as(layout, filled)

    return list(filter(tf.is_tensor, leaves)), (repr(layout), settings), put_in


def shared_under_xla(function: _Function) -> _Function:
    """Makes calls of `function` under XLA share traces. Non-tensor arguments must be hashable."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        # In a loop's body, `hoisting` has to see the individual ops.
        if not tf_api.in_xla() or values_only.get() or tf_api.is_loop_body(tf_api.current_graph()):
            return function(*args)
        tensors, key, put_in = split_tensors(args)
        return _call(
            lambda *own: function(*put_in(*own)), (function, key, divides_widely.get()), tensors
        )

    return cast(_Function, call)


def _call(function: Callable[..., Any], key: Hashable, tensors: list[tf.Tensor]) -> Any:
    """Calls the shared trace of `function`. Its gradient is a second shared function.

    The gradient function starts again from the inputs, and takes nothing from the forward call.

    TensorFlow's own gradient of a call would pass shapes from one function to the other. XLA needs
    those as constants, and would then compile the model anew for each batch of data.
    """
    specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors)
    if (key, specs) not in _traces:
        forward = tf.function(functools.partial(_values, function), autograph=False)
        _traces[key, specs] = forward.get_concrete_function(*specs)
    traced = _traces[key, specs]

    @tf.custom_gradient
    def differentiable(*inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        def backward(*upstream: tf.Tensor) -> Any:
            gradient = functools.partial(_gradient, function, len(inputs))
            return _call(gradient, (key, _gradient), [*inputs, *upstream])

        with tf_api.without_tapes():
            results = tf.nest.flatten(traced(*inputs))
        return [y for y in results if y is not None], backward

    results = iter(differentiable(*tensors))
    return tf.nest.map_structure(
        lambda y: y if y is None else next(results), traced.structured_outputs
    )


def _values(function: Callable[..., Any], *inputs: tf.Tensor) -> Any:
    with _leaving_out_gradients(True):
        return computed_once(function(*inputs))


@contextlib.contextmanager
def _leaving_out_gradients(is_so: bool) -> Iterator[None]:
    token = values_only.set(is_so)
    try:
        yield
    finally:
        values_only.reset(token)


def _gradient(function: Callable[..., Any], count: int, *tensors: tf.Tensor) -> list[Any]:
    """Returns the gradients of the first `count` tensors. The rest are the upstream gradients."""
    inputs = list(tensors[:count])
    with _leaving_out_gradients(False), tf.GradientTape() as tape:
        tape.watch([x for x in inputs if x.dtype.is_floating])
        outputs = [y for y in tf.nest.flatten(function(*inputs)) if y is not None]
    return tape.gradient(outputs, inputs, list(tensors[count:]))
