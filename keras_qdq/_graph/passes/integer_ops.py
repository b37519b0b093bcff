"""Finds the ops that can run on integer codes, in two passes.

The public rules move each `dequantize` past the following nodes that only move or select values.
Then `KERNEL_RULES` merge each `quantize` into the op whose result it rounds.
"""

import dataclasses
from typing import Any

from keras_qdq._formats import SMALL_INTEGERS, Format, Grid
from keras_qdq._graph import OPS, Builder, Kind, Node, Value, constant, ops_of, rule

_TAKE_A_CLAMP = ("add", "subtract", "multiply")
_FLOAT_FUNCTIONS = ("sigmoid", "tanh", "gelu", "hard_silu", "leaky_relu", "elu")
"""These ops get integer kernels only through a `function` node, which knows the kernels' limits."""


def codes_behind(x: Value) -> Value | None:
    """Returns the codes that `x` was dequantized from, if they have one scale."""
    is_dequantized = x.op == "dequantize" and not x.node.inputs[0].grid.scale.ndim
    return x.node.inputs[0] if is_dequantized else None


@rule("cast")
def keep_small_integers(b: Builder, node: Node) -> Value | None:
    """Treats small integers that are cast to float, such as pixels, as codes with a scale of 1."""
    (x,) = node.inputs
    if x.dtype not in SMALL_INTEGERS or node.output.dtype != "float32":
        return None
    return b.dequantize(b.as_codes(x, grid=Grid.of(Format(SMALL_INTEGERS[x.dtype]), 1.0)))


@rule("gather")
def look_up_rows(b: Builder, node: Node) -> Value | None:
    """Gathers from a quantized table first, so that only the rows in use are dequantized."""
    table, ids = node.inputs
    if table.op != "dequantize" or node.attrs["axis"]:
        return None
    fmt = (codes := table.node.inputs[0]).grid.format
    is_folded = fmt.axis is None and not node.origin.may_be_integer and codes.data is not None
    is_by_rows = fmt.axis == 0 and not fmt.group_size
    return b.float_rows(codes, ids, **node.attrs) if is_folded or is_by_rows else None


@rule(*ops_of(Kind.MOVE, Kind.SELECTION))
def move_codes(b: Builder, node: Node) -> list[Value] | None:
    """Runs an op that moves or selects values on codes, and dequantizes its result instead.

    All operands must be on one grid, or be zeros, which every grid can represent.
    """
    data = OPS[node.op].data
    sources: list[Any] = [codes_behind(x) for x in node.inputs[data] if not _is_zeros(x)]
    if not (sources and all(sources) and all(x.grid.equals(sources[0].grid) for x in sources)):
        return None
    grid = sources[0].grid
    if not node.origin.may_be_integer and all(x.data is not None for x in sources):
        return None  # A float layer's weights become floats once, as the file loads.
    if node.attrs.get("clamp") == (0, 6) and not grid.lies_within((0, 6)):
        return None  # The ceiling may fall between two codes.
    inputs = list(node.inputs)
    inputs[data] = [codes_behind(x) or b.quantize(x, grid=grid) for x in inputs[data]]
    types = [type.on(grid) if type.dtype == "float32" else type for type in node.types]
    return list(map(b.floats, b.node(node.op, inputs, types, node.attrs)))


def _is_zeros(x: Value) -> bool:
    return (x.node.inputs[0] if x.op == "broadcast" else x).is_zero


@rule(*ops_of(Kind.INSPECTION))
def inspect_codes(b: Builder, node: Node) -> list[Value] | None:
    """Lets an op such as `arg_max` or a comparison read codes without dequantizing them.

    Codes can be compared only with 0, which every grid can represent.
    """
    codes, others = codes_behind(node.inputs[0]), node.inputs[1:]
    if codes and all(other.is_zero and not other.rank for other in others):
        return b.node(node.op, [codes, *others], node.types, node.attrs)
    return None


@rule("quantize")
def keep_codes(b: Builder, node: Node) -> Value | None:
    """Drops a `quantize` whose input is already on the same grid."""
    codes = codes_behind(node.inputs[0])
    return codes if codes and codes.grid.equals(node.grid) else None


@rule("quantize")
def _round_early(b: Builder, node: Node) -> Value | None:
    (x,), grid = node.inputs, node.output.grid
    if x.data is not None and not x.grid:
        return constant(grid.quantize(x.data).codes, grid)
    if codes := codes_behind(x):
        return codes if codes.grid.equals(grid) else b.quantize(codes, grid=grid)
    producer = x.node
    if x.grid or not (producer.origin.may_be_integer and b.is_read_once(x)) or producer.types[1:]:
        return None
    b = dataclasses.replace(b, origin=producer.origin)
    if producer.op == "clamp" and (y := _with_clamp(b, producer, grid)):
        return y
    if not OPS[producer.op].keeps_values:
        return _integer_kernel(b, producer, grid)
    if not b.target.has_integer_moves and _only_picks(x):
        return None
    # Rounding before values are moved or selected gives the same codes as rounding afterwards.
    inputs, data = list(producer.inputs), OPS[producer.op].data
    inputs[data] = [b.quantize(operand, grid=grid) for operand in inputs[data]]
    return b.node(producer.op, inputs, [x.type.on(grid)], producer.attrs)[0]


def _only_picks(x: Value) -> bool:
    """Returns whether `x` only selects from inputs, constants or dequantized tensors."""
    if x.op in ("slice", "concatenate", "maximum", "minimum", "clamp"):
        return all(map(_only_picks, x.node.inputs[OPS[x.op].data]))
    return x.op in ("input", "constant", "dequantize")


def _with_clamp(b: Builder, clamp: Node, grid: Grid) -> Value | None:
    (x,) = clamp.inputs
    if x.op not in _TAKE_A_CLAMP or not (b.is_read_once(x) and x.node.origin.may_be_integer):
        return None
    return _integer_kernel(b, dataclasses.replace(x.node, attrs=x.node.attrs | clamp.attrs), grid)


def _integer_kernel(b: Builder, node: Node, grid: Grid) -> Value | None:
    """Returns the result of `node` in integers, if all of its operands are codes."""
    op, inputs = OPS[node.op], list(node.inputs)
    operands = [codes for x in inputs[op.data] if (codes := codes_behind(x))]
    if len(operands) != len(inputs[op.data]) or node.op in _FLOAT_FUNCTIONS:
        return None
    inputs[op.data], type = operands, node.types[0]
    if op.kind is Kind.INTERPOLATION:
        (y,) = b.node(node.op, inputs, [type.on(operands[0].grid)], node.attrs)
        return y if y.grid.equals(grid) else b.quantize(y, grid=grid)
    is_one_width = all(x.grid.dtype == grid.dtype for x in operands)
    is_kernel = op.kind is Kind.KERNEL and (is_one_width or node.op in ("function", "softmax"))
    is_kernel |= op.kind is Kind.LINEAR and bool(inputs[1].grid) and not inputs[1].is_grouped
    return b.node(node.op, inputs, [type.on(grid)], node.attrs)[0] if is_kernel else None


KERNEL_RULES = (_round_early,)
