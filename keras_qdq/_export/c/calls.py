"""A model as a list of calls of C kernels, on buffers that have no addresses yet."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_qdq._graph import Type

Reach = Callable[[int, int], tuple[int, int]]
"""Maps a range of a call's positions to the range of a buffer's values that they touch."""


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory for the values of a tensor. Unless it is a port or a constant, it is in the arena."""

    size: int
    bits: int
    port: str | None = None
    """For a port, the name of the `run` function's argument that points to the buffer."""
    data: np.ndarray | None = None
    """The values of a constant."""
    role: str = "values"
    """The purpose of a constant, such as "weights", which becomes part of its name in C."""
    is_state: bool = False
    """Whether the buffer keeps its values from one run to the next."""

    @property
    def is_in_arena(self) -> bool:
        return self.port is None and self.data is None

    @property
    def size_bytes(self) -> int:
        return math.ceil(self.size * self.bits / 8)


def constant_buffer(values: Any, bits: int, role: str = "values") -> Buffer:
    return Buffer(np.size(values), bits, data=np.ravel(values), role=role)


def stored_bits(type: Type) -> int:
    """Returns the bits per value inside the model. 64-bit indices are stored in 32 bits."""
    if type.grid and not type.grid.is_wide:
        return type.grid.element.num_bits
    return min(8 * np.dtype(type.dtype).itemsize, 32)


class Tensor(NamedTuple):
    """Values in a buffer, perhaps transposed, sliced or broadcast."""

    buffer: Buffer
    places: np.ndarray
    """The index of each value in the buffer, as a NumPy view whose strides a C kernel follows."""
    zero_point: int = 0

    @staticmethod
    def filling(buffer: Buffer, shape: Any, zero_point: int = 0) -> "Tensor":
        return Tensor(buffer, np.arange(buffer.size, dtype=np.int32).reshape(shape), zero_point)

    @property
    def is_whole(self) -> bool:
        """Whether the tensor covers its whole buffer, in the buffer's order."""
        return self.places.size == self.buffer.size and self.places.flags.c_contiguous

    def seen_as(self, places: np.ndarray) -> "Tensor":
        return self._replace(places=places)


class Struct(NamedTuple):
    """A constant of one of the struct types in `kernels/`.

    A field is a number, a list, a `Struct`, or the name of a C function. A `Buffer` stands for a
    pointer to that constant, and a `Tensor` for its `Layout`.
    """

    type: str
    fields: dict[str, Any]


class Access(NamedTuple):
    """How a call reads or writes one buffer."""

    buffer: Buffer
    reach: Reach | None = None
    """The values that each strip touches. If None, it may touch any, so the buffer stays whole."""
    grain: int = 1
    """The buffer may be split into pieces only at multiples of this many values."""


def in_step(first: int, end: int) -> tuple[int, int]:
    """Returns its arguments: the `Reach` of an access in which position `n` touches value `n`."""
    return first, end


@dataclasses.dataclass(eq=False)
class KernelCall:
    """A call of a C kernel over the positions from 0 up to `size`, at once or in strips."""

    layer: str
    op: str
    kernel: str
    settings: Struct
    result: Access
    operands: list[Access]
    size: int
    scratch_bytes: int = 0
    frame: int | None = None
    """If set, each iteration of the enclosing loop covers only this many positions."""
    accumulates: bool = False
    """Whether the positions follow the first operand, and each strip updates the whole result."""

    @property
    def accesses(self) -> list[Access]:
        return [self.result, *self.operands]

    @property
    def pace(self) -> Buffer | None:
        """The buffer whose pieces define the call's strips, or None if the call can't be split."""
        leading = self.operands[0] if self.accumulates else self.result
        return leading.buffer if leading.reach and self.frame is None else None


class Repeat(NamedTuple):
    """A loop over time steps."""

    layer: str
    turns: int
    body: list["KernelCall | Repeat"]


Statement = KernelCall | Repeat


def calls_in(statements: list[Statement]) -> list[KernelCall]:
    """Returns all calls, including those inside loops."""
    nested = (calls_in(own.body) if isinstance(own, Repeat) else [own] for own in statements)
    return [call for calls in nested for call in calls]
