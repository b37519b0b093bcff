"""Calls of the kernels that slide a window: dense layers, convolutions and poolings."""

import math
from typing import Any

import numpy as np

from keras_qdq._export.c import constants
from keras_qdq._export.c.calls import (
    Access,
    KernelCall,
    Reach,
    Struct,
    Tensor,
    constant_buffer,
    in_step,
)
from keras_qdq._graph import Builder, Node
from keras_qdq._targets.c.kernels import linear_factor
from keras_qdq._targets.floats import as_float64
from keras_qdq._targets.kernels import LiveGrid
from keras_qdq._targets.rules.convolutions import POINTWISE, integer_bias

_BLOCK = 32
"""`BLOCK` in `kernels/linear.h`."""
_SPARE_BYTES = 512
"""The scratch memory to spend on unpacked weights, or on more pixels that share them."""
_DEPTHWISE_BYTES = 1408
"""The scratch memory to spend on the patch and the weights of a depthwise convolution."""
_OVERREAD_BYTES = 16


def pooling(node: Node, x: Tensor, y: Tensor) -> KernelCall:
    window, reach = _window(node, x, y)
    fields = {"window": window, "is_average": node.op == "average_pool"}
    return _call(node, "Pool", Struct("Pooling", fields), reach)


def linear(node: Node, x: Tensor, y: Tensor, target: Any) -> KernelCall:
    source, kernel, _ = node.inputs
    window, reach = _window(node, x, y)
    is_wide, is_depthwise = source.grid.is_wide, node.op == "depthwise"
    channels, bits = node.output.shape[-1] or 0, kernel.grid.element.num_bits
    filters = kernel.data.reshape(-1, channels).T if is_depthwise else kernel.data
    filters = filters.reshape(channels, -1)
    biases = integer_bias(Builder(node.origin, target=target), node).data
    biases = biases - x.zero_point * filters.sum(axis=1, dtype=np.int64)
    scales = as_float64(np.broadcast_to(kernel.grid.scale, channels))
    factors = linear_factor(LiveGrid.like(source.grid), scales, LiveGrid.like(node.output.grid))
    multipliers, shifts = constants.multiplier_and_shift(factors, is_wide)
    ends = constants.limits(node.output.grid, node.attrs.get("clamp"))
    axes = [window.fields[name].fields for name in ("rows", "columns")]
    groups = 1 if is_depthwise else (source.shape[-1] or 0) // (kernel.shape[-1] or 1)
    if is_depthwise:
        sizes = _depthwise_sizes(channels, *axes, is_wide, bits)
    else:
        sizes = _convolution_sizes(filters.shape, is_wide, bits, window.fields["pixels"])
    *at_once, scratch_bytes = sizes
    fields = {
        "window": window,
        "weights": constant_buffer(kernel.data, bits, "weights"),
        "weight_bits": bits,
        "biases": constant_buffer(biases.astype(np.int32), 32, "biases"),  # They may wrap around.
        "multipliers": constant_buffer(multipliers, 32, "multipliers"),
        "shifts": constant_buffer(shifts, 8, "shifts") if (shifts != 32).any() else None,
        **{name: end + y.zero_point for name, end in ends.items()},
        "groups": groups,
        "is_pointwise": groups == 1 and all(map(_is_one_to_one, axes)),
        **dict(zip(("pixels_at_once", "channels_at_once"), at_once, strict=True)),
    }
    name = ("Depthwise" if is_depthwise else "Convolve") + "Wide" * is_wide
    return _call(node, name, Struct("Linear", fields), reach, scratch_bytes)


