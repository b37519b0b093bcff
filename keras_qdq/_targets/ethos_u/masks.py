"""Masks for an NPU, which has no bool and no SELECT. A flag is a code of 0 or 1 instead."""

import numpy as np

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import Builder, Node, Value, constant, rule

_ON_FLAGS = {"all": "reduce_min", "any": "reduce_max"}
_ON_FLAGS |= {op: op for op in ("reshape", "expand_dims", "squeeze", "slice", "crop")}


@rule("select")
def select_by_products(b: Builder, node: Node) -> Value | None:
    """Computes `chosen * flag + other * (1 - flag)`, if the NPU can make the flag."""
    mask, *operands = node.inputs
    if not (node.grid and (flag := _flag(b, mask))):
        return None
    terms = []
    for x, factor in zip(operands, (flag, _negated(b, flag)), strict=True):
        factor = b.quantize(factor, grid=_unit(x)) if x.grid.is_wide else factor
        terms.append(b.multiply(x, factor, grid=node.grid))
    return b.add(*terms, grid=node.grid)


def _flag(b: Builder, mask: Value) -> Value | None:
    """Returns the flags for a mask that is an input, or that comes from a test for zero."""
    node = mask.node
    if node.op == "input":  # A bool has the same bytes as such a code.
        return b.as_codes(mask, grid=Grid.of(Format(IntType.of_width(8)), 1.0))
    if node.op == "not_equal" and node.inputs[0].grid and node.inputs[1].is_zero:
        return _is_nonzero(b, node.inputs[0])
    if node.op not in (*_ON_FLAGS, "logical_not") or not (flag := _flag(b, node.inputs[0])):
        return None
    if node.op == "logical_not":
        return _negated(b, flag)
    return b.op(_ON_FLAGS[node.op], flag, *node.inputs[1:], **node.attrs)


def _is_nonzero(b: Builder, x: Value) -> Value:
    """Squares `x`, counts the square in steps, and cuts it off at 1."""
    unit, scale = _unit(x), np.float64(x.grid.scale)
    square = b.multiply(x, x, grid=Grid.of(unit.format, scale**2))
    steps = b.multiply(square, constant([1], Grid.of(unit.format, 1 / scale**2)), grid=unit)
    return b.quantize(steps, grid=Grid.of(Format(IntType.of_width(8)), 1.0, 126))


def _negated(b: Builder, flag: Value) -> Value:
    return b.subtract(constant([1], _unit(flag)), flag, grid=flag.grid)


def _unit(like: Value) -> Grid:
    return Grid.of(Format(IntType.of_width(16 if like.grid.is_wide else 8)), 1.0)
