"""Layers that run over time steps."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog.inert import WithMask
from keras_qdq._catalog.moving import Rounded
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor
from keras_qdq._catalog.registry import EXPORT_CHANGES, add_classes, add_layers, expands
from keras_qdq._catalog.rows import COMPUTES, is_float
from keras_qdq._catalog.sizes import reshaped, sizes_of
from keras_qdq._saving import serializable

add_layers(COMPUTES, "SimpleRNN LSTM GRU RNN Bidirectional TimeDistributed")
add_layers(COMPUTES, "ConvLSTM1D ConvLSTM2D ConvLSTM3D")

_MERGES: dict[str | None, Callable[[Tensor, Tensor], Any]] = {
    "concat": lambda a, b: ops.concatenate([a, b], axis=-1),
    "sum": ops.add,
    "mul": ops.multiply,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}


@serializable
class NonzeroSteps(Primitive):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.not_equal(inputs, 0.0), axis=-1)

    def compute_output_spec(self, inputs: Tensor) -> Tensor:
        return Tensor(inputs.shape[:-1], "bool")


add_classes(COMPUTES, NonzeroSteps)


@expands(layers.Masking)
def _masking(parts: Parts, x: Tensor) -> Tensor:
    """Expands `Masking` so that the mask is computed from the rounded input.

    A device gets only integers, and every grid has an integer for 0.
    """
    if np.any(parts.source.mask_value) or not is_float(x):
        raise CannotExpand("only a `mask_value` of 0 is sure to survive rounding")
    x = parts.call("rounded", Rounded, x)
    return WithMask()(x, parts.call("mask", NonzeroSteps, x))


@expands(layers.TimeDistributed, in_any_scheme=True)
def _time_distributed(parts: Parts, x: Tensor, mask: Any = None) -> Tensor:
    inner = parts.source.layer
    is_dense = type(inner) is layers.Dense
    if inner.activity_regularizer:
        parts.notes.append(
            "Keras ignores the activity regularizer of the layer inside it, but the quantized "
            "model applies it. Drop the regularizer, or give it to the TimeDistributed."
        )
    if is_dense:
        return inner(x)
    takes_mask = mask is not None and "mask" in inspect.signature(inner.call).parameters
    masks = {"mask": reshaped(mask, [-1, *sizes_of(mask)[2:]])} if takes_mask else {}
    y = inner(reshaped(x, [-1, *sizes_of(x)[2:]]), **masks)
    return reshaped(y, [*sizes_of(x)[:2], *sizes_of(y)[1:]])


@expands(layers.Bidirectional)
def _bidirectional(parts: Parts, x: Tensor, initial_state: Any = None, mask: Any = None) -> Any:
    layer, half = parts.source, len(initial_state or ()) // 2
    halves = (initial_state[:half], initial_state[half:]) if half else (None, None)
    pairs = zip((layer.forward_layer, layer.backward_layer), halves, strict=True)
    results = [keras.tree.flatten(rnn(x, initial_state=own, mask=mask)) for rnn, own in pairs]
    (forward, *first_states), (backward, *second_states) = results
    backward = ops.flip(backward, axis=1) if layer.return_sequences else backward
    merged = _MERGES[layer.merge_mode](forward, backward)
    states = (*first_states, *second_states)
    return (*keras.tree.flatten(merged), *states) if layer.return_state else merged


def _unroll(layer: layers.RNN) -> None:
    config = layer.get_build_config() or {}
    shape = config.get("input_shape") or config.get("shapes_dict", {}).get("sequences_shape")
    if shape is not None and shape[1] is not None:
        layer.unroll = True
    for rate in {"dropout", "recurrent_dropout"} & vars(layer.cell).keys():
        setattr(layer.cell, rate, 0.0)  # Keras draws dropout masks in inference too.


def _time_as_batch(layer: layers.TimeDistributed) -> None:
    """Makes `TimeDistributed` merge the time axis into the batch when its length is free.

    For a free length, Keras's own `call` is a loop with lists of tensors.
    """
    own_call = layer.call

    def call(inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if inputs.shape[1] is not None:
            return own_call(inputs, training=training, mask=mask)
        batch, length, *rest = ops.shape(inputs)
        frames = ops.reshape(inputs, (-1, *rest))
        masks = {} if mask is None else {"mask": ops.reshape(mask, (-1, *ops.shape(mask)[2:]))}
        y = layer.layer(frames, **masks)
        return ops.reshape(y, (batch, length, *ops.shape(y)[1:]))

    layer.call = call


EXPORT_CHANGES.update({layers.RNN: _unroll, layers.TimeDistributed: _time_as_batch})