def _convolution_sizes(filters: Any, is_wide: bool, bits: int, pixels: int) -> tuple[int, int, int]:
    """Returns the pixels and the channels that are computed at once, and the scratch for those."""
    channels, length = filters
    if is_wide:
        return 1, 1, 2 * length + length * (bits < 8)
    for_dsp, for_others = (math.ceil(length / unit) * unit for unit in (8, 16))
    tile, at_once, spare = 4 if pixels > 1 else 1, min(channels, _BLOCK), 0
    if bits < 8:
        tile = 8 if pixels > 4 and 8 * for_dsp <= _SPARE_BYTES else tile
        at_once = min(at_once, max(_SPARE_BYTES // length, 1))
        spare = at_once * length + _OVERREAD_BYTES
        at_once -= at_once % 4 * (4 < at_once < channels)  # The tuned loops rescale four at once.
    return tile, at_once, tile * max(2 * for_dsp, for_others) + max(spare, for_others)


def _depthwise_sizes(
    channels: int, rows: Any, columns: Any, is_wide: bool, bits: int
) -> tuple[int, int, int]:
    """Takes the first choice that fits: as many channels as can be, and then as many pixels."""
    shares_patches = not is_wide and columns["dilation"] == 1
    for at_once in (channels, *(n for n in (128, 64, 32, 16) if n < channels)):
        for pixels in (8, 4, 2, 1)[channels > 8 :] if shares_patches else (1,):
            width = (min(pixels, columns["results"]) - 1) * columns["stride"] + columns["taps"]
            copies_weights = bits < 8 or at_once < channels
            size = (
                rows["taps"] * (width * (1 + is_wide) + columns["taps"] * copies_weights) * at_once
            )
            if size <= _DEPTHWISE_BYTES:
                return pixels, at_once, size + _OVERREAD_BYTES
    return pixels, at_once, size + _OVERREAD_BYTES


def _is_one_to_one(axis: dict[str, int]) -> bool:
    is_in_place = axis["size"] == axis["results"] and not axis["padding"]
    return is_in_place and axis["taps"] == 1 and (axis["stride"] == 1 or axis["size"] == 1)


def _window(node: Node, x: Tensor, y: Tensor) -> tuple[Struct, Reach]:
    attrs, shapes = node.attrs, (x.places.shape, y.places.shape)
    if node.op == "dense":
        attrs, shapes = POINTWISE, [(-1, 1, 1, shape[-1]) for shape in shapes]
    (_, *sizes, depth), (_, *results, channels) = shapes
    columns = {"size": sizes, "results": results, "taps": attrs["window"]}
    columns |= {"stride": attrs["strides"], "dilation": attrs.get("dilations", (1, 1))}
    columns["padding"] = [before for before, _ in attrs["padding"]]
    axes = [{name: int(values[n]) for name, values in columns.items()} for n in (0, 1)]
    pixels = y.buffer.size // channels
    fields = {"rows": Struct("Axis", axes[0]), "columns": Struct("Axis", axes[1])}
    sizes = {"input_channels": depth, "output_channels": channels, "pixels": pixels}
    window = Struct("Window", {**fields, **sizes, "input": x, "output": y})

    # The first and the last pixel under each window, for all results in their order.
    (top, bottom), (left, right) = map(_ends_of_windows, axes)
    images = np.arange(pixels // math.prod(results))[:, None, None] * axes[0]["size"]
    firsts, lasts = (
        ((images + row[:, None]) * axes[1]["size"] + column).ravel()
        for row, column in ((top, left), (bottom, right))
    )

    def reach(first: int, end: int) -> tuple[int, int]:
        own = slice(first // channels, end // channels)
        return int(firsts[own].min()) * depth, int(lasts[own].max() + 1) * depth

    return window, reach


def _ends_of_windows(axis: dict[str, int]) -> np.ndarray:
    starts = np.arange(axis["results"]) * axis["stride"] - axis["padding"]
    ends = starts, starts + (axis["taps"] - 1) * axis["dilation"]
    return np.clip(ends, 0, axis["size"] - 1)


def _call(node: Node, kernel: str, settings: Struct, reach: Reach, scratch: int = 0) -> KernelCall:
    window = settings.fields["window"].fields
    x, y = window["input"].buffer, window["output"].buffer
    result = Access(
        y, in_step, window["output_channels"] * max(settings.fields.get("pixels_at_once", 1), 1)
    )
    operand = Access(x, reach, window["input_channels"])
    return KernelCall(
        node.origin.layer, node.op, kernel, settings, result, [operand], y.size, scratch
    )
