"""Registers the gradients of the native ops.

Each gradient is one graph node. Its second derivative comes from the portable implementation.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals import tf_api
from keras_qdq.ops import _bounds, _portable
from keras_qdq.ops._library import usable_ops
from keras_qdq.ops._types import Affine, compute_dtype

Gradients = Sequence[tf.Tensor | None]

tf.no_gradient("KerasQdqFiniteBounds")
tf.no_gradient("KerasQdqChannelMoments")
tf.no_gradient("KerasQdqLookUp")
tf.no_gradient("KerasQdqProgram")
tf.no_gradient("KerasQdqPack")
tf.no_gradient("KerasQdqProduct")


@tf.RegisterGradient("KerasQdqQuantizeAndDequantize")
@tf.RegisterGradient("KerasQdqQuantizeAndDequantizeV2")
def _straight_through(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    return [dy] + [None] * (len(op.inputs) - 1)


@tf.RegisterGradient("KerasQdqQuantizeAndDequantizeV3")
def _v3(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    return [*_v4(op, dy), None] if op.get_attr("masked_gradient") else _straight_through(op, dy)


@tf.RegisterGradient("KerasQdqQuantizeAndDequantizeV4")
def _v4(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    x, low, high = op.inputs[:3]
    if not op.get_attr("range_given"):
        return dy, tf.zeros_like(low), tf.zeros_like(high)
    return usable_ops().keras_qdq_quantize_and_dequantize_v4_grad(
        dy, x, low, high, op.get_attr("axis")
    )


@tf.RegisterGradient("KerasQdqQuantizeAndDequantizeV4Grad")
def _v4_grad(op: tf.Operation, ddx: tf.Tensor | None, *_: tf.Tensor) -> Gradients:
    if ddx is None:
        return [None] * 4
    mask = usable_ops().keras_qdq_quantize_and_dequantize_v4_grad
    return mask(ddx, *op.inputs[1:], op.get_attr("axis"))[0], None, None, None


@tf.RegisterGradient("KerasQdqSnap")
def _snap(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    attrs = _grid_attrs(op)
    if attrs["gradient"] == "identity":
        return dy, None, None
    if attrs["gradient"] == "learned" and not tf_api.needs_gradient(op, 1, 2):
        attrs["gradient"] = "mask"
    dx, d_scale, d_zero_point, _, _ = usable_ops().keras_qdq_snap_grad(dy, *op.inputs, [], **attrs)
    return (dx, d_scale, d_zero_point) if attrs["gradient"] == "learned" else (dx, None, None)


@tf.RegisterGradient("KerasQdqQuantize")
def _quantize(op: tf.Operation, dy: tf.Tensor | None, *_: tf.Tensor) -> Gradients:
    gradients: list[tf.Tensor | None] = [None] * len(op.inputs)
    if dy is None:
        return gradients
    first_affine = 4 + op.get_attr("num_shared")
    x, affine = op.inputs[0], list(op.inputs[first_affine:])
    attrs = _grid_attrs(op, "floor", "ceiling")
    clamp = attrs["floor"], attrs["ceiling"]
    if attrs["gradient"] == "identity" and not affine and clamp == (-math.inf, math.inf):
        return [dy, *gradients[1:]]

    scale, zero_point = (tf.cast(output, compute_dtype(x.dtype)) for output in _grid_of(op))
    gradients[0], d_scale, d_zero_point, *d_affine = usable_ops().keras_qdq_snap_grad(
        dy, x, scale, zero_point, affine, **attrs
    )
    for index in range(min(len(affine), 2)):
        gradients[first_affine + index] = d_affine[index]
    if attrs["gradient"] == "learned":
        gradients[1], *gradients[4:first_affine] = _through_grid(op, d_scale, d_zero_point)
    return gradients


def _grid_of(op: tf.Operation) -> Sequence[tf.Tensor]:
    """Returns the scale and the zero point that a quantize op used.

    In a loop, a frozen per-tensor grid is recomputed from the bounds. That is faster than having
    the loop keep the outputs of every iteration in lists.
    """
    is_in_loop = tf_api.is_loop_body(getattr(op, "graph", None))  # A tape's op has no graph.
    if not is_in_loop or op.get_attr("axis") or tf.get_static_value(op.inputs[3]) != 0:
        return op.outputs[2:]
    bounds, enabled, observe = op.inputs[1:4]
    shared = list(op.inputs[4 : 4 + op.get_attr("num_shared")])
    attrs = _grid_attrs(op, "symmetric", "power_of_two")
    return usable_ops().keras_qdq_quantize(bounds, bounds, enabled, observe, shared, [], **attrs)[
        2:
    ]


def _through_grid(op: tf.Operation, d_scale: tf.Tensor, d_zero_point: tf.Tensor) -> Gradients:
    """Carries the grid's gradients back to `bounds`, and to `shared` if there is one."""
    bounds, observe = op.inputs[1], op.inputs[3]
    shared = op.inputs[4] if op.get_attr("num_shared") else None
    sources = [bounds] if shared is None else [bounds, shared]
    names = "quant_min", "quant_max", "symmetric", "power_of_two"
    fmt = IntType(**{name: op.get_attr(name) for name in names})
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        grid = _bounds.grid_in_use(bounds, op.outputs[1], shared, fmt, observe)
    upstream = tf.cast(d_scale, tf.float32), tf.cast(d_zero_point, tf.float32)
    return tape.gradient(grid, sources, upstream)


