"""The two builders that an integer recipe runs on: one records it for a file, and one executes it.

An integer recipe says which of a runtime's ops make up one integer op, where that choice changes
the codes. `predict` and the file follow the same recipe, so they can't drift apart. A recipe is a
function `recipe(b, *operands, grid, **attributes)` that returns the result, or None to keep the op
as it is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import Builder, Value, constant
from keras_qdq._targets import floats
from keras_qdq._targets.floats import as_float64, product_ratio, ratio, ratio32, round_to_float32
from keras_qdq._targets.kernels import LiveGrid, Operand
from keras_qdq.ops._instructions import clip, entries_at

Recipe: TypeAlias = Callable[..., Any]


class Recorder(Builder):
    """Adds the ops of an integer recipe to a graph."""

    def grid(self, element: IntType, scale: Any, zero_point: Any = 0) -> Grid:
        return Grid.of(Format(element), scale, zero_point)

    def constant(self, values: Any, grid: Grid | None = None, dtype: Any = None) -> Value:
        return constant(np.asarray(values, dtype), grid)

    def where(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Chooses between two forms by a condition on scales, which change in training."""
        return if_true() if condition else if_false()

    def steps(self, x: Value) -> Value:
        """Returns `codes - zero_point`, as whole numbers in float32."""
        if x.data is not None:
            return constant(np.float32(x.data - x.grid.zero_point))
        if x.op in ("reshape", "transpose"):  # Then two views of one tensor share the work.
            source, *sizes = x.node.inputs
            return self.redo(x.node, self.steps(source), *sizes, grid=None, dtype="float32")
        return self.round(self.multiply(self.dequantize(x), ratio32(1, x.grid.scale)))

    def from_steps(self, steps: Value, grid: Grid) -> Value:
        """Returns the codes for floats in units of the scale of `grid`. Ties round to even."""
        return self.quantize(self.multiply(self.round(steps), grid.scale), grid=grid)

    def count(self, x: Value, axes: tuple[int, ...]) -> Value:
        """Returns how many values lie along these axes, in float32."""
        sizes = [self.sizes(x)[axis] for axis in axes]
        return self.cast(functools.reduce(self.multiply, sizes, 1), dtype="float32")


class Plain(NamedTuple):
    """A tensor with no grid while a model runs. It is held in float64, whatever its dtype."""

    values: tf.Tensor
    dtype: str = "float32"


