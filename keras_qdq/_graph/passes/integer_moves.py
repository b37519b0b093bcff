"""Delaying each `dequantize` for as long as the nodes behind it only move or select values."""

from typing import Any

from keras_qdq._formats import SMALL_INTEGERS, Format, Grid
from keras_qdq._graph import OPS, Builder, Kind, Node, Value, ops_of, rule


def codes_behind(x: Value) -> Value | None:
    """Returns the codes that `x` was dequantized from, if they have one scale."""
    is_dequantized = x.op == "dequantize" and not x.node.inputs[0].grid.scale.ndim
    return x.node.inputs[0] if is_dequantized else None


@rule("cast")
def keep_small_integers(b: Builder, node: Node) -> Value | None:
    """Pixels and samples that are cast to float are codes already, with a scale of 1."""
    (x,) = node.inputs
    if x.dtype not in SMALL_INTEGERS or node.output.dtype != "float32":
        return None
    return b.dequantize(b.as_codes(x, grid=Grid.of(Format(SMALL_INTEGERS[x.dtype]), 1.0)))


@rule("gather")
def look_up_rows(b: Builder, node: Node) -> Value | None:
    """Of a table with a scale for each row, only the rows in use have to become floats."""
    table, ids = node.inputs
    if table.op != "dequantize" or node.attrs["axis"]:
        return None
    fmt = (codes := table.node.inputs[0]).grid.format
    is_folded = fmt.axis is None and not node.origin.may_be_integer and codes.data is not None
    is_by_rows = fmt.axis == 0 and not fmt.group_size
    return b.float_rows(codes, ids, **node.attrs) if is_folded or is_by_rows else None


@rule(*ops_of(Kind.MOVE, Kind.SELECTION))
def move_codes(b: Builder, node: Node) -> list[Value] | None:
    """The operands must all be on one grid, or be zeros, which every grid has."""
    data = OPS[node.op].data
    sources: list[Any] = [codes_behind(x) for x in node.inputs[data] if not x.is_zero]
    if not (sources and all(sources) and all(x.grid.equals(sources[0].grid) for x in sources)):
        return None
    grid = sources[0].grid
    if not node.origin.may_be_integer and all(x.data is not None for x in sources):
        return None  # A float layer's weights become floats once, as the file loads.
    if node.attrs.get("clamp") == (0, 6) and not grid.lies_within((0, 6)):
        return None  # The ceiling may fall between two codes.
    inputs = list(node.inputs)
    inputs[data] = [codes_behind(x) or b.quantize(x, grid=grid) for x in inputs[data]]
    results = b.node(node.op, inputs, [type.on(grid) for type in node.types], node.attrs)
    return list(map(b.dequantize, results))


@rule(*ops_of(Kind.INSPECTION))
def inspect_codes(b: Builder, node: Node) -> list[Value] | None:
    inputs = [codes_behind(x) or x for x in node.inputs]
    return None if inputs == list(node.inputs) else b.node(node.op, inputs, node.types, node.attrs)


@rule("quantize")
def keep_codes(b: Builder, node: Node) -> Value | None:
    """Rounding changes nothing about values that are on the grid already."""
    codes = codes_behind(node.inputs[0])
    return codes if codes and codes.grid.equals(node.grid) else None


RULES = keep_small_integers, look_up_rows, move_codes, inspect_codes, keep_codes
