"""Creates tensors, and collects the calls of C kernels that fill them."""

import dataclasses
from typing import Any

import numpy as np

from keras_qdq._export.c.calls import Buffer, Statement, Tensor, constant_buffer, stored_bits
from keras_qdq._export.c.walks import walk
from keras_qdq._graph import Type, shapes


def zero_point_of(type: Type) -> int:
    return int(type.grid.zero_point) if type.grid else 0


def new_tensor(type: Type, **options: Any) -> Tensor:
    buffer = Buffer(shapes.product(type.shape) or 0, **{"bits": stored_bits(type), **options})
    return Tensor.filling(buffer, type.shape, zero_point_of(type))


def constant_tensor(data: np.ndarray, type: Type) -> Tensor:
    return Tensor.filling(constant_buffer(data, stored_bits(type)), data.shape, zero_point_of(type))


@dataclasses.dataclass
class CallList:
    """Collects the statements for a graph, or for the body of a loop."""

    statements: list[Statement] = dataclasses.field(default_factory=list)
    layer: str = ""
    op: str = "copy"
    spent: set[Buffer] = dataclasses.field(default_factory=set)
    """The buffers that only the current node reads, so that it may overwrite them."""

    def walk(self, function: str, tensors: list[Tensor], *args: Any, **options: Any) -> Tensor:
        if tensors[0].places.size:
            self.statements.append(walk(self.layer, self.op, function, tensors, *args, **options))
        return tensors[0]

    def map(self, function: str, type: Type, *operands: Tensor, settings: Any = None) -> Tensor:
        """Applies an elementwise function, in place if an operand's buffer may be overwritten."""
        y = new_tensor(type)
        for x in (x for x in operands if x.is_whole and x.buffer in self.spent):
            if x.buffer.size == y.buffer.size and x.buffer.bits == y.buffer.bits:
                y = y._replace(buffer=x.buffer)
        return self.walk(function, [y, *operands], settings)

    def copy(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Copies `x` into `y`, or into a new buffer."""
        buffer = Buffer(x.places.size, x.buffer.bits)
        return self.walk("Copy", [y or Tensor.filling(buffer, x.places.shape, x.zero_point), x])

    def whole(self, x: Tensor) -> Tensor:
        return x if x.is_whole else self.copy(x)

    def reshaped(self, x: Tensor, shape: Any) -> Tensor:
        places = x.places.reshape(shape)
        is_view = np.may_share_memory(places, x.places) or not places.size
        return x.seen_as(places) if is_view else self.reshaped(self.copy(x), shape)

    def as_lines(self, x: Tensor, axes: Any) -> Tensor:
        """Moves these axes to the end, and merges them into one."""
        places = np.moveaxis(x.places, axes, range(-len(axes), 0))
        return self.reshaped(x.seen_as(places), (*places.shape[: places.ndim - len(axes)], -1))

    def reduce(self, function: str, type: Type, *lines: Tensor, settings: Any = None) -> Tensor:
        """Applies a function that reduces each line to one value."""
        y, shape = new_tensor(type), np.broadcast_shapes(*(x.places.shape for x in lines))
        column = y.seen_as(y.places.reshape(*shape[:-1], 1))
        self.walk(function, [column, *lines], settings, whole_lines=True, shape=shape)
        return y

    def assign(self, states: list[Tensor], values: list[Tensor]) -> None:
        """Copies `values` into `states` as if all at once, since a value may be another state."""
        buffers = {state.buffer for state in states}
        values = [self.copy(x) if x.buffer in buffers else x for x in values]
        for state, x in zip(states, values, strict=True):
            self.copy(x, state)
