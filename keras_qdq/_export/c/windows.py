"""Builds the calls of the C kernels with a sliding window: dense, convolution and pooling."""

import math
from typing import Any, NamedTuple

import numpy as np

from keras_qdq._export.c import constants
from keras_qdq._export.c.calls import Access, KernelCall, Struct, Tensor, constant_buffer, in_step
from keras_qdq._graph import Builder, Node
from keras_qdq._targets.c import TARGET
from keras_qdq._targets.c.kernels import linear_factor
from keras_qdq._targets.floats import as_float64
from keras_qdq._targets.kernels import LiveGrid
from keras_qdq._targets.rules.convolutions import POINTWISE, integer_bias

_BLOCK = 32
"""The most output channels summed at once. It must equal `BLOCK` in `kernels/linear.h`."""
_SPARE_BYTES = 512
"""The scratch budget for unpacked weights, or for the patches of more pixels that share them."""
_DEPTHWISE_BYTES = 1408
"""The scratch budget for the input patch and the weights of a depthwise convolution."""
_OVERREAD_BYTES = 16


class _Axis(NamedTuple):
    """How a window slides along one axis. It mirrors `Axis` in `kernels/windows.h`."""

    size: int
    results: int
    taps: int
    stride: int
    dilation: int
    padding: int

    @property
    def is_one_to_one(self) -> bool:
        return (self.results, self.taps, self.stride, self.padding) == (self.size, 1, 1, 0)

    def ends_of_windows(self) -> np.ndarray:
        """Returns the first and the last position under each window."""
        starts = np.arange(self.results) * self.stride - self.padding
        return np.clip([starts, starts + (self.taps - 1) * self.dilation], 0, self.size - 1)


class _Tiling(NamedTuple):
    """How much a C kernel computes at once, and the scratch memory that suffices on any core."""

    pixels: int = 1
    channels: int = 1
    scratch_bytes: int = 0


