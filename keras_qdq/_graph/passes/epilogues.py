"""Merges the padding before an op, and the bias and the ReLU after it, into that op."""

import numpy as np

from keras_qdq._graph import OPS, Builder, Kind, Node, Value, constant, rule, shapes


@rule("conv", "depthwise")
def merge_padding(b: Builder, node: Node) -> Value | None:
    x, own = node.inputs[0], node.attrs["padding"]
    if x.op != "pad" or own == "same" or "dynamic" in node.attrs:
        return None
    source, widths, fill = x.node.inputs
    if widths.data is None or not fill.is_zero or widths.data[[0, -1]].any():
        return None
    padding = tuple(map(tuple, (widths.data[1:-1] + own).tolist()))
    return b.redo(node, source, *node.inputs[1:], padding=padding)


@rule("einsum")
def constant_matrix_as_kernel(b: Builder, node: Node) -> Value | None:
    """Replaces an einsum with a constant matrix by a dense op.

    Runtimes prepare the weights of a dense op once, but the operands of an einsum on every run.
    """
    x, matrix = node.inputs
    stored = matrix.node.inputs[0] if matrix.op == "dequantize" else matrix
    if node.grid or stored.data is None or matrix.rank != 2 or x.rank < 2 or stored.is_grouped:
        return None
    first, second, result = shapes.einsum_labels(node.attrs["equation"], [x.rank, 2])
    if first[:-1] != result[:-1] or set(second) != {first[-1], result[-1]}:
        return None
    kernel = b.rearranged(b.transpose(stored, axes=(1, 0))) if second[0] == first[-1] else stored
    bias = constant(np.zeros(len(kernel.data), np.float32), role="bias")
    return b.dense(x, b.floats(kernel), bias)


@rule("add")
def merge_bias(b: Builder, node: Node) -> Value | None:
    x, bias = node.inputs
    if not (_is_mergeable(b, x) and OPS[x.op].kind is Kind.LINEAR and x.node.inputs[2].is_zero):
        return None
    if bias.data is None or bias.shape != (*[1] * (min(bias.rank, x.rank) - 1), x.shape[-1]):
        return None
    bias = constant(bias.data.ravel(), role="bias")
    return b.redo(x.node, *x.node.inputs[:2], bias, clamp=node.attrs.get("clamp"))


@rule("clamp")
def merge_clamp(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    takes_clamp = OPS[x.op].kind is Kind.LINEAR or x.op in ("add", "subtract", "multiply")
    return b.redo(x.node, **node.attrs) if takes_clamp and _is_mergeable(b, x) else None


def _is_mergeable(b: Builder, x: Value) -> bool:
    """Returns whether `x` is a float result of the same layer, which nothing else reads."""
    is_float = x.dtype == "float32" and "clamp" not in x.node.attrs
    return is_float and b.is_read_once(x) and x.node.origin.layer == b.origin.layer
