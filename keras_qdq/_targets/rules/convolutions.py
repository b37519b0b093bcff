"""Rules that turn every linear op into one of the few that runtimes have integer kernels for."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_qdq._formats import QuantizedTensor
from keras_qdq._graph import Builder, Kind, Node, Value, constant, ops_of, rule, shapes
from keras_qdq._targets.target import Unsupported

WINDOWED = ("conv", "depthwise", "transposed", "max_pool", "average_pool")
_RESIZES = ("resize_bilinear", "resize_nearest", "resize_bicubic")
ON_IMAGES = (*WINDOWED, *_RESIZES, "depth_to_space", "space_to_depth")
POINTWISE = {"window": (1, 1), "strides": (1, 1), "padding": ((0, 0), (0, 0))}


def channels_first(b: Builder, x: Value) -> Value:
    return b.transpose(x, axes=(0, x.rank - 1, *range(1, x.rank - 1)))


def channels_last(b: Builder, x: Value) -> Value:
    return b.transpose(x, axes=(0, *range(2, x.rank), 1))


@rule(*ON_IMAGES)
def with_channels_last(b: Builder, node: Node) -> Value | None:
    if not node.attrs.get("channels_first"):
        return None
    x, *others = node.inputs
    return channels_first(b, b.redo(node, channels_last(b, x), *others, channels_first=None))


@rule("scaling")
def scaling_as_depthwise(b: Builder, node: Node) -> Value:
    x, gain, bias = node.inputs
    image = x if x.rank == 4 else b.reshape(x, [-1, 1, 1, *gain.shape])
    kernel = b.rearranged(b.reshape(gain, [1, 1, 1, -1]))
    y = b.depthwise(image, kernel, bias, grid=node.grid, **POINTWISE, **node.attrs)
    return y if image is x else b.reshape(y, b.vector(*b.sizes(x)))


@rule(*WINDOWED)
def sequence_as_image(b: Builder, node: Node) -> Value | None:
    """Runs a 1-D convolution or pooling as a 2-D one, on an image of one row."""
    x, *weights = node.inputs
    if x.rank != 3 or node.attrs.get("channels_first"):
        return None
    weights[:1] = [b.rearranged(b.expand_dims(kernel, axis=1)) for kernel in weights[:1]]
    attrs = dict(node.attrs, window=(1, *node.attrs["window"]))
    for name in attrs.keys() & {"strides", "dilations"}:  # Some runtimes need both axes alike.
        attrs[name] = (1, *attrs[name]) if node.op == "transposed" else attrs[name] * 2
    for name in attrs.keys() & {"padding", "crops"}:
        attrs[name] = attrs[name] if attrs[name] == "same" else ((0, 0), *attrs[name])
    return b.squeeze(b.redo(node, b.expand_dims(x, axis=1), *weights, **attrs), axes=(1,))


@rule("conv")
def volume_as_images(b: Builder, node: Node) -> Value | None:
    """Runs a 3-D convolution as a 2-D one.

    The depth moves into the batch, and the window's depth moves into the channels.
    """
    (x, kernel, bias), attrs = node.inputs, node.attrs
    is_grouped = kernel.shape[-1] != x.shape[-1] and "has_window_first" not in attrs
    is_needed = node.grid or "dynamic" in attrs or is_grouped or b.target.lacks(node)
    if x.rank != 5 or not is_needed:
        return None
    _, depth, height, width, channels = b.sizes(x)
    taps, stride, dilation = (attrs[name][0] for name in ("window", "strides", "dilations"))
    reach, padding = (taps - 1) * dilation + 1, attrs["padding"]
    x = b.reshape(x, b.vector(-1, depth, b.multiply(b.multiply(height, width), channels)))
    x = padded(b, x, {1: same_widths(b, depth, reach, stride) if padding == "same" else padding[0]})
    keys = [np.s_[n : (n + 1 - reach) or None : stride] for n in range(0, reach, dilation)]
    x = b.stack(*(b.index(x, 1, key) for key in keys), axis=3)
    kernel = b.transpose(kernel, axes=(0, 2, 3, 4, 1))
    kernel = b.rearranged(b.reshape(kernel, [*kernel.shape[:3], -1]))
    flat = {name: attrs[name][1:] for name in ("window", "strides", "dilations")}
    images = b.reshape(x, b.vector(-1, height, width, channels * taps))
    y = b.redo(
        node, images, kernel, bias, padding=padding if padding == "same" else padding[1:], **flat
    )
    return b.reshape(y, b.vector(-1, b.sizes(x)[1], *b.sizes(y)[1:]))


def same_widths(b: Builder, size: Any, reach: int, stride: int) -> tuple[Value, Value]:
    """Returns what "same" padding adds before and after an axis, whose size may be free."""
    past_last_start = b.modulo(b.subtract(size, 1), stride) if stride > 1 else 0
    total = b.maximum(b.subtract(reach - 1, past_last_start), 0)
    before = b.floor_divide(total, 2)
    return before, b.subtract(total, before)


@rule("resize_bilinear")
def state_new_size(b: Builder, node: Node) -> Value | None:
    (x, *given), attrs = node.inputs, node.attrs
    if given:
        return None
    old = b.sizes(x)[2 if attrs.get("channels_first") else 1 :][:2]
    sizes = attrs.get("size") or map(b.multiply, old, attrs["factors"])
    return b.redo(node, x, b.vector(*sizes), size=None, factors=None)


@rule("transposed")
def dilate_kernel(b: Builder, node: Node) -> Value | None:
    """Puts zeros between the kernel's taps, since transposed convolutions have no dilation."""
    if max(node.attrs["dilations"]) == 1:
        return None
    x, kernel, bias = node.inputs
    for axis, rate in enumerate(node.attrs["dilations"], 1):
        shape, kernel = list(kernel.shape), b.expand_dims(kernel, axis=axis + 1)
        kernel = padded(b, kernel, {axis + 1: (0, rate - 1)})
        kernel = b.reshape(kernel, [*shape[:axis], -1, *shape[axis + 1 :]])
        kernel = b.index(kernel, axis, np.s_[: (kernel.shape[axis] or 0) - rate + 1])
    flat = {"window": kernel.shape[1:-1], "dilations": (1,) * (x.rank - 2)}
    return b.redo(node, x, b.rearranged(kernel), bias, **flat)


