"""Keras's compound layers, written out as the steps that an integer device takes.

Each step is a row of the table, so each gets the quantizer that the device will have there.
An expansion raises `CannotOpen` for settings that it does not cover.
"""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import layers, ops

from keras_qdq._internals import keras_api
from keras_qdq._rewrite.graph import CannotOpen
from keras_qdq.layers import _primitives, _table

Tensor: TypeAlias = keras.KerasTensor
Expansion = Callable[..., Any]
_MASKED_SCORE = -1e9


class Parts:
    """Makes the layers that stand in for pieces of one source layer, once for all of its calls."""

    def __init__(self, source: keras.Operation) -> None:
        self.source = source
        self._made: dict[str, keras.Layer] = {}

    def call(
        self,
        name: str,
        cls: type,
        x: Tensor,
        weights: Sequence[Any] = (),
        owner: keras.Layer | None = None,
        **config: Any,
    ) -> Tensor:
        """Calls a `cls(**config)` that holds the `weights` of `owner`, by default the source."""
        if name not in self._made:
            source = owner or self.source
            part = cls(name=name, dtype=source.dtype_policy, trainable=source.trainable, **config)
            part.build(x.shape)
            given = [weight for weight in weights if weight is not None]
            for own, weight in zip(part.weights, given, strict=True):
                keras_api.replace_weight(part, own, weight)
                # Saving goes by the layer's settings, and not by those of its weights.
                role = "depthwise" if name == "depthwise" else own.name
                for setting in ("regularizer", "constraint"):
                    if hasattr(part, f"{role}_{setting}"):
                        setattr(part, f"{role}_{setting}", getattr(weight, setting))
            self._made[name] = part
        return self._made[name](x)


def _separable(parts: Parts, x: Tensor) -> Tensor:
    layer = parts.source
    is_1d = layer.rank == 1
    x = parts.call(
        "depthwise",
        layers.DepthwiseConv1D if is_1d else layers.DepthwiseConv2D,
        x,
        (layer.depthwise_kernel,),
        kernel_size=layer.kernel_size,
        strides=layer.strides,
        padding=layer.padding,
        dilation_rate=layer.dilation_rate,
        depth_multiplier=layer.depth_multiplier,
        data_format=layer.data_format,
        use_bias=False,
    )
    return parts.call(
        "pointwise",
        layers.Conv1D if is_1d else layers.Conv2D,
        x,
        (layer.pointwise_kernel, layer.bias),
        filters=layer.filters,
        kernel_size=1,
        data_format=layer.data_format,
        use_bias=layer.use_bias,
        activation=layer.activation,
    )


