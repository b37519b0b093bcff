"""Merging each `quantize` into the op whose result it rounds."""

import dataclasses

from keras_qdq._formats import Grid
from keras_qdq._graph import OPS, Builder, Kind, Node, Value, constant, rule
from keras_qdq._graph.passes.integer_moves import codes_behind

_TAKE_A_CLAMP = ("add", "subtract", "multiply")
_FLOAT_FUNCTIONS = ("sigmoid", "tanh", "gelu", "hard_silu", "leaky_relu", "elu")
"""Their integer kernels are reached only through a `function` node, which knows their limits."""


@rule("quantize")
def round_early(b: Builder, node: Node) -> Value | None:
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
    """Returns whether `x` picks from values that are there already, with no kernel behind it."""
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


RULES = (round_early,)
