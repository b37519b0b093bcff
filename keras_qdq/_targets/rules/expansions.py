"""Ops that some targets lack, written with others. Each rule applies only where it is needed."""

import math
from collections.abc import Callable
from typing import Any

from keras_qdq._graph import Builder, Node, Value, rule


def _gelu(b: Builder, x: Value, approximate: bool = False) -> Value:
    """ONNX Runtime recognizes these two forms, and fuses each into one kernel."""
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


_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "selu": _selu,
    "softplus": _softplus,
    "softsign": lambda b, x: b.divide(x, b.add(b.abs(x), 1.0)),
    "floor_divide": _floor_divide,
    "square": lambda b, x: b.multiply(x, x),
    "squared_difference": lambda b, x, y: b.square(b.subtract(x, y)),
    "rsqrt": lambda b, x: b.divide(1.0, b.sqrt(x)),
    "not_equal": lambda b, x, y: b.logical_not(b.equal(x, y)),
    "any": lambda b, x, **attrs: b.logical_not(b.all(b.logical_not(x), **attrs)),
}


@rule(*_EXPANSIONS)
def expand_missing_op(b: Builder, node: Node) -> Value | None:
    is_missing = not node.grid and not b.target.has(node.op)
    return _EXPANSIONS[node.op](b, *node.inputs, **node.attrs) if is_missing else None
