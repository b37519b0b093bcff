"""Number formats, grids and integer tensors. Nothing here depends on a layer or a runtime."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

_VALUES_AT_ONCE = 2**18  # Quantizing in chunks avoids full-size copies of a large table.


@dataclasses.dataclass(frozen=True)
class IntType:
    """The integers that an element is rounded to. A symmetric type has its zero point at 0."""

    quant_min: int
    quant_max: int
    symmetric: bool
    round_mode: str = "HALF_TO_EVEN"
    power_of_two: bool = False
    """Whether its scales are rounded up to powers of two."""

    @classmethod
    def of_width(
        cls,
        num_bits: int,
        *,
        symmetric: bool = False,
        narrow_range: bool = False,
        signed: bool = True,
        round_mode: str = "HALF_TO_EVEN",
        power_of_two: bool = False,
    ) -> "IntType":
        half = 2 ** (int(num_bits) - 1)
        low, high = (-half + narrow_range, half - 1) if signed else (0, 2 * half - 1)
        return cls(low, high, symmetric, round_mode, power_of_two)

    @property
    def num_bits(self) -> int:
        return (self.quant_max - self.quant_min).bit_length()

    @property
    def is_narrow(self) -> bool:
        """Whether the type leaves out an integer that its bits could hold."""
        return self.quant_max - self.quant_min < 2**self.num_bits - 1

    @property
    def is_balanced(self) -> bool:
        """Whether `-x` always rounds to the negative of what `x` rounds to."""
        return self.symmetric and self.quant_min == -self.quant_max

    @property
    def dtype(self) -> type[np.signedinteger]:
        """The narrowest NumPy type that holds the signed form of this type."""
        types = np.int8, np.int16, np.int32, np.int64
        return types[max((self.num_bits - 1).bit_length() - 3, 0)]

    def signed(self) -> "IntType":
        """Returns the type with the same number of integers, centered on 0."""
        shift = 2 ** (self.num_bits - 1) if self.quant_min == 0 else 0
        low, high = self.quant_min - shift, self.quant_max - shift
        return dataclasses.replace(self, quant_min=low, quant_max=high)


SMALL_INTEGERS = {f"int{bits}": IntType.of_width(bits) for bits in (8, 16)}
SMALL_INTEGERS["uint8"] = IntType.of_width(8, signed=False)
"""The dtypes of inputs, such as pixels, whose values are codes already."""


@dataclasses.dataclass(frozen=True)
class Format:
    """How a tensor is quantized. All rules for the shapes of scales are here."""

    element: IntType
    axis: int | None = None
    """The axis with one scale per entry, or None for one scale for the whole tensor."""
    group_size: int | None = None
    """If set, each group of this many values of a channel has its own scale.

    The channels are on the first or the last axis. All other axes are flattened into one, along
    which the groups lie.
    """

    @property
    def per_channel(self) -> bool:
        return self.axis is not None

    def scale_shape(self, shape: Sequence[Any]) -> tuple[int, ...]:
        """Returns the shape of the scales and the zero points for a tensor of `shape`."""
        if self.group_size and self.axis == 0:
            return shape[0], -(-math.prod(shape[1:]) // self.group_size)
        if self.group_size:
            return -(-math.prod(shape[:-1]) // self.group_size), shape[-1]
        return () if self.axis is None else (shape[self.axis],)

    def spread(self, scales: Any, shape: Sequence[int], xp: Any = np) -> Any:
        """Reshapes scales or zero points so that they broadcast against a tensor of `shape`.

        `xp` is NumPy, or a module like it for the type of `scales`.
        """
        if not self.group_size:
            return xp.reshape(scales, self.broadcast_shape(len(shape)))
        if self.axis == 0:
            spread = xp.repeat(scales, self.group_size, 1)[:, : math.prod(shape[1:])]
        else:
            spread = xp.repeat(scales, self.group_size, 0)[: math.prod(shape[:-1])]
        return xp.reshape(spread, shape)

    def broadcast_shape(self, rank: int) -> list[int]:
        """Returns the shape in which scales broadcast against a tensor of `rank`."""
        return [] if self.axis is None else [-1] + [1] * (rank - 1 - self.axis % rank)


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The real numbers that a format's integers stand for: `(code - zero_point) * scale`."""

    format: Format
    """The format, whose element type is always signed."""
    scale: np.ndarray
    """The scales as float32, in the format's `scale_shape`."""
    zero_point: np.ndarray
    """The zero points as int64, in the shape of `scale`."""

    @staticmethod
    def of(format: Format, scale: Any, zero_point: Any = 0) -> "Grid":
        """Builds a grid from tensors or numbers.

        An unsigned format is shifted to its signed form, along with its zero point.
        """
        element, scale = format.element.signed(), np.asarray(scale, np.float32)
        shifted = np.asarray(zero_point) + (element.quant_min - format.element.quant_min)
        # If all zero points are 0, as for a symmetric weight, the broadcast takes no memory.
        zero_point = np.broadcast_to(np.int64(shifted if shifted.any() else 0), scale.shape)
        return Grid(dataclasses.replace(format, element=element), scale, zero_point)

    @property
    def element(self) -> IntType:
        return self.format.element

    @property
    def dtype(self) -> type[np.signedinteger]:
        return self.element.dtype

    @property
    def is_wide(self) -> bool:
        """Whether the grid's codes need more than 8 bits."""
        return self.element.num_bits > 8

    @functools.cached_property
    def is_blank(self) -> bool:
        """Whether the grid has no range yet. Its scale is then 0, and it equals only itself."""
        return not self.scale.any()

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        """A key that two grids share if a runtime would read their codes in the same way."""
        if self.is_blank:
            return (id(self),)
        numbers = self.scale.tobytes() + self.zero_point.astype(self.dtype).tobytes()
        granularity = self.format.axis, self.format.group_size
        return self.element.num_bits, *granularity, hashlib.sha1(numbers).digest()

    def equals(self, other: Any) -> bool:
        return bool(self.key == other.key)

    def along(self, axis: int) -> Self:
        """Returns this grid for a tensor that has its channels on `axis`."""
        if not self.format.per_channel:
            return self
        moved = dataclasses.replace(self, format=dataclasses.replace(self.format, axis=axis))
        if self.format.group_size and (axis == 0) != (self.format.axis == 0):
            return dataclasses.replace(moved, scale=self.scale.T, zero_point=self.zero_point.T)
        return moved

    def tiled(self, times: int) -> Self:
        """Returns the grid of a tensor whose channels are all repeated `times` times."""
        if not self.format.per_channel:
            return self
        scale, zero_point = (np.tile(values, times) for values in (self.scale, self.zero_point))
        return dataclasses.replace(self, scale=scale, zero_point=zero_point)

    def broadcast(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scale, and the zero point in the codes' dtype, for a tensor of `shape`."""
        scale, zero_point = self.scale, self.zero_point.astype(self.dtype)
        return self.format.spread(scale, shape), self.format.spread(zero_point, shape)

    def holds(self, values: np.ndarray) -> bool:
        """Returns whether `quantize` would clip none of the values."""
        return self.is_blank or np.array_equal(
            self._nearest(values, *self.broadcast(values.shape)), self.quantize(values).codes
        )

    def lies_within(self, clamp: tuple[float, float]) -> bool:
        """Returns whether clamping to `clamp` and rounding again leaves every code unchanged."""
        ends = [self.element.quant_min, self.element.quant_max]
        return self.quantize(clamp).codes.tolist() == ends

    def quantize(self, values: Any) -> "QuantizedTensor":
        """Returns `clip(round(values / scale) + zero_point)`, with ties rounded to even."""
        codes = np.zeros_like(values := np.asarray(values), self.dtype)
        if self.is_blank:
            return QuantizedTensor(codes, self)
        operands = np.broadcast_arrays(values, *self.broadcast(codes.shape))
        step = -(-_VALUES_AT_ONCE // max(math.prod(codes.shape[1:]), 1))
        starts = range(0, len(codes), step) if codes.ndim else ()
        parts: list[Any] = [np.s_[n : n + step] for n in starts]
        for rows in parts or [...]:
            nearest = self._nearest(*(operand[rows] for operand in operands))
            codes[rows] = np.clip(nearest, self.element.quant_min, self.element.quant_max)
        return QuantizedTensor(codes, self)

    def from_steps(self, steps: np.ndarray) -> "QuantizedTensor":
        """Adds the zero point to `steps`, which inverts `QuantizedTensor.steps`."""
        codes = np.empty_like(steps, self.dtype)
        np.add(steps, self.broadcast(steps.shape)[1], out=codes, casting="unsafe")
        return QuantizedTensor(codes, self)

    def _nearest(self, values: Any, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        # Training divides in float32, which has too few digits for a 32-bit code.
        values = np.asarray(values, np.float32 if self.element.num_bits <= 16 else np.float64)
        with np.errstate(over="ignore"):  # A masked score may be the lowest finite float.
            return np.rint(values / scale) + zero_point.astype(values.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Integer codes, with the grid that gives them their values."""

    codes: np.ndarray
    grid: Grid

    def __post_init__(self) -> None:
        expected = self.grid.format.scale_shape(self.codes.shape)
        if not expected == self.grid.scale.shape == self.grid.zero_point.shape:
            raise ValueError(
                f"Integers of shape {self.codes.shape} need scales and zero points of shape "
                f"{expected}. Received: {self.grid.scale.shape} and {self.grid.zero_point.shape}"
            )

    def steps(self) -> np.ndarray:
        """Returns `codes - zero_point`. A real 0 is then 0, so the result can be zero-padded."""
        dtype = np.int16 if self.grid.dtype == np.int8 else np.int32
        return np.subtract(self.codes, self.grid.broadcast(self.codes.shape)[1], dtype=dtype)

    def dequantize(self) -> np.ndarray:
        scale, _ = self.grid.broadcast(self.codes.shape)
        return np.asarray(np.multiply(self.steps(), scale, dtype=np.float32))


def pack_codes(codes: np.ndarray, bits: int = 4) -> bytes:
    """Packs int8 codes into `bits` bits each, without gaps. The first takes the lowest bits."""
    flat = np.pad(codes.ravel().view(np.uint8), (0, -codes.size % 8))
    flat &= 2**bits - 1
    for size in (1, 2, 4):  # Each pass closes the gap within pairs of words of this many bytes.
        pairs = flat.view(f"<u{2 * size}")
        upper = pairs >> 8 * size << bits * size
        pairs &= 2 ** (8 * size) - 1
        pairs |= upper
    return flat.reshape(-1, 8)[:, :bits].tobytes()[: math.ceil(codes.size * bits / 8)]


def unpack_codes(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unpacks `count` codes from an array of bytes, which inverts `pack_codes`."""
    digits = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return (
        np.packbits(digits, axis=1, bitorder="little").ravel().view(np.int8) << 8 - bits >> 8 - bits
    )
