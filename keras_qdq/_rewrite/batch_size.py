"""Traces code that reads the batch size, as in `reshape(x, (shape(x)[0], -1))`.

A symbolic batch has no size to read. So the trace runs with a stand-in size, and afterwards every
call that uses that number is rewritten to work with any batch size.
"""

import numbers
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_qdq._catalog.moving import RepeatBatch
from keras_qdq._catalog.parts import CannotExpand
from keras_qdq._catalog.registry import is_custom, operation_name
from keras_qdq._internals.keras_api import Call, call_like, producer
from keras_qdq._rewrite.branches import settings
from keras_qdq._rewrite.graph import CallGraph, Values, calls_behind, tensors_in

STAND_IN = 7919  # A prime, so that its multiples are unlikely to be anything else.


def generalize(graph: CallGraph, batch: keras.KerasTensor) -> CallGraph:
    """Returns `graph` for any batch size. `batch` is any of its tensors that has a batch axis."""
    repeats = any(type(call.operation) is RepeatBatch for call in graph.calls)
    if not (repeats or any(_uses_stand_in(c.operation, c.args, c.kwargs) for c in graph.calls)):
        return graph
    values = Values()
    for call in graph.calls:
        args, kwargs = values[call.args], values[call.kwargs]
        args, kwargs = keras.tree.map_structure(lambda x: _repeated(x, batch), (args, kwargs))
        if _is_default_state(call.operation, kwargs.get("initial_state")):
            kwargs = {**kwargs, "initial_state": None}
        if _uses_stand_in(call.operation, args, kwargs):
            values.bind(call.outputs, _rewrite(call, args[0], batch))
        elif is_custom(call.operation):  # A custom layer may not accept symbolic tensors.
            values.bind(call.outputs, call_like(call, args, kwargs))
        else:
            values.bind(call.outputs, call.operation(*args, **kwargs))
    outputs = values[graph.outputs]
    return CallGraph(calls_behind(outputs), outputs)


def _is_batch_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and value != 0 and int(value) % STAND_IN == 0


def _is_same_for_each_sample(value: Any) -> bool:
    """Whether `value` is a constant with equal samples, such as `zeros((batch, units))`."""
    is_constant = hasattr(value, "shape") and not isinstance(value, keras.KerasTensor)
    return is_constant and value.shape[:1] == (STAND_IN,) and bool(np.all(value == value[:1]))


def _repeated(value: Any, batch: keras.KerasTensor) -> Any:
    if not _is_same_for_each_sample(value):
        return value
    first = ops.convert_to_tensor(value[:1])
    return RepeatBatch(dtype=keras.backend.standardize_dtype(first.dtype))(first, batch)


def _is_default_state(layer: keras.Operation, given: Any) -> bool:
    """Whether `given` is the layer's default initial state. Dropping it lets the state stream."""
    calls = list(map(producer, keras.tree.flatten(given)))
    states = [call.args[0] for call in calls if call and type(call.operation) is RepeatBatch]
    if not isinstance(layer, keras.layers.RNN) or len(states) < len(calls) or tensors_in(states):
        return False
    pairs = zip(states, keras.tree.flatten(layer.get_initial_state(1)), strict=True)
    return not layer.stateful and all(np.array_equal(ours, own) for ours, own in pairs)


def _uses_stand_in(operation: keras.Operation, args: Any, kwargs: Any) -> bool:
    values = keras.tree.flatten((args, kwargs))
    if not isinstance(operation, keras.Layer):
        values += keras.tree.flatten(settings(operation))
    numbers_used = []
    for value in values:
        if isinstance(value, slice):
            numbers_used += [value.start, value.stop]
        elif not isinstance(value, keras.KerasTensor | keras.Variable):
            numbers_used.extend(getattr(value, "shape", None) or [value])
    return any(map(_is_batch_size, numbers_used))


def _rewrite(call: Call, x: Any, batch: keras.KerasTensor) -> keras.KerasTensor:
    name, shape = operation_name(call.operation), call.outputs[0].shape
    if isinstance(x, keras.KerasTensor) and sum(map(_is_batch_size, shape)) == 1:
        if name == "Reshape":
            return ops.reshape(x, [-1 if _is_batch_size(size) else size for size in shape])
        if name in ("BroadcastTo", "Tile", "Repeat") and shape[0] == STAND_IN:
            x = x if len(x.shape) == len(shape) else ops.reshape(x, _padded(x.shape, len(shape)))
            repeats = [1] + [new // old for new, old in zip(shape[1:], x.shape[1:], strict=True)]
            x = x if max(repeats) == 1 else ops.tile(x, repeats)
            return RepeatBatch(dtype=x.dtype)(x, batch) if x.shape[0] == 1 else x
    raise CannotExpand(f"it passes the batch size to {type(call.operation).__name__}")


def _padded(shape: tuple[int, ...], rank: int) -> list[int]:
    return [1] * (rank - len(shape)) + [-1 if _is_batch_size(size) else size for size in shape]
