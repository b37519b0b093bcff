"""Finding the chains of nodes that ONNX Runtime has one operator for.

One token is so little work that the time for each node counts. A chain that is not found here
stays as it is, and only runs more slowly.
"""

from typing import Any

import numpy as np

from keras_qdq._graph import Builder, Node, Value, rule


def _operands(x: Value | None, op: str) -> tuple[Any, ...]:
    """Returns the inputs of `x` if it is that op, and else two Nones."""
    return x.node.inputs if x and x.op == op and "clamp" not in x.node.attrs else (None, None)


def _number(x: Value | None) -> float | None:
    return float(x.data.item()) if x and x.data is not None and x.data.size == 1 else None


def _is_mean_square(mean: Value | None, x: Value) -> bool:
    if not mean or mean.op != "mean" or mean.node.attrs["axes"] != (x.rank - 1,):
        return False
    (squares,) = mean.node.inputs
    base, exponent = _operands(squares, "power")
    is_power = base == x and _number(exponent) == 2
    return is_power or _operands(squares, "square") == (x,) or _operands(squares, "multiply") == (x, x)


@rule("multiply")
def find_rms_norm(b: Builder, node: Node) -> Value | None:
    """`x * rsqrt(mean(x**2) + epsilon)`"""
    x, factor = node.inputs
    mean, epsilon = _operands(_operands(factor, "rsqrt")[0], "add")
    if _number(epsilon) is None or not _is_mean_square(mean, x):
        return None
    return b.rms_norm(x, np.ones(x.shape[-1:]), epsilon=_number(epsilon))


@rule("multiply")
def gain_into_rms_norm(b: Builder, node: Node) -> Value | None:
    y, gain = node.inputs
    is_per_channel = gain.data is not None and gain.shape == y.shape[-1:]
    if y.op != "rms_norm" or not is_per_channel or np.any(y.node.inputs[1].data != 1):
        return None
    return b.redo(y.node, y.node.inputs[0], gain)


@rule("add")
def find_rotary_embedding(b: Builder, node: Node) -> Value | None:
    """`x * cos + concatenate(-x2, x1) * sin`, where both halves of `x` turn by the same angles."""
    (x, cos), (turned, sin) = (_operands(term, "multiply") for term in node.inputs)
    if x is None or turned is None or x.rank != 4 or not _is_turned(turned, x):
        return None
    (cosines, positions), (sines, same) = _rows_of_table(cos), _rows_of_table(sin)
    if cosines is None or sines is None or positions != same or cosines.shape[1] != x.shape[-1]:
        return None
    halves = [np.split(table, 2, axis=1) for table in (cosines, sines)]
    if not all(np.array_equal(*pair) for pair in halves):
        return None
    return b.rotary(x, positions, *(first for first, _ in halves))


def _is_turned(y: Value, x: Value) -> bool:
    joined = y.node.inputs[0] if y.op == "reshape" and y.shape == x.shape else y
    is_joined = joined.op in ("stack", "concatenate") and joined.node.attrs["axis"] == 3
    if not is_joined or len(joined.node.inputs) != 2:
        return False
    negated, first = joined.node.inputs
    if _operands(first, "split") != (x,) or first.node.attrs["axis"] != 3:
        return False
    return first.node.outputs == [first, _operands(negated, "negative")[0]]


def _rows_of_table(y: Value) -> tuple[Any, Any]:
    """Returns the table, with one row for each position, and the positions that `y` looks up."""
    table, positions = _operands(y, "gather")
    is_one_row = y.shape[1:-1] == (1, 1)
    if table is None or table.data is None or table.grid or positions.op != "input" or not is_one_row:
        return None, None
    return table.data.reshape(len(table.data), -1), positions