def _gather(x: tf.Tensor, ids: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(x, tf.cast(ids, tf.int32), axis=axis) if axis else entries_at(x, ids)


_PLAIN_OPS: dict[str, Callable[..., tf.Tensor]] = {
    "add": lambda a, b, **_: a + b,
    "subtract": lambda a, b, **_: a - b,
    "multiply": lambda a, b, **_: a * b,
    "divide": ratio,
    "round": tf.math.rint,
    "floor": tf.floor,
    "sign": tf.sign,
    "minimum": lambda a, b: tf.minimum(a, b),
    "maximum": lambda a, b: tf.maximum(a, b),
    "range": lambda *bounds: tf.range(*map(as_float64, bounds)),
    "reshape": tf.reshape,
    "cast": lambda x: x,  # Recipes cast only whole numbers.
    "barrier": lambda x: x,
    "sum": lambda x, axes, keepdims: tf.reduce_sum(x, axes, keepdims),
    "reduce_max": lambda x, axes, keepdims: tf.reduce_max(x, axes, keepdims),
    "gather": _gather,
    "einsum": lambda a, b, **_: a * b,
    "average_pool": floats.window_means,
    "resize_bilinear": lambda x, **attrs: floats.resize(x, floats.half_pixel_centres, **attrs),
}


class Executor:
    """Runs an integer recipe in a target's arithmetic. It has the same methods as `Recorder`."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self.op, name)

    def run(self, name: str, /, *inputs: Any, **attrs: Any) -> Operand:
        """Computes an integer op as the file will, by the target's recipe if it has one."""
        recipe = self.target.recipes.get(name)
        return (recipe and recipe(self, *inputs, **attrs)) or self.op(name, *inputs, **attrs)

    def op(self, name: str, /, *inputs: Any, grid: Any = None, **attrs: Any) -> Any:
        if grid is not None and isinstance(inputs[0], Operand):
            operands = [x.saturated() if isinstance(x, Operand) else x for x in inputs]
            clamp = attrs.pop("clamp", None)
            steps = getattr(self.target.kernels, name)(*operands, grid, **attrs)
            return Operand(clip(steps, *grid.limits(clamp)) if clamp else steps, grid, True)
        if name == "quantize":
            return Operand(tf.math.rint(ratio32(inputs[0].values, grid.scale)), grid, True)
        if name == "as_codes":
            return Operand(inputs[0].values - grid.zero_point, grid)
        if isinstance(inputs[0], Operand):  # A cast reads codes as plain integers.
            return Plain(inputs[0].saturated().codes(), attrs["dtype"])
        dtype = attrs.pop("dtype", None) or next(x.dtype for x in inputs if isinstance(x, Plain))
        y = _PLAIN_OPS[name](*(x.values if isinstance(x, Plain) else x for x in inputs), **attrs)
        if name == "divide" and dtype != "float32":
            y = tf.sign(y) * tf.floor(tf.abs(y))
        return Plain(round_to_float32(y) if dtype == "float32" else y, dtype)

    grid = staticmethod(LiveGrid.of)

    def constant(self, values: Any, grid: LiveGrid | None = None, dtype: Any = None) -> Any:
        values = as_float64(values)
        return Operand(values - grid.zero_point, grid) if grid else Plain(values, dtype)

    def where(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        first, second = if_true(), if_false()
        return first._replace(steps=tf.where(condition, first.steps, second.steps))

    def dequantize(self, x: Operand) -> Plain:
        return Plain(x.saturated().real())

    def steps(self, x: Operand) -> Plain:
        return Plain(x.saturated().steps)

    def from_steps(self, steps: Plain, grid: LiveGrid) -> Operand:
        return Operand(tf.math.rint(steps.values), grid, overshoots=True)

    def count(self, x: Operand, axes: tuple[int, ...]) -> Plain:
        return Plain(round_to_float32(math.prod(tf.shape(x.steps)[axis] for axis in axes)))


def for_ops(recipe: Recipe, *ops: str) -> dict[str, Recipe]:
    """Makes a recipe for each op from a function that takes the name of the op first."""
    return {op: functools.partial(recipe, op) for op in ops}


def reduce_in_64_bits(op: str, b: Any, x: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    """Computes a sum or a mean over a free size in int64, since 32 bits could overflow."""
    if None not in [shapes[0][axis] for axis in attrs["axes"]]:
        return None
    factor = ratio32(x.grid.scale, grid.scale)
    factor = b.divide(factor, b.count(x, attrs["axes"])) if op == "mean" else factor
    return _scaled_sum(b, b.steps(x), factor, grid, attrs)


def squares_in_64_bits(op: str, b: Any, x: Any, *, grid: Any, shapes: Any, **attrs: Any) -> Any:
    steps = b.cast(b.steps(x), dtype="int32")
    factor = product_ratio(x.grid.scale, x.grid.scale, grid.scale)
    factor = b.divide(factor, b.count(x, attrs["axes"])) if op == "mean_of_squares" else factor
    return _scaled_sum(b, b.multiply(steps, steps), factor, grid, attrs)


def masked_mean_in_64_bits(
    b: Any, x: Any, valid: Any, *, grid: Any, shapes: Any, **attrs: Any
) -> Any:
    counts = b.maximum(b.sum(b.cast(valid, dtype="float32"), **attrs), 1.0)
    factor = b.divide(ratio32(x.grid.scale, grid.scale), counts)
    return _scaled_sum(b, b.steps(x), factor, grid, attrs)


def _scaled_sum(b: Any, whole_numbers: Any, factor: Any, grid: Any, attrs: Any) -> Any:
    sums = b.sum(b.cast(whole_numbers, dtype="int64"), **attrs)
    return b.from_steps(b.multiply(b.cast(sums, dtype="float32"), factor), grid)


LONG_SQUARES = for_ops(squares_in_64_bits, "mean_of_squares", "sum_of_squares")
