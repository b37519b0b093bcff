"""A format: the type of each element, and which elements share a scale."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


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
        """Whether it leaves out an integer that its bits could hold."""
        return self.quant_max - self.quant_min < 2**self.num_bits - 1

    @property
    def is_balanced(self) -> bool:
        """Whether `-x` always rounds to the negative of what `x` rounds to."""
        return self.symmetric and self.quant_min == -self.quant_max

    @property
    def dtype(self) -> type[np.signedinteger]:
        """The narrowest NumPy type for its signed form."""
        types = np.int8, np.int16, np.int32, np.int64
        return types[max((self.num_bits - 1).bit_length() - 3, 0)]

    def signed(self) -> "IntType":
        """The same number of integers, centered on 0."""
        shift = 2 ** (self.num_bits - 1) if self.quant_min == 0 else 0
        low, high = self.quant_min - shift, self.quant_max - shift
        return dataclasses.replace(self, quant_min=low, quant_max=high)


SMALL_INTEGERS = {
    "uint8": IntType.of_width(8, signed=False),
    "int8": IntType.of_width(8),
    "int16": IntType.of_width(16),
}
"""The dtypes of inputs, such as pixels, whose values are codes already."""


@dataclasses.dataclass(frozen=True)
class Format:
    """How a tensor is quantized. All rules for the shapes of scales are here."""

    element: IntType
    axis: int | None = None
    """The granularity: one scale for each entry of this axis, or with None one in all."""
    group_size: int | None = None
    """If set, all axes but that of the channels count as one, and each run of this many along it
    has a scale of its own. The channels come last, or else first."""

    @property
    def per_channel(self) -> bool:
        return self.axis is not None

    def scale_shape(self, shape: Sequence[Any]) -> tuple[int, ...]:
        """That of the scales of a tensor of `shape`, and of its zero points."""
        if self.group_size and self.axis == 0:
            return shape[0], -(-math.prod(shape[1:]) // self.group_size)
        if self.group_size:
            return -(-math.prod(shape[:-1]) // self.group_size), shape[-1]
        return () if self.axis is None else (shape[self.axis],)

    def spread(self, scales: Any, shape: Sequence[int], xp: Any = np) -> Any:
        """Scales or zero points, so that they broadcast against a tensor of `shape`.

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
        """The shape in which scales broadcast against a tensor of `rank`."""
        return [] if self.axis is None else [-1] + [1] * (rank - 1 - self.axis % rank)
