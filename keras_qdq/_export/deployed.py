"""Export's own copy of a model, set up as the device runs it."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._catalog.registry import change_for_export, is_layer
from keras_qdq._internals.twins import twin_of
from keras_qdq._running import running_state
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantizer import Quantizer


def deployed_copy(model: keras.Model, *, for_microcontroller: bool) -> keras.Model:
    """It computes in float32, shares the weights of `model`, and has its own state and switches."""
    switches = [quantizer.enabled for quantizer in layers_of(model, Quantizer)]
    twin = twin_of(model, [*running_state(model), *switches])
    for layer in layers_of(twin, keras.Layer):
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
        change_for_export(layer, for_microcontroller=for_microcontroller)
    for operation in bare_operations(twin):
        change_for_export(operation, for_microcontroller=for_microcontroller)
        operation.call = _scoped(operation.call, operation.name)
    return twin


def bare_operations(model: keras.Model) -> set[keras.Operation]:
    """The `keras.ops` in the graphs of `model` that no layer wraps."""
    graphs = layers_of(model, keras.Function)
    return {op for graph in graphs for op in graph.operations if not is_layer(op)}


def _scoped(call: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Names the nodes that it makes, as a layer does, so that an error can be traced back."""

    def scoped(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(name):
            return call(*args, **kwargs)

    return scoped
