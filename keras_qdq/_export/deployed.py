"""Export's own copy of a model, set up as the device runs it."""

import keras

from keras_qdq._catalog.registry import change_for_export, is_layer
from keras_qdq._export.origins import Origins
from keras_qdq._internals.twins import twin_of
from keras_qdq._running import running_state
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer


def deployed_copy(model: keras.Model, *, will_run: bool) -> tuple[keras.Model, Origins]:
    """Returns a copy that computes in float32, and that shares the weights of `model`.

    If it `will_run` and is not only traced, it gets a running state and switches of its own.
    """
    switches = [quantizer.enabled for quantizer in layers_of(model, Quantizer)]
    copy = twin_of(model, [*running_state(model), *switches] if will_run else [])
    layers = layers_of(copy, keras.Layer)
    graphs = [layer for layer in layers if isinstance(layer, keras.Function)]
    operations = {op for graph in graphs for op in graph.operations if not is_layer(op)}
    operations |= {w.layer for w in layers if isinstance(w, Quantized) and not is_layer(w.layer)}
    for layer in layers:
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
    for operation in (*layers, *operations):
        change_for_export(operation)
    return copy, Origins(copy, operations)