@tf.RegisterGradient("KerasQdqMatMul")
def _matmul(op: tf.Operation, dy: tf.Tensor) -> Gradients:
    def multiply(left: tf.Tensor, right: tf.Tensor, *transposes: bool) -> tf.Tensor:
        return usable_ops().keras_qdq_mat_mul(left, right, [], *transposes)

    a, b, *grids = op.inputs
    if grids:  # The kernel's gradient sums over a whole batch, which TensorFlow's op does best.
        rows, dy = tf.reshape(a, [-1, b.shape[0]]), tf.reshape(dy, [-1, b.shape[1]])
        da = tf.reshape(multiply(dy, b, False, True), tf.shape(a))
        return da, tf.matmul(rows, dy, transpose_a=True), *(None for _ in grids)
    flips_a, flips_b = op.get_attr("transpose_a"), op.get_attr("transpose_b")
    da = multiply(b, dy, flips_b, True) if flips_a else multiply(dy, b, False, not flips_b)
    return da, multiply(dy, a, True, flips_a) if flips_b else multiply(a, dy, not flips_a, False)


@tf.RegisterGradient("KerasQdqQuantizeGroups")
def _quantize_groups(op: tf.Operation, dy: tf.Tensor | None, *_: tf.Tensor) -> Gradients:
    if dy is None or (gradient := op.get_attr("gradient").decode()) == "identity":
        return dy, None, None
    names = "group_size", "quant_min", "quant_max", "symmetric", "power_of_two", "round_mode"
    attrs = {name: op.get_attr(name) for name in names}
    dx, d_bounds = usable_ops().keras_qdq_quantize_groups_grad(
        *op.inputs, op.outputs[1], dy, **attrs
    )
    return dx, d_bounds if gradient == "learned" else None, None


@tf.RegisterGradient("KerasQdqSnapGrad")
def _snap_grad(op: tf.Operation, *upstream: tf.Tensor | None) -> Gradients:
    inputs = [tf.identity(tensor) for tensor in op.inputs]  # One tensor may fill two roles.
    dy, x, scale, zero_point, *affine = inputs
    attrs = _grid_attrs(op)
    element = IntType(attrs["quant_min"], attrs["quant_max"], False, attrs["round_mode"])
    axis = attrs["axis"][0] if attrs["axis"] else None
    clamp = op.get_attr("floor"), op.get_attr("ceiling")
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch(inputs)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(inputs[1:])
            t = _portable.activate(x, Affine(*affine) if affine else None, clamp)
            y = _portable.snap(t, scale, zero_point, element, axis, attrs["gradient"])
            y = tf.cast(y, x.dtype)
        outputs = inner.gradient(y, inputs[1:6], dy)
    pairs = [
        (output, weight)
        for output, weight in zip(outputs, upstream, strict=False)
        if output is not None and weight is not None
    ]
    if not pairs:
        return [None] * len(inputs)
    targets, weights = zip(*pairs, strict=True)
    return outer.gradient(targets, inputs, weights)


def _grid_attrs(op: tf.Operation, *more: str) -> dict[str, Any]:
    names = ("quant_min", "quant_max", "axis", "round_mode", "gradient", *more)
    values = map(op.get_attr, names)
    pairs = zip(names, values, strict=True)
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in pairs}