def padded(b: Builder, x: Value, widths: dict[int, Sequence[Any]]) -> Value:
    """Pads some axes with zeros."""
    flat = [width for axis in range(x.rank) for width in widths.get(axis, (0, 0))]
    return b.pad(x, b.reshape(b.vector(*flat), [x.rank, 2]), 0)


@rule("transposed")
def transposed_by_phases(b: Builder, node: Node) -> Value | None:
    """Replaces a transposed convolution by a plain one, with channels for each phase of the stride.

    Output `q * stride + r` is the sum over `j` of `x[q - j] * kernel[j * stride + r]`.
    """
    (x, kernel, bias, *_), attrs = node.inputs, node.attrs
    if not node.grid or x.rank < 4 or b.target.why_not_exact("transposed", x.grid.element):
        return None
    strides, reach, crops = (np.array(attrs[name]) for name in ("strides", "window", "crops"))
    lead = -crops[:, 0] % strides  # These zeros make the crop a whole number of strides.
    taps, skipped = -(-(reach + lead) // strides), (crops[:, 0] + lead) // strides
    first = reach - crops.sum(axis=1)  # The size of the result for an input of size 1.
    groups, phases, channels = -(-first // strides), int(strides.prod()), len(bias.data)
    widths = [(0, 0), *zip(lead, taps * strides - reach - lead, strict=True), (0, 0)]
    steps = np.pad(QuantizedTensor(kernel.data, kernel.grid).steps(), widths)
    rank = x.rank - 2
    tap_axes, phase_axes = tuple(range(1, 2 * rank, 2)), range(2, 2 * rank + 1, 2)
    steps = np.flip(steps.reshape(channels, *np.ravel([taps, strides], "F"), -1), tap_axes)
    steps = steps.transpose(*phase_axes, 0, *tap_axes, -1).reshape(phases * channels, *taps, -1)
    grid = kernel.grid.tiled(phases)
    codes = constant(
        grid.from_steps(steps).codes, grid, role="kernel", packed_bits=kernel.packed_bits
    )
    padding = tuple(map(tuple, np.stack([taps - 1 - skipped, groups + skipped - 1], 1).tolist()))
    own: dict[str, Any] = {key: attrs.get(key) for key in ("clamp", "has_narrow_sums")}
    own |= {"window": tuple(taps.tolist()), "padding": padding}
    own |= dict.fromkeys(("strides", "dilations"), (1,) * rank)
    y = b.conv(x, codes, constant(np.tile(bias.data, phases), role="bias"), grid=node.grid, **own)
    sizes = b.sizes(y)[1:-1]
    for axis, stride in enumerate(strides[:-1]):  # The phases of the last axis are in place.
        later, tail = functools.reduce(b.multiply, sizes[axis + 1 :]), strides[axis + 1 :].prod()
        y = b.reshape(y, b.vector(-1, later, stride, tail * channels))
        y = b.transpose(y, axes=(0, 2, 1, 3))
    y = b.reshape(y, b.vector(-1, *map(b.multiply, sizes, strides), channels))
    if (excess := groups * strides - first).any():
        ends = [-n or shapes.LAST for n in (0, *excess, 0)]
        y = b.slice(y, [0] * x.rank, ends, strides=(1,) * x.rank, dropped=())
    return y


@rule("dense")
def fill_last_group(b: Builder, node: Node) -> Value | None:
    """Pads the input with as many zeros as were added to fill the last group of weights."""
    x, kernel, bias = node.inputs
    missing = (kernel.shape[1] or 0) - (x.shape[-1] or 0) if kernel.is_grouped else 0
    return b.redo(node, padded(b, x, {x.rank - 1: (0, missing)}), kernel, bias) if missing else None


@rule(*ops_of(Kind.LINEAR))
def dequantize_kernel(b: Builder, node: Node) -> Value | None:
    x, kernel, *others = node.inputs
    if not kernel.grid or node.grid or "dynamic" in node.attrs:
        return None
    return b.redo(node, x, b.dequantize(kernel), *others)


def row_as_column(b: Builder, node: Node) -> Value:
    """Runs a convolution over one row as one over one column. No value moves in memory."""
    (x, kernel, bias), attrs = node.inputs, dict(node.attrs)
    for name in attrs.keys() & {"window", "strides", "dilations", "padding"}:
        attrs[name] = attrs[name] if attrs[name] == "same" else attrs[name][::-1]
    x, kernel = (b.reshape(v, [v.shape[0] or -1, v.shape[2], 1, v.shape[3]]) for v in (x, kernel))
    y = b.redo(node, x, b.rearranged(kernel), bias, **attrs)
    return b.reshape(y, [size or -1 for size in node.output.shape])


def unpacked(b: Builder, node: Node) -> Value:
    """Stores the 4-bit weights of a linear op in one byte each."""
    x, kernel, *others = node.inputs
    return b.redo(node, x, constant(kernel.data, kernel.grid, role="kernel"), *others)


def by_channels(b: Builder, node: Node, inputs: Sequence[Value]) -> Value:
    """Splits the output channels evenly among the `inputs`, and concatenates the results."""
    _, kernel, bias = node.inputs
    results = []
    for x, rows in zip(inputs, np.array_split(range(len(bias.data)), len(inputs)), strict=True):
        grid = kernel.grid
        if grid.format.per_channel:
            grid = dataclasses.replace(
                grid, scale=grid.scale[rows], zero_point=grid.zero_point[rows]
            )
        share = constant(kernel.data[rows], grid, role="kernel", packed_bits=kernel.packed_bits)
        results.append(b.redo(node, x, share, constant(bias.data[rows], role="bias")))
    return b.concatenate(*results, axis=node.output.rank - 1)


def clamp_apart(b: Builder, node: Node) -> Value | None:
    """Moves the fused ReLU of a node into a separate node."""
    clamp = node.attrs.get("clamp")
    return b.clamp(b.redo(node, clamp=None), clamp=clamp) if clamp else None


def integer_bias(b: Builder, node: Node) -> Value:
    """Returns a linear op's bias as the same integer codes that training used."""
    x, kernel, bias = node.inputs[:3]
    grid = b.target.bias_grid(x.grid, kernel.grid)
    if not grid.holds(bias.data):
        raise Unsupported(
            node,
            "has a bias that does not fit 32 bits, because the layer could not see its input's "
            "quantizer in training. Put both in one Functional or Sequential model.",
        )
    return constant(grid.quantize(bias.data).codes, grid, role="bias")


RULES = state_new_size, scaling_as_depthwise, sequence_as_image, volume_as_images, dilate_kernel
