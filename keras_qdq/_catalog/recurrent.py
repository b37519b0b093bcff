"""Layers that run over time steps."""

from typing import Any

from keras import layers, ops

from keras_qdq._catalog.parts import CannotOpen, Parts, Tensor
from keras_qdq._catalog.registry import EXPORT_CHANGES, add_layers, expands
from keras_qdq._catalog.rows import COMPUTES, Row

add_layers(Row(weights={"kernel": -1, "recurrent_kernel": -1}), "SimpleRNNCell LSTMCell GRUCell")
add_layers(COMPUTES, "SimpleRNN LSTM GRU RNN Bidirectional TimeDistributed")


@expands(layers.TimeDistributed, holds_kernels=True)
def _time_distributed(parts: Parts, x: Tensor, mask: Any = None) -> Tensor:
    inner = parts.source.layer
    is_dense = type(inner) is layers.Dense
    if not is_dense and (None in x.shape[1:] or mask is not None):
        raise CannotOpen("its steps are masked, or of unknown number or size")
    if inner.activity_regularizer:
        parts.notes.append(
            "Keras ignores the activity regularizer of the layer inside it, and now it counts. "
            "Drop it, or give it to the TimeDistributed."
        )
    if is_dense:
        return inner(x)
    y = inner(ops.reshape(x, (-1, *x.shape[2:])))
    return ops.reshape(y, (-1, x.shape[1], *y.shape[1:]))


def _unroll(layer: layers.RNN) -> None:
    config = layer.get_build_config() or {}
    shape = config.get("input_shape") or config.get("shapes_dict", {}).get("sequences_shape")
    if shape is not None and shape[1] is not None:
        layer.unroll = True
    for rate in {"dropout", "recurrent_dropout"} & vars(layer.cell).keys():
        setattr(layer.cell, rate, 0.0)  # Keras draws the masks in inference too.


EXPORT_CHANGES[layers.RNN] = _unroll