def _time_distributed(parts: Parts, x: Tensor, mask: Any = None) -> Tensor:
    inner = parts.source.layer
    if type(inner) is layers.Dense:
        return inner(x)
    if None in x.shape[1:] or mask is not None:
        raise CannotOpen("its steps are masked, or of unknown number or size")
    y = inner(ops.reshape(x, (-1, *x.shape[2:])))
    return ops.reshape(y, (-1, x.shape[1], *y.shape[1:]))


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
    query_mask = keras_api.get_mask(query)  # Keras ignores the argument.
    masks = [
        ops.expand_dims(_as_bool(mask), axis)
        for mask, axis in ((query_mask, -1), (value_mask, -2), (key_mask, -2))
        if mask is not None
    ]
    masks += [] if attention_mask is None else [_as_bool(attention_mask)]
    if use_causal_mask or config.get("sliding_window"):
        window = _primitives.Window(causal=use_causal_mask, width=config.get("sliding_window"))
        masks.append(window(query, value))
    grid = query.shape[1:-1]
    spans_grid = sorted(config["attention_axes"] or ()) in ([], list(range(1, len(grid) + 1)))
    is_plain = not (masks or return_attention_scores or None in grid + value.shape[1:])
    if not spans_grid or (len(grid) != 1 and not is_plain):
        raise CannotOpen("it attends over several axes")

    def heads_first(x: Tensor) -> Tensor:
        if len(grid) != 1:
            x = ops.reshape(x, (-1, math.prod(x.shape[1:-2]), *x.shape[-2:]))
        return ops.transpose(x, (0, 2, 1, 3))

    queries = heads_first(
        _project(parts, layer.query_dense, query) * (1 / math.sqrt(layer.key_dim))
    )
    keys = heads_first(_project(parts, layer.key_dense, value if key is None else key))
    scores = ops.matmul(queries, ops.transpose(keys, (0, 1, 3, 2)))
    mask = functools.reduce(ops.logical_and, masks) if masks else None
    while mask is not None and len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    if mask is not None:
        scores = _mask_out(mask, scores)
    weights = attention = parts.call("softmax", layers.Softmax, scores)
    # Only on this path does Keras give no weight at all to a row that is wholly masked.
    if mask is not None and (layer.dropout or return_attention_scores):
        weights = attention = ops.where(mask, attention, 0.0)
    if layer.dropout:
        weights = parts.call(
            "dropout", layers.Dropout, weights, rate=layer.dropout, seed=layer.seed
        )
    y = ops.transpose(
        ops.matmul(weights, heads_first(_project(parts, layer.value_dense, value))), (0, 2, 1, 3)
    )
    if len(grid) != 1:
        y = ops.reshape(y, (-1, *grid, *y.shape[-2:]))
    if (gate := keras_api.attention_gate(layer)) is not None:
        y = y * _project(parts, gate, query)
    y = _project(parts, layer.output_dense, y, summed=2)
    return (y, attention) if return_attention_scores else y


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
        **(
            {"lora_rank": dense.lora_rank, "lora_alpha": dense.lora_alpha}
            if dense.lora_rank
            else {}
        ),
    )


def _as_bool(mask: Any) -> Any:
    return mask if keras.backend.standardize_dtype(mask.dtype) == "bool" else ops.cast(mask, "bool")


def _mask_out(mask: Tensor, scores: Tensor) -> Tensor:
    return ops.where(mask, scores, -3e4 if scores.dtype == "float16" else _MASKED_SCORE)


