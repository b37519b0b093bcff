"""Attention, and what it is made of: softmax and products of two activations."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_qdq._catalog import registry
from keras_qdq._catalog.parts import CannotOpen, Parts, Primitive, Tensor
from keras_qdq._catalog.registry import DeviceOp, Usage
from keras_qdq._catalog.rows import COMPUTES, Range, Row, is_float
from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable

MASKED_OUT = -1e4
"""A number this negative stands for "masked out"."""
_MASKED_SCORE = -1e9


@serializable
class Window(Primitive):
    """Which keys each query may attend to, by position alone: a `[1, queries, keys]` mask."""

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


registry.add_function(Row(Range.UNIT), "softmax")
registry.add_layers(Row(Range.UNIT), "Softmax")
registry.add_layers(COMPUTES, "MultiHeadAttention GroupQueryAttention Dot")
registry.add_operations(COMPUTES, "Matmul Einsum Tensordot")
registry.MASK_READERS.append(layers.MultiHeadAttention)


@registry.runs_as("Matmul")
def _matmul_op(usage: Usage) -> DeviceOp | None:
    if len(usage.shapes) != 2:
        return None
    rows, columns = (label * (len(own) > 1) for label, own in zip("ik", usage.shapes, strict=True))
    first, second = ("..." * bool(own) for own in (rows, columns))
    equation = f"{first}{rows}j,{second}j{columns}->...{rows}{columns}"
    return DeviceOp("einsum", {"equation": equation})


@registry.runs_as("Tensordot")
def _tensordot_op(usage: Usage) -> DeviceOp | None:
    axes = usage.layer.axes
    pairs = ([*range(-axes, 0)], [*range(axes)]) if isinstance(axes, int) else axes
    return _contraction(usage.shapes, *pairs) if len(usage.shapes) == 2 else None


@registry.runs_as("Dot")
def _dot_op(usage: Usage) -> DeviceOp | None:
    if len(usage.shapes) != 2 or usage.layer.normalize:
        return None
    if len(usage.shapes[0]) == len(usage.shapes[1]) == 2:
        return rowwise_product(lambda a, b: [a, tf.expand_dims(b, -2)])
    first, second = (keras.tree.flatten(usage.layer.axes) * 2)[:2]
    return _contraction(usage.shapes, first, second, has_batch=True)


def _contraction(shapes: Any, axes: Any, other_axes: Any, has_batch: bool = False) -> DeviceOp:
    """Returns the product that sums over these pairs of axes, and keeps all others in order."""
    letters, flatten, batch = iter(string.ascii_letters), keras.tree.flatten, [0] * has_batch
    first, second = ([next(letters) for _ in shape] for shape in shapes)
    for own, other in zip(flatten([axes, batch]), flatten([other_axes, batch]), strict=True):
        second[other] = first[own]
    kept = first[:has_batch] + [a for a in first + second if (first + second).count(a) == 1]
    return DeviceOp("einsum", {"equation": f"{''.join(first)},{''.join(second)}->{''.join(kept)}"})


def rowwise_product(arrange: Callable[..., Any]) -> DeviceOp:
    """Returns the dot product along the last axis, which leaves that axis with a size of 1."""
    return DeviceOp("einsum", {"equation": "...i,...ji->...j"}, arrange=arrange)


@registry.runs_as("Einsum")
def _einsum_op(usage: Usage) -> DeviceOp | None:
    """It is a matrix product if it sums over an axis of both operands, and over no other."""
    equation = usage.layer.subscripts.replace(" ", "")
    operands, arrow, result = equation.replace(".", "").partition("->")
    if not (arrow and len(labels := operands.split(",")) == len(usage.shapes) == 2):
        return None
    a, b = (set(axes) - set(result) for axes in labels)
    has_diagonal = any(len(set(axes)) < len(axes) for axes in labels)
    return DeviceOp("einsum", {"equation": equation}) if a and a == b and not has_diagonal else None


@registry.runs_as("Softmax Activation")
def _softmax_op(usage: Usage) -> DeviceOp | None:
    is_softmax = registry.row_of(usage.layer) == registry.FUNCTIONS["softmax"]
    is_masked = usage.is_masked and isinstance(usage.layer, layers.Softmax)
    if not is_softmax or is_masked or (axis := softmax_axis(usage.layer)) is None:
        return None
    return DeviceOp("softmax", {"axis": axis % len(usage.shapes[0])})


def softmax_axis(layer: keras.Operation) -> int | None:
    """Returns None if the softmax runs over several axes."""
    first, *others = keras.tree.flatten(getattr(layer, "axis", -1))
    return None if others else first


@registry.expands(layers.MultiHeadAttention, layers.GroupQueryAttention, holds_kernels=True)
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
        query_mask = keras_api.get_mask(query)  # It ignores the argument.
    given = (query_mask, -1), (value_mask, -2), (key_mask, -2)
    masks = [ops.expand_dims(_as_bool(mask), axis) for mask, axis in given if mask is not None]
    masks += [] if attention_mask is None else [_as_bool(attention_mask)]
    if use_causal_mask or config.get("sliding_window"):
        window = Window(causal=use_causal_mask, width=config.get("sliding_window"))
        masks.append(window(query, value))
    grid = query.shape[1:-1]
    spans_grid = sorted(config.get("attention_axes") or ()) in ([], list(range(1, len(grid) + 1)))
    is_plain = not (masks or return_attention_scores or None in grid + value.shape[1:])
    if not spans_grid or (len(grid) != 1 and not is_plain):
        raise CannotOpen("it attends over several axes")

    def in_one_row(x: Tensor) -> Tensor:
        length = math.prod(x.shape[1:-2]) if len(grid) != 1 else None
        return ops.reshape(x, (-1, length, *x.shape[-2:])) if length else x

    projections = keras_api.attention_projections(layer)
    queries = _project(parts, projections[0], query)
    keys = _project(parts, projections[1], value if key is None else key)
    values = _project(parts, projections[2], value)
    drop = parts.make("dropout", layers.Dropout, query, rate=layer.dropout, seed=layer.seed)
    queries *= 1 / math.sqrt(queries.shape[-1])
    queries, keys, values = map(in_one_row, (queries, keys, values))
    softmax = functools.partial(parts.call, "softmax", layers.Softmax)
    dropout = drop if layer.dropout else None
    y, attention = _attend(queries, keys, values, masks, softmax, dropout, return_attention_scores)
    if len(grid) != 1:
        y = ops.reshape(y, (-1, *grid, *y.shape[-2:]))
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
    """`softmax(where(mask, q @ k.T + bias, -1e9)) @ v`, and that softmax.

    The tensors are `[batch, length, heads, width]`, and heads may share keys and values.
    """
    if None in (*queries.shape[2:], *keys.shape[2:]):
        raise CannotOpen("its heads are of unknown number or width")
    if (repeats := queries.shape[2] // keys.shape[2]) > 1:
        keys, values = (ops.repeat(x, repeats, axis=2) for x in (keys, values))
    queries, keys, values = (ops.transpose(x, (0, 2, 1, 3)) for x in (queries, keys, values))
    scores = ops.matmul(queries, ops.transpose(keys, (0, 1, 3, 2)))
    scores = scores if bias is None else scores + bias
    mask = functools.reduce(ops.logical_and, masks) if masks else None
    while mask is not None and len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    weights = softmax(scores if mask is None else mask_out(mask, scores))
    # Only on this path does Keras give no weight at all to a row that is wholly masked.
    if mask is not None and (drop or shows_weights):
        weights = ops.where(mask, weights, 0.0)
    y = ops.matmul(drop(weights) if drop else weights, values)
    return ops.transpose(y, (0, 2, 1, 3)), weights


@registry.expands("DotProductAttention", holds_kernels=True)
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
    """For the `call` of a subclass. Keras's own step does not run on symbolic tensors."""
    if len(query.shape) != 4:
        raise CannotOpen("it attends over several axes")
    masks = [] if attention_mask is None else [_as_bool(attention_mask)]
    masks += [Window(causal=True, width=None)(query, value)] if use_causal_mask else []
    softmax, dropout = keras_api.attention_steps(layer)
    drop = functools.partial(dropout, training=training) if layer.dropout else None
    query *= 1 / math.sqrt(layer.key_dim)
    return _attend(query, key, value, masks, softmax, drop, return_attention_scores)


def _project(parts: Parts, dense: layers.EinsumDense, x: Tensor, summed: int = 1) -> Tensor:
    """One of attention's projections, in a form that does not forget the sequence's length."""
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


@registry.expands(layers.Softmax)
def _softmax(parts: Parts, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        raise CannotOpen("it is one step already")
    mask = mask if mask.dtype == "bool" else mask > (0.5 if is_float(mask) else 0)
    y = parts.call("softmax", layers.Softmax, mask_out(mask, x), axis=parts.source.axis)
    return ops.where(mask, y, 0.0)


def _as_bool(mask: Any) -> Any:
    return mask if keras.backend.standardize_dtype(mask.dtype) == "bool" else ops.cast(mask, "bool")


def masks_out(row: Row, args: Any, kwargs: Any) -> bool:
    """Whether a call writes a number that stands for "masked out", and so belongs in no range."""
    return any(value <= MASKED_OUT for value in row.fill_values(args, kwargs))


def mask_out(mask: Tensor, scores: Tensor) -> Tensor:
    return ops.where(mask, scores, -3e4 if scores.dtype == "float16" else _MASKED_SCORE)
