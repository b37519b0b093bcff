"""The kernels that every integer runtime has, and the values that they work on."""

import abc
import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq._internals import tf_api
from keras_qdq.ops._arithmetic import clip, divide
from keras_qdq.ops._rescaling import Multiplier, rescale, round_away
from keras_qdq.ops._types import Clamp, TensorLike

Steps: TypeAlias = tf.Tensor
"""`code - zero_point`, as whole numbers in float64. Kernels return them before saturation."""
Shape: TypeAlias = tuple[int | None, ...]


class Kernel(enum.StrEnum):
    """The work that a layer gives to a device."""

    LINEAR = "linear"
    MOVE = "move"  # It only brings its operands to one grid.
    FUNCTION = "function"
    ADD = "add"
    BROADCAST_ADD = "broadcast_add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    MATMUL = "matmul"
    MEAN = "mean"
    SUM = "sum"
    AVERAGE = "average"  # Over windows, on one grid.
    BILINEAR = "bilinear"
    SOFTMAX = "softmax"


def wide(x: TensorLike) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float64), tf.float64)


def single(x: TensorLike) -> tf.Tensor:
    """Rounded to float32, and held in float64.

    Applied to one product, quotient or sum, this gives float32's own result. Unlike plain float32
    arithmetic, no graph optimizer reorders it.
    """
    return wide(tf.cast(wide(x), tf.float32))


def ratio(numerator: TensorLike, denominator: TensorLike) -> tf.Tensor:
    """In float64."""
    return divide(wide(numerator), wide(denominator))


class LiveGrid(NamedTuple):
    """A `Grid` as it stands when a graph runs. Its scale is 0 while its quantizer passes floats."""

    scale: tf.Tensor
    zero_point: tf.Tensor
    element: IntType

    @staticmethod
    def of(element: IntType, scale: TensorLike, zero_point: TensorLike = 0.0) -> "LiveGrid":
        """As `Grid.of`, but in float64."""
        signed = element.signed()
        zero_point = wide(zero_point) + (signed.quant_min - element.quant_min)
        return LiveGrid(tf.stop_gradient(single(scale)), tf.stop_gradient(zero_point), signed)

    @property
    def is_wide(self) -> bool:
        return self.element.num_bits > 8

    def ends(self) -> tuple[Steps, Steps]:
        """Those of the type that stores it."""
        limits = np.iinfo(self.element.dtype)
        return limits.min - self.zero_point, limits.max - self.zero_point

    def points(self) -> Steps:
        """One for each code of that type, from the lowest up."""
        return tf.range(np.iinfo(self.element.dtype).max * 2 + 2, dtype=tf.float64) + self.ends()[0]

    def limits(self, clamp: Clamp) -> tuple[Steps, Steps]:
        """Where a fused ReLU cuts."""
        low, high = (
            wide(end) if np.isinf(end) or not end else round_away(single(ratio(end, self.scale)))
            for end in clamp
        )
        return low, high

    def saturate(self, steps: Steps) -> "Operand":
        return Operand(clip(steps, *self.ends()), self)

    def read(self, x: tf.Tensor) -> "Operand":
        """The integers behind floats that lie on the grid."""
        return Operand(tf.math.rint(wide(tf.stop_gradient(x)) * ratio(1, self.scale)), self)


class Operand(NamedTuple):
    steps: Steps
    grid: LiveGrid

    def codes(self) -> tf.Tensor:
        return self.steps + self.grid.zero_point

    def real(self) -> tf.Tensor:
        """As a runtime dequantizes it."""
        return single(self.steps * self.grid.scale)


def look_up(fill: Callable[[], tf.Tensor], index: tf.Tensor, grid: LiveGrid) -> tf.Tensor:
    """Entries of the table that `fill` makes for values on `grid`."""
    if tf_api.in_xla():  # Outside a branch, XLA would work out the table anew for each index.
        table = tf.cond(grid.scale > 0, fill, lambda: tf.zeros_like(fill()))
    else:
        table = fill()
    return tf.gather(table, tf.clip_by_value(tf.cast(index, tf.int32), 0, table.shape[0] - 1))


class Weights(NamedTuple):
    """What decides how a linear layer's sums are rescaled."""

    product: str
    """As in `View`."""
    scale: tf.Tensor
    is_packed: bool
    """Whether the file holds two of them in a byte."""
    is_grouped: bool
    has_narrow_sums: bool = False
    """Whether 16-bit inputs are summed in 32 bits."""


Combine: TypeAlias = Callable[[Steps, Steps], Steps]
"""The layer's own sum or difference, which knows how its operands broadcast."""


def in_float(factor: tf.Tensor) -> Multiplier:
    return Multiplier("float", factor)


def product_ratio(a: tf.Tensor, b: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`a * b / y` in float32."""
    return single(ratio(single(wide(a) * wide(b)), y))


class Kernels(abc.ABC):
    """Each method takes the grid `y` of its result."""

    def doubt(self, kernel: Kernel, element: IntType, shapes: list[Shape]) -> str | None:
        """Completes "The runtime", if the results for such operands are not known to the bit."""
        return None

    def adds_by_subtracting(self, kernel: Kernel, element: IntType, shapes: list[Shape]) -> bool:
        """Whether the file holds `a - (-b)`, because the results of `a + b` are not known."""
        return False

    def resizes_exactly(self, before: int, after: int) -> bool:
        """Whether they are known for a bilinear resize of an axis between these sizes."""
        return True

    @abc.abstractmethod
    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier: ...

    @abc.abstractmethod
    def requantize(self, x: Operand, y: LiveGrid) -> Steps: ...

    @abc.abstractmethod
    def add(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps: ...

    def broadcast_add(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        return self.add(a, b, y, combine)

    def subtract(self, a: Operand, b: Operand, y: LiveGrid, combine: Combine) -> Steps:
        return self.add(a, b, y, combine)

    @abc.abstractmethod
    def multiply(self, products: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps: ...

    def matmul(self, sums: Steps, a: LiveGrid, b: LiveGrid, y: LiveGrid) -> Steps:
        return rescale(sums, in_float(product_ratio(a.scale, b.scale, y.scale)))

    @abc.abstractmethod
    def reduce(self, sums: Operand, count: tf.Tensor, y: LiveGrid, *, is_mean: bool) -> Steps:
        """Each of `sums` is of `count` values."""

    def reduce_in_64_bits(
        self, sums: Operand, count: tf.Tensor, y: LiveGrid, *, is_mean: bool
    ) -> Steps:
        """No runtime has this kernel, so the file spells it out."""
        factor = single(ratio(sums.grid.scale, y.scale))
        factor = single(ratio(factor, single(count))) if is_mean else factor
        return tf.math.rint(single(single(sums.steps) * factor))

    @abc.abstractmethod
    def average(self, means: Operand) -> Steps: ...

    @abc.abstractmethod
    def bilinear(self, x: Operand, sizes: dict[int, int]) -> Steps:
        """Resizes each of two axes, with half-pixel centres."""

    @abc.abstractmethod
    def softmax(self, x: Operand, y: LiveGrid, *, is_fixed: bool) -> Steps:
        """Over the last axis. `is_fixed` is false if `y` has a range of its own."""

    def table(self, op: str | None, x: Operand, y: LiveGrid, true: Steps, slope: float) -> Steps:
        """What a function's op makes of all points `x`, whose `true` results are not yet rounded.

        `slope` is that of a leaky ReLU. With no op, the file holds this table itself.
        """
        return tf.math.rint(true)
