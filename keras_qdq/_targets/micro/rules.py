"""The rules and integer recipes that work around the ops and types that TFLite Micro lacks."""

from typing import Any

import numpy as np

from keras_qdq._graph import Builder, Node, Value, constant, rule, shapes
from keras_qdq._graph.passes import reshapes
from keras_qdq._targets.floats import as_float64, ratio, round_to_float32
from keras_qdq._targets.litert import recipes as litert
from keras_qdq._targets.micro.support import MOST_CONCATENATED
from keras_qdq._targets.recipes import Recipe
from keras_qdq._targets.rules import convolutions
from keras_qdq._targets.rules.convolutions import POINTWISE, clamp_apart


@rule("dense")
def dense_as_convolution(b: Builder, node: Node) -> Value | None:
    """Runs a dense layer as a 1x1 convolution where FULLY_CONNECTED lacks per-channel scales.

    It lacks them for packed weights, and in CMSIS-NN also for 16-bit inputs.
    """
    x, kernel, bias = node.inputs
    if not (node.grid and kernel.grid.format.per_channel and (kernel.is_packed or x.grid.is_wide)):
        return None
    image = b.reshape(x, [1, 1, -1, x.shape[-1]])
    kernel = b.rearranged(b.reshape(kernel, [kernel.shape[0], 1, 1, -1]))
    y = b.conv(image, kernel, bias, grid=node.grid, **POINTWISE, **node.attrs)
    return b.reshape(y, node.output.shape)


@rule("dense")
def dense_flattens(b: Builder, node: Node) -> Value | None:
    x, *weights = node.inputs
    if x.op != "reshape" or x.rank != 2 or x.node.inputs[0].shape[-1:] != x.shape[-1:]:
        return None
    source = x.node.inputs[0]
    return b.redo(node, source, *weights, flattens=True) if source.rank <= 4 else None


@rule("transposed")
def clamp_behind_transposed(b: Builder, node: Node) -> Value | None:
    """Moves a transposed convolution's ReLU, which CMSIS-NN would ignore, into a separate op."""
    return clamp_apart(b, node) if node.grid else None


@rule("transposed")
def transposed_volume_by_phases(b: Builder, node: Node) -> Value | None:
    is_ready = node.inputs[0].rank == 5 and max(node.attrs["dilations"]) == 1
    return convolutions.transposed_by_phases.apply(b, node) if is_ready else None


@rule("top_k")
def top_k_by_arg_max(b: Builder, node: Node) -> list[Value] | None:
    """Takes out the largest value `k` times. Of equal values, ARG_MAX finds the first."""
    (x,), axis = node.inputs, node.inputs[0].rank - 1
    if x.dtype != "int8":
        return None
    values, indices, taken = [], [], constant(np.int32(0))
    for _ in range(node.attrs["k"]):
        values.append(b.reduce_max(x, axes=(axis,), keepdims=True))
        codes = b.subtract(b.cast(x, dtype="int32"), taken)  # So a taken value can't match again.
        hits = b.cast(b.equal(codes, b.cast(values[-1], dtype="int32")), dtype="int8")
        indices.append(b.reshape(b.arg_max(hits, axes=(axis,)), values[-1].shape))
        is_taken = b.equal(indices[-1], np.arange(x.shape[axis] or 0))
        taken = b.add(taken, b.cast(is_taken, dtype="int32"))
        x = b.select(is_taken, constant(-128, x.grid), x)
    return [b.concatenate(*parts, axis=axis) for parts in (values, indices)]


@rule("transpose")
def move_unit_axes_by_reshaping(b: Builder, node: Node) -> Value | None:
    """Replaces an unsupported transpose that moves only axes of size 1 by a reshape.

    RESHAPE takes more axes and more types than TRANSPOSE does.
    """
    return reshapes.merge_reshapes.apply(b, node) if b.target.lacks(node) else None


@rule("concatenate")
def concatenate_as_tree(b: Builder, node: Node) -> Value | None:
    """Splits a concatenation with too many inputs into a tree of smaller ones.

    Equal branches merge later, so that a thousand repeats of one tensor take three ops.
    """
    if len(node.inputs) <= MOST_CONCATENATED:
        return None
    starts = range(0, len(node.inputs), MOST_CONCATENATED)
    return b.redo(node, *(b.redo(node, *node.inputs[n : n + MOST_CONCATENATED]) for n in starts))