class _Window:
    def __init__(self, node: Node, x: Tensor, y: Tensor) -> None:
        self.node, self.x, self.y = node, x, y
        self.depth, self.channels = x.places.shape[-1], y.places.shape[-1]
        self.pixels = y.buffer.size // self.channels
        attrs: Any = POINTWISE if node.op == "dense" else node.attrs
        sizes = ((1, 1) if node.op == "dense" else own.places.shape[1:3] for own in (x, y))
        steps = attrs["window"], attrs["strides"], attrs.get("dilations", (1, 1))
        self.rows, self.columns = map(_Axis, *sizes, *steps, np.transpose(attrs["padding"])[0])

    def call(self, kernel: str, type: str, fields: dict[str, Any], tiling: _Tiling) -> KernelCall:
        window = {name: Struct("Axis", vars(self)[name]._asdict()) for name in ("rows", "columns")}
        sizes = {"input_channels": self.depth, "output_channels": self.channels}
        others = {**sizes, "pixels": self.pixels, "input": self.x, "output": self.y}
        settings = Struct(type, {"window": Struct("Window", {**window, **others}), **fields})
        (top, bottom), (left, right) = self.rows.ends_of_windows(), self.columns.ends_of_windows()
        firsts, lasts = self._pixels_at(top, left), self._pixels_at(bottom, right)

        def reach(first: int, end: int) -> tuple[int, int]:
            own = slice(first // self.channels, end // self.channels)
            return int(firsts[own].min()) * self.depth, int(lasts[own].max() + 1) * self.depth

        result = Access(self.y.buffer, in_step, self.channels * tiling.pixels)
        operands, origin = [Access(self.x.buffer, reach, self.depth)], self.node.origin
        sizes_of_call = self.y.buffer.size, tiling.scratch_bytes
        return KernelCall(
            origin.layer, self.node.op, kernel, settings, result, operands, *sizes_of_call
        )

    def _pixels_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns, for each output pixel, the index of the input pixel at `rows`, `columns`."""
        images = np.arange(self.pixels // rows.size // columns.size)[:, None, None]
        return ((images * self.rows.size + rows[:, None]) * self.columns.size + columns).ravel()


def pooling(node: Node, x: Tensor, y: Tensor) -> KernelCall:
    fields = {"is_average": node.op == "average_pool"}
    return _Window(node, x, y).call("Pool", "Pooling", fields, _Tiling())


def linear(node: Node, x: Tensor, y: Tensor) -> KernelCall:
    (source, kernel, _), window = node.inputs, _Window(node, x, y)
    is_wide, bits = source.grid.is_wide, kernel.grid.element.num_bits
    if node.op == "depthwise":
        name, groups, filters = "Depthwise", 1, kernel.data.reshape(-1, window.channels).T
        tiling = _depthwise_tiling(window, is_wide, bits)
    else:
        name, groups = "Convolve", window.depth // kernel.data.shape[-1]
        filters = kernel.data.reshape(window.channels, -1)
        tiling = _convolution_tiling(window, filters.shape[1], is_wide, bits)
    biases = integer_bias(Builder(node.origin, target=TARGET), node).data
    biases = biases - x.zero_point * filters.sum(axis=1, dtype=np.int64)
    scales = as_float64(np.broadcast_to(kernel.grid.scale, window.channels))
    factors = linear_factor(LiveGrid.like(source.grid), scales, LiveGrid.like(node.output.grid))
    multipliers, shifts = constants.multiplier_and_shift(factors, is_wide)
    ends = constants.limits(node.output.grid, node.attrs.get("clamp"))
    fields = {
        "weights": constant_buffer(kernel.data, bits, "weights"),
        "weight_bits": bits,
        "biases": constant_buffer(biases.astype(np.int32), 32, "biases"),  # Biases may wrap around.
        "multipliers": constant_buffer(multipliers, 32, "multipliers"),
        "shifts": constant_buffer(shifts, 8, "shifts") if (shifts != 32).any() else None,
        "low": ends["low"] + y.zero_point,
        "high": ends["high"] + y.zero_point,
        "groups": groups,
        "is_pointwise": groups == 1 and window.rows.is_one_to_one and window.columns.is_one_to_one,
        "pixels_at_once": tiling.pixels,
        "channels_at_once": tiling.channels,
    }
    return window.call(name + "Wide" * is_wide, "Linear", fields, tiling)


def _convolution_tiling(window: _Window, length: int, is_wide: bool, bits: int) -> _Tiling:
    """Chooses the tiling of a convolution whose filters have `length` weights each."""
    if is_wide:
        return _Tiling(scratch_bytes=2 * length + length * (bits < 8))
    for_dsp, for_others = (math.ceil(length / unit) * unit for unit in (8, 16))
    pixels, channels, spare = 4 if window.pixels > 1 else 1, min(window.channels, _BLOCK), 0
    if bits < 8:
        pixels = 8 if window.pixels > 4 and 8 * for_dsp <= _SPARE_BYTES else pixels
        fitting = max(_SPARE_BYTES // length, 1)
        channels = min(channels, fitting // 4 * 4 or fitting)  # The tuned loops take four at once.
        spare = channels * length + _OVERREAD_BYTES
    return _Tiling(pixels, channels, pixels * max(2 * for_dsp, for_others) + max(spare, for_others))


def _depthwise_tiling(window: _Window, is_wide: bool, bits: int) -> _Tiling:
    """Chooses the most channels that fit the scratch budget, and then the most pixels."""
    columns, most_pixels = window.columns, 8 if window.channels <= 8 else 4
    shares_patches = not is_wide and columns.dilation == 1
    for channels in (window.channels, *(n for n in (128, 64, 32, 16) if n < window.channels)):
        for pixels in (n for n in (8, 4, 2, 1) if n <= (most_pixels if shares_patches else 1)):
            patch = (min(pixels, columns.results) - 1) * columns.stride + columns.taps
            copied_weights = columns.taps if bits < 8 or channels < window.channels else 0
            size = window.rows.taps * (patch * (1 + is_wide) + copied_weights) * channels
            if size <= _DEPTHWISE_BYTES:
                return _Tiling(pixels, channels, size + _OVERREAD_BYTES)
    return _Tiling(pixels, channels, size + _OVERREAD_BYTES)
