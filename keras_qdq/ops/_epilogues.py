"""Merges the arithmetic before a quantizer, as in a layer norm or attention, into its native op.

The op that is replaced stays in the graph with no reader, so it never runs.
"""

import tensorflow as tf

from keras_qdq.ops import _library
from keras_qdq.ops._types import Affine

_SHORTEST_ROW = 32  # The native kernel has a set-up cost for each row.


def as_epilogue(y: tf.Tensor) -> tuple[tf.Tensor, Affine | None]:
    """Returns `(x, affine)` such that `y` is `affine` applied to `x`, or else `(y, None)`.

    It recognizes a sum, a difference or a product with a scalar, or with one number for each row.
    """
    if not tf.is_symbolic_tensor(y) or y.op.type not in ("AddV2", "Sub", "Mul"):
        return y, None
    kind, (x, number) = y.op.type, y.op.inputs
    if y.dtype != tf.float32 or not _library.cpu_ops(y):
        return y, None
    if kind != "Sub" and _is_narrow(x):
        x, number = number, x
    width = y.shape[-1] if y.shape.rank and y.shape.rank > 1 else None
    if not (_is_narrow(number) and (width or 0) >= _SHORTEST_ROW):
        return y, None
    if number.shape.rank:  # Where a size is unknown, either operand may be the one to broadcast.
        shape = tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(number))
        x = tf.ensure_shape(tf.broadcast_to(x, shape), y.shape)
        number = tf.broadcast_to(number, tf.concat([shape[:-1], [1]], 0))
        number = tf.ensure_shape(number, [*y.shape[:-1], 1])
    if kind == "Mul":
        return x, Affine(-tf.zeros_like(number), number)  # Adding -0 changes no bit.
    return x, Affine(-number if kind == "Sub" else number)


def _is_narrow(x: tf.Tensor) -> bool:
    return x.shape.rank is not None and x.shape[-1:].num_elements() == 1
