"""The changes that a model needs for as long as it is being exported."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_qdq.layers import _primitives, _table
from keras_qdq.layers._control import layers_of


@contextlib.contextmanager
def as_deployed(model: keras.Model) -> Iterator[None]:
    """Runs `model` in float32 and with recurrences unrolled, and then puts it back as it was."""
    with contextlib.ExitStack() as undo:

        def change(layer: keras.Layer, attribute: str, value: Any) -> None:
            if attribute == "call":
                undo.callback(delattr, layer, attribute)
            else:
                undo.callback(setattr, layer, attribute, getattr(layer, attribute))
            setattr(layer, attribute, value)

        for operation in bare_operations(model):
            change(operation, "call", _scoped_call(operation))
        for layer in layers_of(model, keras.Layer):
            if layer.dtype_policy.name.startswith("mixed_"):
                change(layer, "dtype_policy", "float32")
            if not isinstance(layer, keras.layers.RNN):
                continue
            if _has_fixed_length(layer):
                change(layer, "unroll", True)
            for rate in {"dropout", "recurrent_dropout"} & vars(layer.cell).keys():
                change(layer.cell, rate, 0.0)  # Keras draws the masks in inference too.
        yield


def _has_fixed_length(layer: keras.layers.RNN) -> bool:
    config = layer.get_build_config() or {}
    shape = config.get("input_shape") or config.get("shapes_dict", {}).get("sequences_shape")
    return shape is not None and shape[1] is not None


def bare_operations(model: keras.Model) -> set[keras.Operation]:
    """The `keras.ops` in the graphs of `model` that no layer wraps."""
    graphs = layers_of(model, keras.Function)
    return {op for graph in graphs for op in graph.operations if not _table.is_layer(op)}


def _scoped_call(operation: keras.Operation) -> Callable[..., Any]:
    """Names the nodes that it makes, as a layer does, so that an error can be traced back."""
    call, kind = operation.call, _table.operation_name(operation)
    if kind in ("Argmax", "Argmin"):  # Keras's own use bit operations that no runtime has.
        options = {"axis": operation.axis, "keepdims": operation.keepdims}
        call = functools.partial(_primitives.arg_extreme, largest=kind == "Argmax", **options)

    def scoped(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(operation.name):
            return call(*args, **kwargs)

    return scoped
