"""Rules that turn every linear op into one of the few that runtimes have integer kernels for."""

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
    """The image has one row."""
    x, *weights = node.inputs
    if x.rank != 3 or node.attrs.get("channels_first"):
        return None
    weights[:1] = [b.rearranged(b.expand_dims(kernel, axis=1)) for kernel in weights[:1]]
    attrs = dict(node.attrs, window=(1, *node.attrs["window"]))
    for name in attrs.keys() & {"strides", "dilations"}:  # Some depthwise kernels want both alike.
        attrs[name] = (1, *attrs[name]) if node.op == "transposed" else attrs[name] * 2
    for name in attrs.keys() & {"padding", "crops"}:
        attrs[name] = attrs[name] if attrs[name] == "same" else ((0, 0), *attrs[name])
    return b.squeeze(b.redo(node, b.expand_dims(x, axis=1), *weights, **attrs), axes=(1,))


@rule("conv")
def volume_as_images(b: Builder, node: Node) -> Value | None:
    """Moves the depth into the batch, and the window's depth into the channels."""
    (x, kernel, bias), attrs = node.inputs, node.attrs
    is_grouped = kernel.shape[-1] != x.shape[-1] and "has_window_first" not in attrs
    is_needed = node.grid or "dynamic" in attrs or is_grouped or b.target.lacks(node)
    if x.rank != 5 or None in x.shape[1:] or not is_needed:
        return None
    _, depth, height, width, channels = x.shape
    padding: Any = shapes.same_padding(node) if attrs["padding"] == "same" else attrs["padding"]
    taps, stride, dilation = (attrs[name][0] for name in ("window", "strides", "dilations"))
    planes = node.output.shape[1] or 0
    x = padded(b, b.reshape(x, [-1, depth, shapes.product(x.shape[2:])]), {1: padding[0]})
    span, starts = (planes - 1) * stride + 1, range(0, taps * dilation, dilation)
    x = b.stack(*(b.index(x, 1, np.s_[n : n + span : stride]) for n in starts), axis=3)
    kernel = b.transpose(kernel, axes=(0, 2, 3, 4, 1))
    kernel = b.rearranged(b.reshape(kernel, [*kernel.shape[:3], -1]))
    flat = {name: attrs[name][1:] for name in ("window", "strides", "dilations")}
    images = b.reshape(x, [-1, height, width, (channels or 0) * taps])
    y = b.redo(node, images, kernel, bias, padding=padding[1:], **flat)
    return b.reshape(y, [-1, planes, *y.shape[1:]])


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


def padded(b: Builder, x: Value, widths: dict[int, Sequence[int]]) -> Value:
    """Pads some axes with zeros."""
    return b.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], 0)


@rule("transposed")
def transposed_by_phases(b: Builder, node: Node) -> Value | None:
    """Writes a plain convolution that has a set of channels for each phase of the stride.

    Output `q * stride + r` is the sum over `j` of `x[q - j] * kernel[j * stride + r]`.
    """
    (x, kernel, bias, *_), attrs = node.inputs, node.attrs
    if not node.grid or x.rank != 4 or b.target.why_not_exact("transposed", x.grid.element):
        return None
    strides, reach, crops = (np.array(attrs[name]) for name in ("strides", "window", "crops"))
    lead = -crops[:, 0] % strides  # These zeros make the crop a whole number of strides.
    taps, skipped = -(-(reach + lead) // strides), (crops[:, 0] + lead) // strides
    first = reach - crops.sum(axis=1)  # The size of the result for an input of size 1.
    groups, phases, channels = -(-first // strides), int(strides.prod()), len(bias.data)
    widths = [(0, 0), *zip(lead, taps * strides - reach - lead, strict=True), (0, 0)]
    steps = np.pad(QuantizedTensor(kernel.data, kernel.grid).steps(), widths)
    steps = steps.reshape(channels, taps[0], strides[0], taps[1], strides[1], -1)[:, ::-1, :, ::-1]
    steps = steps.transpose(2, 4, 0, 1, 3, 5).reshape(phases * channels, *taps, -1)
    grid = kernel.grid.tiled(phases)
    codes = constant(grid.from_steps(steps).codes, grid, role="kernel", is_packed=kernel.is_packed)
    padding = tuple(map(tuple, np.stack([taps - 1 - skipped, groups + skipped - 1], 1).tolist()))
    own: dict[str, Any] = {key: attrs.get(key) for key in ("clamp", "has_narrow_sums")}
    own |= {"window": tuple(taps.tolist()), "strides": (1, 1), "padding": padding}
    y = b.conv(x, codes, constant(np.tile(bias.data, phases), role="bias"), grid=node.grid, **own)
    (_, height, width, _), (down, across) = b.sizes(y), strides.tolist()
    y = b.transpose(b.reshape(y, b.vector(-1, width, down, across * channels)), axes=(0, 2, 1, 3))
    y = b.reshape(y, b.vector(-1, b.multiply(height, down), b.multiply(width, across), channels))
    if (excess := groups * strides - first).any():
        ends = [-n or shapes.LAST for n in (0, *excess, 0)]
        y = b.slice(y, [0] * 4, ends, strides=(1,) * 4, dropped=())
    return y


@rule("dense")
def fill_last_group(b: Builder, node: Node) -> Value | None:
    """A kernel's short last group has been filled with zeros, so the input needs as many."""
    x, kernel, bias = node.inputs
    missing = (kernel.shape[1] or 0) - (x.shape[-1] or 0) if kernel.is_grouped else 0
    return b.redo(node, padded(b, x, {x.rank - 1: (0, missing)}), kernel, bias) if missing else None


@rule(*ops_of(Kind.LINEAR))
def dequantize_kernel(b: Builder, node: Node) -> Value | None:
    x, kernel, *others = node.inputs
    if not kernel.grid or node.grid or "dynamic" in node.attrs:
        return None
    return b.redo(node, x, b.dequantize(kernel), *others)


def clamp_apart(b: Builder, node: Node) -> Value | None:
    """Applies the ReLU of a node as a node of its own."""
    clamp = node.attrs.get("clamp")
    return b.clamp(b.redo(node, clamp=None), clamp=clamp) if clamp else None


def integer_bias(b: Builder, node: Node) -> Value:
    """Returns a linear op's bias as the codes that training had."""
    x, kernel, bias = node.inputs[:3]
    grid = b.target.bias_grid(x.grid, kernel.grid)
    if not grid.holds(bias.data):
        raise Unsupported(
            node,
            "has a bias that does not fit 32 bits, because the layer could not see its input's "
            "quantizer in training. Put both in one Functional or Sequential model.",
        )
    return constant(grid.quantize(bias.data).codes, grid, role="bias")


RULES = scaling_as_depthwise, sequence_as_image, volume_as_images, dilate_kernel