def _softmax(parts: Parts, x: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        raise CannotOpen("it is one step already")
    mask = mask if mask.dtype == "bool" else mask > 0.5
    y = parts.call("softmax", layers.Softmax, _mask_out(mask, x), axis=parts.source.axis)
    return ops.where(mask, y, 0.0)


def _normalization(parts: Parts, x: Tensor) -> Tensor:
    layer, rank, original = parts.source, len(x.shape), x.shape
    axes = sorted(axis % rank for axis in keras.tree.flatten(layer.axis))
    if len(axes) == 1:
        x = x if axes == [rank - 1] else ops.moveaxis(x, axes[0], -1)
    elif axes == list(range(axes[0], rank)) and None not in original[1:]:
        x = ops.reshape(x, (-1, *original[1 : axes[0]], math.prod(original[axes[0] :])))
    else:
        raise CannotOpen(
            "it normalizes over several axes that are not the last, or of unknown size"
        )
    if isinstance(layer, layers.LayerNormalization):
        centered = x - ops.mean(x, axis=-1, keepdims=True)
        gamma, beta = layer.gamma, layer.beta
        x = x if layer.rms_scaling else centered
    else:
        centered, gamma, beta = x, layer.scale, None
    squares = parts.call("sum_of_squares", _primitives.SumOfSquares, centered)
    y = x * parts.call(
        "inverse_norm", _primitives.InverseNorm, squares, size=x.shape[-1], epsilon=layer.epsilon
    )
    if gamma is not None or beta is not None:
        uses = {"use_gain": gamma is not None, "use_bias": beta is not None}
        shape = tuple(original[axis] for axis in axes)
        y = parts.call("scale", _primitives.ChannelScale, y, (gamma, beta), shape=shape, **uses)
    if len(axes) > 1:
        return ops.reshape(y, (-1, *original[1:]))
    return y if axes == [rank - 1] else ops.moveaxis(y, -1, axes[0])


def _prelu(parts: Parts, x: Tensor) -> Tensor:
    return ops.maximum(x, 0.0) + ops.multiply(ops.minimum(x, 0.0), parts.source.alpha)


def _swish(parts: Parts, x: Tensor) -> Tensor:
    return x * ops.sigmoid(x)


def _pairwise(combine: Callable[[Tensor, Tensor], Tensor], *, average: bool = False) -> Expansion:
    def expand(parts: Parts, inputs: list[Tensor]) -> Tensor:
        if len(inputs) == 2 and not average:
            raise CannotOpen("it is one step already")
        if combine is ops.multiply and any(keras_api.get_mask(x) is not None for x in inputs):
            raise CannotOpen("it leaves masked factors out")
        rank = max(len(x.shape) for x in inputs)
        aligned = [
            functools.reduce(lambda x, _: ops.expand_dims(x, 1), range(rank - len(x.shape)), x)
            for x in inputs
        ]
        total = functools.reduce(combine, aligned)
        return total * (1 / len(inputs)) if average else total

    return expand


def _divide(parts: Parts, x: Any, divisor: Any) -> Tensor:
    if isinstance(divisor, keras.KerasTensor):
        raise CannotOpen("integer devices do not divide by a tensor")
    reciprocal = 1 / np.asarray(divisor, np.float64)
    return x * (float(reciprocal) if reciprocal.ndim == 0 else reciprocal.astype(np.float32))


def _power(parts: Parts, x: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float) or exponent not in (2, 0.5):
        raise CannotOpen("only the powers 2 and 0.5 have an integer form")
    return ops.square(x) if exponent == 2 else ops.sqrt(x)


def _arg_extreme(parts: Parts, x: Tensor) -> Tensor:
    op, largest = parts.source, _table.operation_name(parts.source) == "Argmax"
    dtype = x.dtype if _table.is_float(x) else None
    return _primitives.ArgExtreme(largest=largest, axis=op.axis, keepdims=op.keepdims, dtype=dtype)(
        x
    )


def _patches(parts: Parts, x: Tensor) -> Tensor:
    op = parts.source
    size, strides = ((keras.tree.flatten(v or op.size) * 2)[:2] for v in (op.size, op.strides))
    is_image = len(x.shape) == 4 and None not in x.shape[1:] and op.data_format == "channels_last"
    is_dense = strides == size and np.max(op.dilation_rate) == 1 and np.size(op.size) < 3
    if not (is_image and is_dense) or np.mod(x.shape[1:3], size).any():
        raise CannotOpen("only patches that tile an image of known size have an integer form")
    rows, columns = x.shape[1] // size[0], x.shape[2] // size[1]
    x = ops.reshape(x, (-1, rows, size[0], columns, size[1] * x.shape[3]))
    return ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4)), (-1, rows, columns, size[0] * x.shape[4]))


# These hold kernels, so they are opened under every scheme.
_CONTAINERS: dict[type, Expansion] = {
    layers.SeparableConv1D: _separable,
    layers.SeparableConv2D: _separable,
    layers.TimeDistributed: _time_distributed,
    layers.MultiHeadAttention: _attention,
}
_ARITHMETIC: dict[type, Expansion] = {
    layers.LayerNormalization: _normalization,
    layers.RMSNormalization: _normalization,
    layers.Softmax: _softmax,
    layers.PReLU: _prelu,
    layers.Add: _pairwise(ops.add),
    layers.Multiply: _pairwise(ops.multiply),
    layers.Average: _pairwise(ops.add, average=True),
}
_OPERATIONS: dict[str, Expansion] = {
    "Divide": _divide,
    "TrueDivide": _divide,
    "Power": _power,
    "ExtractPatches": _patches,
    "Argmax": _arg_extreme,
    "Argmin": _arg_extreme,
}

EXPANDED_LAYERS = (keras.Sequential, *_CONTAINERS, *_ARITHMETIC)
EXPANDED_OPERATIONS = tuple(_OPERATIONS)


def expansion_of(operation: keras.Operation, *, integer_activations: bool) -> Expansion | None:
    if cls := _table.known_class(operation, _CONTAINERS):
        return _CONTAINERS[cls]
    if not integer_activations:
        return None
    if cls := _table.known_class(operation, _ARITHMETIC):
        return _ARITHMETIC[cls]
    if _table.row_of(operation) is _table.FUNCTIONS["silu"]:
        return _swish
    return _OPERATIONS.get(_table.operation_name(operation) or "")
