"""The integer sums of a product of two activations."""

import math
from collections.abc import Sequence

import tensorflow as tf

from keras_qdq._catalog.views import dimensions
from keras_qdq._graph.shapes import einsum_labels
from keras_qdq._targets.kernels import LiveGrid
from keras_qdq.ops import _library, _products
from keras_qdq.ops._products import Coding


def rows_to_multiply(equation: str, a: tf.Tensor, b: tf.Tensor) -> list[tf.Tensor] | None:
    """Returns two tensors of one shape, if the einsum is just their row-by-row dot product."""
    if equation != "...i,...ji->...j" or b.shape[-2] != 1:
        return None
    return [a, tf.squeeze(b, -2)]


def einsum_sums(equation: str, tensors: Sequence[tf.Tensor], codings: list[Coding]) -> tf.Tensor:
    """Computes the einsum of two tensors on their integers minus their zero points."""
    if not _library.cpu_ops(tensors[0]):
        pairs = zip(tensors, codings, strict=True)
        return tf.einsum(equation, *(LiveGrid.of(*coding).read(x).steps for x, coding in pairs))
    first, second, result = einsum_labels(equation, [len(x.shape) for x in tensors])
    summed = [label for label in first if label not in result]
    rows = [label for label in first if label not in second][-1:]
    columns = [label for label in second if label not in first][-1:]
    # Any other label that only one side has is an axis along which the other side broadcasts.
    batch = [label for label in result if label not in rows + columns]
    left = _arranged(tensors[0], first, [*([label] for label in batch), rows, summed])
    right = _arranged(tensors[1], second, [*([label] for label in batch), summed, columns])
    sums = _products.product(
        left, codings[0], _products.pack(right, codings[1]), codings[1].element
    )
    if missing := [axis for axis, own in ((-2, rows), (-1, columns)) if not own]:
        sums = tf.squeeze(sums, missing)
    return _arranged(sums, "".join(batch + rows + columns), [[label] for label in result])


def _arranged(x: tf.Tensor, labels: str, groups: list[list[str]]) -> tf.Tensor:
    """Gives `x` one axis for each group of labels. A label that `x` lacks has a size of 1."""
    axes = [[labels.index(label) for label in group if label in labels] for group in groups]
    order = [axis for group in axes for axis in group]
    y = x if order == sorted(order) else tf.transpose(x, order)
    if all(len(group) == 1 for group in axes):
        return y
    sizes = dimensions(x)
    return tf.reshape(y, [math.prod(sizes[axis] for axis in group) for group in axes])
