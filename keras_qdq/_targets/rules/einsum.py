"""Writing an einsum as a matrix product, between transposes and reshapes."""

import functools
from typing import Any

from keras_qdq._graph import Builder, Node, Value, rule, shapes

_MOST_BATCH_AXES = 3


@rule("einsum")
def einsum_as_matmul(b: Builder, node: Node) -> Value:
    """Each label must occur once in each of at least two of the operands and the result."""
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
