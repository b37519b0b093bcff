"""Faster matrix products for dense layers that train in a graph on a CPU.

If both operands have been rounded to 8 bits, the forward pass multiplies bytes, which is at least
twice as fast. In a loop, the small products of the forward and the backward pass bypass
TensorFlow's thread pool.
"""

import keras
import tensorflow as tf

from keras_qdq._internals import tf_api
from keras_qdq.ops import _library
from keras_qdq.ops._tables import quantizer_of

_MOST_WEIGHTS_OF_A_SMALL_PRODUCT = 2**18
# With smaller sizes, converting the operands to bytes costs more than it saves.
_FEWEST_TERMS, _FEWEST_COLUMNS = 256, 128


def training_matmul(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Returns `x @ kernel`, with derivatives of any order."""
    is_plain = tf.is_symbolic_tensor(x) and x.dtype == tf.float32 and x.shape.rank
    if not (native := is_plain and _library.cpu_ops(x)):
        return keras.ops.matmul(x, kernel)
    (terms, columns), left, right = kernel.shape, quantizer_of(x), _kernel_quantizer(kernel)
    if tf_api.is_loop_body(x.graph):
        if x.shape.rank == 2 and terms * columns <= _MOST_WEIGHTS_OF_A_SMALL_PRODUCT:
            return native.keras_qdq_mat_mul(x, kernel, [])
    elif terms >= _FEWEST_TERMS and columns >= _FEWEST_COLUMNS and left and right:
        lowest = [op.get_attr("quant_min") for op in (left, right)]
        highest = [op.get_attr("quant_max") for op in (left, right)]
        if min(lowest) >= -128 and max(highest) <= 127 and not left.get_attr("axis"):
            return native.keras_qdq_mat_mul(x, kernel, [*left.outputs[2:], *right.outputs[2:]])
    return keras.ops.matmul(x, kernel)


def _kernel_quantizer(kernel: tf.Tensor) -> tf.Operation | None:
    """Returns the op that has rounded `kernel`, if all of its columns have one zero point."""
    if (op := quantizer_of(kernel)) is None or not op.get_attr("axis"):
        return op
    source = kernel.op.inputs[0] if kernel.op.type == "Reshape" else kernel  # A 1x1 kernel.
    has_columns = source.op is op and source.shape[-1] == kernel.shape[-1]
    return op if has_columns and op.get_attr("axis") == [-1] and op.get_attr("symmetric") else None