@rule("tile")
def tile_by_concatenating(b: Builder, node: Node) -> Value | None:
    x, repeats = node.inputs
    if repeats.data is None or not repeats.data.all():
        return None
    for axis, count in enumerate(repeats.data.tolist()):
        x = b.concatenate(*[x] * count, axis=axis)
    return x


@rule("reduce_max")
def maximum_by_pooling(b: Builder, node: Node) -> Value | None:
    """Replaces a maximum over a whole image by a max pooling.

    Unlike REDUCE_MAX, the pooling takes 16 bits too, and it needs less memory.
    """
    (x,), axes = node.inputs, node.attrs["axes"]
    ranks = {"int8": (4,), "int16": (3, 4)}.get(x.dtype, ())
    if x.rank not in ranks or axes != tuple(range(1, x.rank - 1)):
        return None
    geometry = {"strides": (1,) * len(axes), "padding": ((0, 0),) * len(axes)}
    return b.reshape(b.max_pool(x, window=x.shape[1:-1], **geometry), node.output.shape)


@rule("gather")
def gather_one_by_cropping(b: Builder, node: Node) -> Value | None:
    """Replaces a gather of one index, as in a loop, by a SLICE where GATHER lacks the type."""
    (x, ids), axis = node.inputs, node.attrs["axis"]
    if ids.shape != (1,) or not b.target.lacks(node):
        return None
    corner = [part for part in ([0] * axis, ids, [0] * (x.rank - 1 - axis)) if part]
    return b.crop(x, b.concatenate(*corner, axis=0), node.output.shape)


@rule("slice")
def slice_by_cropping(b: Builder, node: Node) -> Value | None:
    """Replaces an unsupported STRIDED_SLICE by a SLICE, which takes one more axis."""
    x, begin, end = node.inputs
    if not b.target.lacks(node) or set(node.attrs["strides"]) != {1} or None in x.shape:
        return None
    if begin.data is None or end.data is None:
        return None
    keys = shapes.index_of(begin.data.tolist(), end.data.tolist(), **node.attrs)
    kept = [range(n or 0)[key] for n, key in zip(x.shape, keys, strict=True)]
    spans = [(own.start, len(own)) if isinstance(own, range) else (own, 1) for own in kept]
    return b.reshape(b.crop(x, *zip(*spans, strict=True)), node.output.shape)


def function(b: Any, x: Any, *, grid: Any, name: str, **attrs: Any) -> Any:
    """Writes a hard sigmoid, or a 16-bit hard SiLU, with ADD and MUL.

    TFLite Micro has no table of 16-bit values to fall back on. Other functions follow LiteRT's
    integer recipe.
    """
    is_one_width = x.grid.is_wide == grid.is_wide
    if name == "hard_sigmoid" and is_one_width:
        return _hard_sigmoid(b, x, 6 * as_float64(grid.scale), grid)
    if name == "hard_silu" and is_one_width and grid.is_wide:
        sixfold_scale = round_to_float32(6 / grid.element.quant_max)
        gate = _hard_sigmoid(b, x, sixfold_scale, b.grid(grid.element, ratio(sixfold_scale, 6)))
        return b.multiply(x, gate, grid=grid)
    return litert.function(b, x, grid=grid, name=name, **attrs)


def _hard_sigmoid(b: Any, x: Any, sixfold_scale: Any, grid: Any) -> Any:
    """Computes `relu6(x + 3) / 6`. The division changes the scale, and no code."""
    element, unit = grid.element, 2 ** (grid.element.num_bits - 3)
    three = b.constant([3 * unit], b.grid(element, 1 / unit))  # A coarse scale would cost ADD bits.
    raised = b.add(x, three, grid=b.grid(element, sixfold_scale, grid.zero_point), clamp=(0.0, 6.0))
    return b.multiply(raised, b.constant([1], b.grid(element, 1 / 6)), grid=grid)


RECIPES: dict[str, Recipe] = {**litert.FAMILY_RECIPES, "function": function}
