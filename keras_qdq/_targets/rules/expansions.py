"""Ops that some targets lack, written with other ops or as tables."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_qdq._graph import Builder, Node, Value, constant, rule, shapes
from keras_qdq._targets.kernels import LiveGrid, true_results

_MOST_BATCH_AXES = 3


def _gelu(b: Builder, x: Value, approximate: bool = False) -> Value:
    """Writes GELU in one of the two forms that ONNX Runtime fuses into a single kernel."""
    if approximate:
        cubic = b.add(x, b.multiply(b.power(x, 3.0), 0.044715))
        gate = b.tanh(b.multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = b.erf(b.divide(x, math.sqrt(2)))
    return b.multiply(b.multiply(x, 0.5), b.add(gate, 1.0))


def _selu(b: Builder, x: Value) -> Value:
    below = b.multiply(b.elu(b.minimum(x, 0.0)), 1.6732632423543772)
    return b.multiply(b.add(b.maximum(x, 0.0), below), 1.0507009873554805)


def _softplus(b: Builder, x: Value) -> Value:
    return b.add(b.maximum(x, 0.0), b.log(b.add(b.exp(b.negative(b.abs(x))), 1.0)))


def _floor_divide(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype == "float32":
        return b.floor(b.divide(x, y))
    return b.divide(b.subtract(x, b.modulo(x, y)), y)


def _modulo(b: Builder, x: Value, y: Value) -> Value | None:
    """Writes an int32 modulo. Integer division rounds toward zero, so the sign is corrected."""
    if x.dtype != "int32":
        return None
    rest = b.subtract(x, b.multiply(b.divide(x, y), y))
    sign = b.subtract(1, b.multiply(b.cast(b.less(y, 0), dtype="int32"), 2))
    is_wrong = b.less(b.multiply(rest, sign), 0)
    return b.add(rest, b.multiply(b.cast(is_wrong, dtype="int32"), y))


def _power(b: Builder, x: Value, exponent: Value) -> Value | None:
    forms = {0.5: b.sqrt, 2: b.square, 3: lambda x: b.multiply(b.square(x), x)}
    form = None if exponent.data is None or exponent.rank else forms.get(exponent.data.item())
    return form(x) if form else None


_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "power": _power,
    "selu": _selu,
    "softplus": _softplus,
    "softsign": lambda b, x: b.divide(x, b.add(b.abs(x), 1.0)),
    "floor_divide": _floor_divide,
    "modulo": _modulo,
    "square": lambda b, x: b.multiply(x, x),
    "squared_difference": lambda b, x, y: b.square(b.subtract(x, y)),
    "rsqrt": lambda b, x: b.divide(1.0, b.sqrt(x)),
    "not_equal": lambda b, x, y: b.logical_not(b.equal(x, y)),
    "any": lambda b, x, **attrs: b.logical_not(b.all(b.logical_not(x), **attrs)),
}


@rule(*_EXPANSIONS)
def expand_missing_op(b: Builder, node: Node) -> Value | None:
    is_missing = not node.grid and b.target.lacks(node)
    return _EXPANSIONS[node.op](b, *node.inputs, **node.attrs) if is_missing else None


@rule("einsum")
def einsum_as_matmul(b: Builder, node: Node) -> Value:
    """Writes an einsum as a matrix product, between transposes and reshapes.

    Each label must occur once in each of at least two of the operands and the result.
    """
    x, y = node.inputs
    first, second, result = shapes.einsum_labels(node.attrs["equation"], [x.rank, y.rank])
    batch = "".join(label for label in result if label in first and label in second)
    rows = "".join(label for label in result if label not in second)
    columns = "".join(label for label in result if label not in first)
    summed = "".join(label for label in first if label not in result)
    sizes = dict(zip(second + first, b.sizes(y) + b.sizes(x), strict=True))
    is_alike = all(x.shape[first.index(a)] == y.shape[second.index(a)] for a in batch)
    is_merged = is_alike and (len(batch) > _MOST_BATCH_AXES or (len(batch) > 1 and not rows))
    leading = [batch] if is_merged else list(batch)

    def as_matrices(operand: Value, labels: str, *groups: str) -> Value:
        """Gives each group of labels one axis."""
        order = "".join(groups)
        operand = b.transpose(operand, axes=tuple(map(labels.index, order)))
        if all(len(group) == 1 for group in groups):
            return operand
        own: dict[str, Any] = dict(zip(order, b.sizes(operand), strict=True))
        merged = [functools.reduce(b.multiply, map(own.get, group), 1) for group in groups]
        return b.reshape(operand, b.vector(*merged))

    left = as_matrices(x, first, *leading, rows, summed)
    product = b.matmul(left, as_matrices(y, second, *leading, summed, columns), grid=node.grid)
    if is_merged or len(rows) != 1 or len(columns) != 1:
        heads = [sizes[a] for a in batch] if is_merged else b.sizes(product)[:-2]
        product = b.reshape(product, b.vector(*heads, *(sizes[a] for a in rows + columns)))
    return b.transpose(product, axes=tuple(map((batch + rows + columns).index, result)))


def unrounded_table(node: Node) -> np.ndarray:
    """Returns the function's result for each input code, in units of the output's scale."""
    x, y = node.inputs[0].grid, node.output.grid
    if x.is_blank or y.is_blank:
        return np.zeros(2**16 if x.is_wide else 2**8)
    points = LiveGrid.like(x).points()
    return np.asarray(true_results(points, LiveGrid.like(y), node.attrs["function"]))


def table_entries(node: Node) -> Value:
    """Returns the codes of a function's table, computed as `predict` computes them."""
    grid, limits = node.output.grid, np.iinfo(node.output.dtype)
    codes = np.clip(np.rint(unrounded_table(node)) + grid.zero_point, limits.min, limits.max)
    return constant(codes, grid, role="table")
