"""Finding the chains of nodes that ONNX Runtime has one operator for.

One token is so little work that the time for each node counts. A chain that is not found here
stays as it is, and only runs more slowly.
"""

from typing import Any

import numpy as np

from keras_qdq._formats import Grid
from keras_qdq._graph import ELEMENTWISE, Builder, Node, Value, constant, rule

HEAD_SIZE_UNIT = 8
"""GroupQueryAttention takes heads whose size is a multiple of this; with rotation, of twice it."""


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
    return (
        is_power or _operands(squares, "square") == (x,) or _operands(squares, "multiply") == (x, x)
    )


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
    if not all(np.array_equal(first, second) for first, second in halves):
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
    if (
        table is None
        or table.data is None
        or table.grid
        or positions.op != "input"
        or not is_one_row
    ):
        return None, None
    return table.data.reshape(len(table.data), -1), positions


@rule("attention")
def pad_heads(b: Builder, node: Node) -> Value | None:
    """Zeros at the end of each head change no score."""
    form = node.attrs["form"]
    if not (missing := -form.head_size % HEAD_SIZE_UNIT):
        return None
    size = form.head_size + missing

    def padded(x: Value) -> Value:
        heads = (x.shape[1] or 0) // form.head_size
        wider = b.pad(b.reshape(x, [-1, form.head_size]), [(0, 0), (0, missing)], 0)
        return b.reshape(wider, [-1, heads * size])

    y = b.redo(node, *map(padded, node.inputs), form=form._replace(head_size=size))
    y = b.index(b.reshape(y, [-1, size]), 1, np.s_[: form.head_size])
    return b.reshape(y, [-1, node.output.shape[1]])


@rule("attention")
def rotation_into_attention(b: Builder, node: Node) -> Value | None:
    """The tables of cosines and sines become its last two inputs."""
    if len(node.inputs) != 3 or node.attrs["form"].head_size % (2 * HEAD_SIZE_UNIT):
        return None
    query, key = (_before_reshapes(x).node for x in node.inputs[:2])
    if not query.op == key.op == "rotary" or query.inputs[1] != key.inputs[1]:
        return None
    tables = zip(query.inputs[2:], key.inputs[2:], strict=True)
    if not all(np.array_equal(first.data, second.data) for first, second in tables):
        return None
    pairs = zip((query, key), node.inputs, strict=False)
    operands = (b.reshape(own.inputs[0], [-1, x.shape[1]]) for own, x in pairs)
    return b.redo(node, *operands, node.inputs[2], *query.inputs[2:], rotates=True)


@rule("attention")
def merge_projections(b: Builder, node: Node) -> Value | None:
    """One product makes query, key and value, and the operator takes them as one tensor."""
    layers = [_before_reshapes(x).node for x in node.inputs[:3]]
    if any(own.op != "dense" or "dynamic" not in own.attrs for own in layers):
        return None
    inputs, kernels, biases = zip(*(own.inputs for own in layers), strict=True)
    kinds = [
        (own.attrs, k.grid.format, k.packed_bits) for own, k in zip(layers, kernels, strict=True)
    ]
    grid = kernels[0].grid
    if len(set(inputs)) > 1 or kinds.count(kinds[0]) < 3 or not grid.format.per_channel:
        return None
    parts = [(kernel.data, kernel.grid.scale, kernel.grid.zero_point) for kernel in kernels]
    codes, *parameters = map(np.concatenate, zip(*parts, strict=True))
    options = {"role": "kernel", "packed_bits": kernels[0].packed_bits}
    kernel = constant(codes, Grid.of(grid.format, *parameters), **options)
    y = b.redo(layers[0], inputs[0], kernel, b.concatenate(*biases, axis=0))
    return b.redo(node, b.reshape(y, [-1, len(codes)]), *node.inputs[3:])


def _before_reshapes(x: Value) -> Value:
    while x.op == "reshape":
        x = x.node.inputs[0]
    return x


@rule(*ELEMENTWISE, "rms_norm")
def _delay_reshape(b: Builder, node: Node) -> Value | None:
    """Computes on matrices, so that the reshapes between two dense layers cancel."""
    shape, variable = node.output.shape, [x for x in node.inputs if x.data is None]
    if shape[:-1] != (None, 1) or any(x.shape != shape for x in variable):
        return None
    if any(x.rank > 1 for x in node.inputs if x not in variable):
        return None
    rows = (b.reshape(x, [-1, shape[-1]]) if x in variable else x for x in node.inputs)
    return b.reshape(b.redo(node, *rows), [-1, *shape[1:]])


LATE_RULES = (_delay_reshape,)
"""These follow the target's own rules, which put the reshapes around each dense layer."""
