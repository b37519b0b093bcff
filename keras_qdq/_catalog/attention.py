"""Expands attention layers into their projections, matrix products and softmax."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotExpand, Parts, Primitive, Tensor
from keras_qdq._catalog.rows import COMPUTES
from keras_qdq._catalog.sizes import SizeOf, reshaped
from keras_qdq._catalog.softmax import mask_out
from keras_qdq._graph.shapes import product
from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable


@serializable
class Window(Primitive):
    """Makes the `[1, queries, keys]` mask of the keys that each query may attend to by position."""

    fields = ("causal", "width")
    is_exact = True

    def call(self, inputs: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        rows, columns = (tf.range(x.shape[1] or tf.shape(x)[1]) for x in (inputs, keys))
        lag = rows[None, :, None] - columns[None, None, :]
        if self.width is None:
            return lag >= 0
        return (lag >= 0 if self.causal else lag > -self.width) & (lag < self.width)

    def compute_output_spec(self, inputs: Tensor, keys: Tensor) -> Tensor:
        return keras.KerasTensor((1, inputs.shape[1], keys.shape[1]), "bool")


registry.add_layers(COMPUTES, "MultiHeadAttention GroupQueryAttention")
registry.MASK_READERS.append(layers.MultiHeadAttention)


@registry.expands(layers.MultiHeadAttention, layers.GroupQueryAttention, in_any_scheme=True)
def _attention(
    parts: Parts,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    query_mask: Tensor | None = None,
    value_mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    layer = parts.source
    config = layer.get_config()
    if isinstance(layer, layers.MultiHeadAttention):
        # MultiHeadAttention ignores its `query_mask` argument.
        query_mask = keras_api.get_mask(query)
    given = (query_mask, -1), (value_mask, -2), (key_mask, -2)
    masks = [ops.expand_dims(_as_bool(mask), axis) for mask, axis in given if mask is not None]
    masks += [] if attention_mask is None else [_as_bool(attention_mask)]
    if use_causal_mask or config.get("sliding_window"):
        window = Window(causal=use_causal_mask, width=config.get("sliding_window"))
        masks.append(window(query, value))
    positions = list(range(1, len(query.shape) - 1))
    axes = sorted(axis % len(query.shape) for axis in config.get("attention_axes") or positions)
    if len(positions) != 1 and (masks or return_attention_scores):
        raise CannotExpand("it attends within an image, and has a mask or returns its scores")
    others = [axis for axis in positions if axis not in axes]
    order = [0, *others, *axes, len(positions) + 1, len(positions) + 2]

    def in_rows(x: Tensor) -> Tensor:
        """Merges the attention axes into one axis, and moves other position axes into the batch."""
        if len(positions) == 1:
            return x
        length = product([x.shape[axis] for axis in axes])
        if others and len(axes) > 1 and not length:
            raise CannotExpand("it attends over only some axes, which have free sizes")
        rows = [-1, length or SizeOf(x, axes[0])] if others or length else [SizeOf(x, 0), -1]
        return reshaped(ops.transpose(x, order) if others else x, [*rows, *x.shape[-2:]])

    projections = keras_api.attention_projections(layer)
    queries = _project(parts, projections[0], query)
    keys = _project(parts, projections[1], value if key is None else key)
    values = _project(parts, projections[2], value)
    drop = parts.make("dropout", layers.Dropout, query, rate=layer.dropout, seed=layer.seed)
    queries *= 1 / math.sqrt(queries.shape[-1])
    queries, keys, values = map(in_rows, (queries, keys, values))
    softmax = functools.partial(parts.call, "softmax", layers.Softmax)
    dropout = drop if layer.dropout else None
    y, attention = _attend(queries, keys, values, masks, softmax, dropout, return_attention_scores)
    if len(positions) != 1:
        y = reshaped(y, [*(SizeOf(query, axis) for axis in order[:-2]), *y.shape[-2:]])
        y = ops.transpose(y, np.argsort(order).tolist()) if others else y
    if (gate := keras_api.attention_gate(layer)) is not None:
        y = y * _project(parts, gate, query)
    y = _project(parts, projections[3], y, summed=2)
    return (y, attention) if return_attention_scores else y


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    masks: list[Any],
    softmax: Callable[[Tensor], Tensor],
    drop: Callable[[Tensor], Tensor] | None = None,
    shows_weights: bool = False,
    bias: Any = None,
) -> tuple[Tensor, Tensor]:
    """Returns `softmax(where(mask, q @ k.T + bias, -1e9)) @ v` and the attention weights.

    The tensors are `[batch, length, heads, width]`. Several heads may share keys and values.
    """
    if None in (*queries.shape[2:], *keys.shape[2:]):
        raise CannotExpand("its heads are of unknown number or width")
    if (repeats := queries.shape[2] // keys.shape[2]) > 1:
        keys, values = (ops.repeat(x, repeats, axis=2) for x in (keys, values))
    queries, keys, values = (ops.transpose(x, (0, 2, 1, 3)) for x in (queries, keys, values))
    scores = ops.matmul(queries, ops.transpose(keys, (0, 1, 3, 2)))
    scores = scores if bias is None else scores + bias
    mask = functools.reduce(ops.logical_and, masks) if masks else None
    while mask is not None and len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    weights = softmax(scores if mask is None else mask_out(mask, scores))
    # Keras zeroes the weights of a fully masked row only with dropout or returned scores.
    if mask is not None and (drop or shows_weights):
        weights = ops.where(mask, weights, 0.0)
    y = ops.matmul(drop(weights) if drop else weights, values)
    return ops.transpose(y, (0, 2, 1, 3)), weights


@registry.expands("DotProductAttention", in_any_scheme=True)
def _dot_product_attention(
    parts: Parts,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
) -> Tensor:
    masks = [] if mask is None else [ops.expand_dims(mask, 0) if len(mask.shape) == 3 else mask]
    if parts.source.is_causal:
        masks.append(ops.expand_dims(Window(causal=True, width=None)(query, key), 0))
    query *= (query.shape[-1] or 1) ** -0.5 if scale is None else scale
    return _attend(query, key, value, masks, ops.softmax, bias=bias)[0]


@registry.expands(layers.Attention)
def _plain_attention(
    parts: Parts,
    inputs: list[Tensor],
    mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    """Expands Luong attention (`Attention`) and Bahdanau attention (`AdditiveAttention`)."""
    layer, (query, value, key) = parts.source, [*inputs, inputs[1]][:3]
    query_mask, allowed = (
        own if own is None else _as_bool(own) for own in (mask or [None] * 2)[:2]
    )
    if allowed is not None and (use_causal_mask or len(allowed.shape) == 2):
        allowed = ops.expand_dims(allowed, -2)
    if use_causal_mask and len(query.shape) != 3:
        raise CannotExpand("its causal mask is not over axis 1")
    if use_causal_mask:
        window = Window(causal=True, width=None)(query, key)
        allowed = window if allowed is None else ops.logical_and(allowed, window)
    scores = _plain_scores(layer, query, key)
    scores = scores if allowed is None else mask_out(allowed, scores)
    weights = parts.call("softmax", layers.Softmax, scores)
    weights = weights if allowed is None else ops.where(allowed, weights, 0.0)
    if layer.dropout:
        weights = parts.call(
            "dropout", layers.Dropout, weights, rate=layer.dropout, seed=layer.seed
        )
    y = ops.matmul(weights, value)
    y = y if query_mask is None else ops.where(ops.expand_dims(query_mask, -1), y, 0.0)
    return (y, weights) if return_attention_scores else y


def _plain_scores(layer: layers.Attention, query: Tensor, key: Tensor) -> Tensor:
    def scaled(x: Tensor) -> Tensor:
        return x if layer.scale is None else ops.multiply(x, layer.scale)

    is_additive = isinstance(layer, layers.AdditiveAttention)
    if layer.score_mode == "dot" and not is_additive:
        return ops.matmul(scaled(query), ops.swapaxes(key, -2, -1))
    pairs = ops.expand_dims(query, -2) + ops.expand_dims(key, -3)
    if not is_additive:
        return ops.multiply(ops.sum(ops.tanh(scaled(pairs)), -1), layer.concat_score_weight)
    energies = ops.tanh(pairs)
    return ops.sum(energies, -1) if layer.scale is None else ops.matmul(energies, layer.scale)


def between_projections(
    layer: layers.MultiHeadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes attention from the projected inputs, for tracing the `call` of a subclass.

    It replaces Keras's `_compute_attention`, which does not run on symbolic tensors.
    """
    if len(query.shape) != 4:
        raise CannotExpand("it attends over several axes")
    masks = [] if attention_mask is None else [_as_bool(attention_mask)]
    masks += [Window(causal=True, width=None)(query, value)] if use_causal_mask else []
    softmax, dropout = keras_api.attention_steps(layer)
    drop = functools.partial(dropout, training=training) if layer.dropout else None
    query *= 1 / math.sqrt(layer.key_dim)
    return _attend(query, key, value, masks, softmax, drop, return_attention_scores)


def _project(parts: Parts, dense: layers.EinsumDense, x: Tensor, summed: int = 1) -> Tensor:
    """Applies one projection of attention, with an equation that keeps the sequence length."""
    axes = string.ascii_lowercase[: len(dense.kernel.shape)]
    return parts.call(
        dense.name,
        layers.EinsumDense,
        x,
        dense.weights,
        dense,
        equation=f"...{axes[:summed]},{axes}->...{axes[summed:]}",
        output_shape=tuple(dense.kernel.shape[summed:]),
        bias_axes=None if dense.bias is None else axes[summed:],
        activation=dense.activation,
        activity_regularizer=dense.activity_regularizer,
        lora_rank=dense.lora_rank,
        lora_alpha=dense.lora_alpha,
    )


def _as_bool(mask: Any) -> Any:
    return mask if keras.backend.standardize_dtype(mask.dtype) == "bool" else ops.cast(mask, "bool")
