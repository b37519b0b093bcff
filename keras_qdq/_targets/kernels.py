"""What a runtime's integer kernels compute, written in TensorFlow ops on whole numbers."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_qdq._formats import Grid, IntType
from keras_qdq._targets.floats import as_float64, ratio, ratio32, round_to_float32
from keras_qdq.ops._instructions import clip, nearest_product, round_away
from keras_qdq.ops._rescaling import Multiplier
from keras_qdq.ops._types import Clamp, TensorLike

Steps: TypeAlias = tf.Tensor
"""Integers minus their zero point, held in float64. Integer kernels return them unsaturated."""
Function: TypeAlias = Callable[[tf.Tensor], tf.Tensor]


class LiveGrid(NamedTuple):
    """A `Grid` as tensors, while a model runs. The scale is 0 while its quantizer doesn't round."""

    scale: tf.Tensor
    zero_point: tf.Tensor
    element: IntType

    @staticmethod
    def of(element: IntType, scale: TensorLike, zero_point: TensorLike = 0.0) -> "LiveGrid":
        """Works as `Grid.of` does, but holds float64 tensors."""
        signed = element.signed()
        zero_point = as_float64(zero_point) + (signed.quant_min - element.quant_min)
        scale, zero_point = map(tf.stop_gradient, (round_to_float32(scale), zero_point))
        return LiveGrid(scale, zero_point, signed)

    @staticmethod
    def like(grid: Grid) -> "LiveGrid":
        return LiveGrid.of(grid.element, grid.scale, np.float64(grid.zero_point))

    @property
    def is_wide(self) -> bool:
        return self.element.num_bits > 8

    def ends(self) -> tuple[Steps, Steps]:
        """Returns the limits of the dtype that stores the codes, minus the zero point."""
        limits = np.iinfo(self.element.dtype)
        return limits.min - self.zero_point, limits.max - self.zero_point

    def points(self) -> "Operand":
        """Returns every code of the storage dtype, from the lowest up."""
        count = 2 * np.iinfo(self.element.dtype).max + 2
        return Operand(tf.range(count, dtype=tf.float64) + self.ends()[0], self)

    def limits(self, clamp: Clamp) -> tuple[Steps, Steps]:
        """Returns the limits of a fused ReLU, as TFLite's `CalculateActivationRangeQuantized`."""
        low, high = (
            as_float64(end) if np.isinf(end) or not end else round_away(ratio32(end, self.scale))
            for end in clamp
        )
        return low, high

    def read(self, x: tf.Tensor) -> "Operand":
        """Returns the integers behind floats that lie on the grid."""
        return Operand(nearest_product(tf.stop_gradient(x), ratio(1, self.scale)), self)

    def saturated_reals(self, steps: Steps, clamp: Clamp) -> tf.Tensor:
        """Applies a fused ReLU to an integer kernel's result, saturates it and dequantizes it."""
        ends = [end - self.zero_point for end in (self.element.quant_min, self.element.quant_max)]
        low, high = (clip(limit, *ends) for limit in self.limits(clamp))
        return clip(steps, low, high) * self.scale


class Operand(NamedTuple):
    """A tensor of codes while a model runs."""

    steps: Steps
    grid: LiveGrid
    overshoots: bool = False
    """Whether this is an integer kernel's unsaturated result, which may lie outside its grid."""

    def saturated(self) -> "Operand":
        return Operand(clip(self.steps, *self.grid.ends()), self.grid) if self.overshoots else self

    def codes(self) -> tf.Tensor:
        return self.steps + self.grid.zero_point

    def real(self) -> tf.Tensor:
        """Returns the values as a runtime dequantizes them."""
        return round_to_float32(self.steps * self.grid.scale)


class Weights(NamedTuple):
    """The facts about a linear layer's weights that decide how its sums are rescaled."""

    product: str
    """The name of the linear op, as in `View`."""
    scale: tf.Tensor
    is_packed: bool
    """Whether the file holds two weights in a byte."""
    is_grouped: bool
    has_narrow_sums: bool = False
    """Whether 16-bit inputs are summed in 32 bits."""


def true_results(x: Operand, y: LiveGrid, function: Function) -> Steps:
    """Returns a function's unrounded results, in units of the scale of `y`. NaN gives 0."""
    results, (low, high) = function(x.real()), y.ends()
    results = tf.where(tf.math.is_nan(results), as_float64(0), results)
    return clip(ratio(results, y.scale), low - 1, high + 1)


class Kernels(abc.ABC):
    """The integer kernels of one runtime.

    A subclass has a method for each op that its integer recipes leave to the runtime. The method
    takes the operands, the grid `y` of the result, and the node's attributes. It returns the
    result's integers minus the zero point of `y`.

    A softmax or a reduction runs along the last axis. An `einsum` gets its sums of products as the
    first operand, and 1 as the second. `layers/_exact_operations.py` arranges both.
    """

    @abc.abstractmethod
    def linear(self, x: LiveGrid, weights: Weights, y: LiveGrid) -> Multiplier:
        """Returns the rescaling of a linear layer's sums."""

    @abc.abstractmethod
    def quantize(self, x: Operand, y: LiveGrid) -> Steps:
        """Requantizes codes to the grid `y`."""

    def table(self, x: Operand, y: LiveGrid, function: Function, **_: Any) -> Steps:
        """Returns what a lookup table in the file holds: the true results, rounded to codes."""
        return tf.math.rint(true_results(x, y, function))
