"""Checking that the graph from an older `.keras` file can take a target."""

import keras

from keras_qdq._catalog.softmax import softmax_axis
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._targets.target import FEW_KEYS
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._quantized import Quantized

_RECURRENT = keras.layers.SimpleRNN, keras.layers.LSTM, keras.layers.GRU
_EXPANDED_SINCE = (*_RECURRENT, keras.layers.Bidirectional, keras.layers.GroupQueryAttention)


def check_takes_target(model: keras.Model) -> None:
    """Raises if `quantize_model(target=...)` would give a better model than this one can become."""
    graphs = filter(None, map(keras_api.graph_of, layers_of(model, keras.Model)))
    for call in (call for graph in graphs for call in keras_api.calls_of(graph)):
        if isinstance(call.operation, Quantized) and (problem := _problem(call)):
            raise ValueError(
                f"Layer {call.operation.source_path()!r} {problem} in this old model. Call "
                "`quantize_model(model, target=...)` on the float model, carry the training over "
                "with `keras_qdq.copy_weights`, and calibrate."
            )


def _problem(call: Call) -> str | None:
    step = call.operation.step(call.kwargs.get("site", 0))
    row, link = step.plan.row, step.link
    if row.inherits_range and link.keeps_grid and not step.outputs and any(link.sources.values()):
        is_one_grid = len(set(link.sources.values())) == 1 or len(link.shared) == len(link.sources)
        if not (is_one_grid and row.only_moves(call.args, call.kwargs)):
            return "makes floats, and no quantizer follows it"
    is_old = step.placement.format_version < 3 and not step.target
    if not (is_old and step.placement.path and step.outputs):
        return None
    if isinstance(step.layer, _EXPANDED_SINCE):
        return "computes in float"
    if row.is_softmax and step.outputs[0].num_bits == 8 and not step.outputs[0].feeds_loss:
        keys = call.outputs[0].shape[softmax_axis(step.layer) or 0]
        return "rounds probabilities too coarsely" if keys is None or keys > FEW_KEYS else None
    return None
