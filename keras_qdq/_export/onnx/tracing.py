"""The marked trace, where ONNX wants it otherwise than LiteRT."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._catalog.attention import softmax_axis
from keras_qdq._catalog.parts import Primitive
from keras_qdq._catalog.pooling import reduced_axes
from keras_qdq._catalog.registry import operation_name
from keras_qdq._catalog.views import View, dimensions, reshape_like
from keras_qdq._export import lowering
from keras_qdq._export.marking import Function, MarkingProbe
from keras_qdq._export.onnx.dynamic import has_dynamic_kernel
from keras_qdq._formats import IntType
from keras_qdq._targets.arithmetic.kernels import Kernel, wide
from keras_qdq._targets.arithmetic.mlas import TIE_NUDGE
from keras_qdq._targets.arithmetic.softmax import whole_exps
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._exact_operations import sums_free_size
from keras_qdq.layers._exactness import exact_kernels
from keras_qdq.layers._links import Source
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._probe import LinearStep, OperationStep, Pending
from keras_qdq.ops._bounds import scale_for, zero_point_for

_ON_WHOLE_NUMBERS = (
    Kernel.MEAN,
    Kernel.SUM,
    Kernel.AVERAGE,
    Kernel.BILINEAR,
    Kernel.MATMUL,
    Kernel.SOFTMAX,
)


class OnnxProbe(MarkingProbe):
    def lower(
        self, step: LinearStep, x: tf.Tensor, kernel: np.ndarray, multiply: lowering.Multiply
    ) -> tf.Tensor:
        view = step.view
        if view.product != "transposed" or view.layer.rank == 3 or exact_kernels(step):
            return super().lower(step, x, kernel, multiply)
        if view.layer.rank == 2:
            return _convolve_transposed(view, x, kernel, multiply)
        y = _convolve_transposed(view, tf.expand_dims(x, 1), kernel[None], multiply)
        return tf.squeeze(y, 1)

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        is_dense = step.view.product == "dense"
        if step.dynamic is not None and not has_dynamic_kernel(step):
            axes = [-1] if is_dense else list(range(1, len(x.shape)))
            rounded = functools.partial(_round_dynamically, element=step.dynamic.element, axes=axes)
            x = step.by_ranges(x, rounded) if step.dynamic.group_size else rounded(x)
        if len(x.shape) == 2 or not is_dense:
            return super().linear(step, x, training)
        # Only Gemm takes a bias, and it takes only matrices.
        y = super().linear(step, tf.reshape(x, [-1, x.shape[-1]]), training).x
        return Pending(reshape_like(y, x, [step.channels]))

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        """ONNX leaves kernels to the runtime, so the file holds the trained arithmetic itself."""
        args = self.on_one_grid(step, args)
        if exact_kernels(step) and (y := self._spelled_out(step, args, kwargs)) is not None:
            return y
        if step.weights and not all(rnn.unroll for rnn in layers_of(step.layer, keras.layers.LSTM)):
            # tf2onnx makes an LSTM operator of the loop, but only from plain constants.
            rounded = [tf.constant(self.namer.weight(*pair).dequantize()) for pair in step.slots()]
        else:
            rounded = [self.weight(q, slot, training) for q, slot in step.slots()]
        outputs, plan = step.run(args, kwargs, rounded, training), step.plan
        is_integer = plan.arithmetic is Arithmetic.INTEGER and not plan.is_opaque
        return outputs if is_integer or plan.row.is_inert else self.fence(outputs)

    def _spelled_out(self, step: OperationStep, args: Any, kwargs: Any) -> tf.Tensor | None:
        """The work for which ONNX Runtime has no integer kernel, or one of several.

        It is written on whole numbers, whose sums are the same in any order. See `MlasKernels`.
        """
        kernel, flat = step.link.kernel, keras.tree.flatten(args)
        if kernel is Kernel.FUNCTION:
            return self.mark(flat[0], Function(step))
        if sums_free_size(step):
            return self.reduce_in_64_bits(step, flat[0])
        if kernel is Kernel.BROADCAST_ADD:  # Two changes of sign keep it out of QLinearAdd.
            operands = [-self.fence(-flat[0]), *flat[1:]]
            return step.layer(*keras.tree.pack_sequence_as(args, operands), **kwargs)
        is_wide = step.outputs[0].num_bits > 8
        if kernel is Kernel.MATMUL and not is_wide:
            if isinstance(step.layer, Primitive):
                return step.layer.lowered(*args)
            if operation_name(step.layer) == "Matmul":
                return None
        if kernel not in _ON_WHOLE_NUMBERS and not (kernel is Kernel.MULTIPLY and is_wide):
            return None
        with tf.init_scope():
            y = Source(step.outputs[0]).grid()
            grids = {n: source.grid() for n, source in step.link.sources.items() if source}
            grids = dict.fromkeys(grids, y) if step.plan.row.inherits_range else grids
            scales = [np.float32(grid.scale) for grid in grids.values()]
            scale, zero_point = np.float32(y.scale), np.float32(y.zero_point)
        for n, own in zip(grids, scales, strict=True):
            flat[n] = tf.round(flat[n] * (1 / own))
        if kernel in (Kernel.MEAN, Kernel.SUM):
            return _reduce(step, flat[0], scales[0])
        if kernel is Kernel.SOFTMAX:
            return _softmax(step, flat[0], scales[0])
        if kernel is Kernel.MATMUL and is_wide:  # Only float64 has all of its sums.
            flat = [wide(x) if n in grids else x for n, x in enumerate(flat)]
            call = getattr(step.layer, "lowered", None) or step.layer.call
            steps = tf.cast(call(*keras.tree.pack_sequence_as(args, flat)), tf.float32)
        else:
            steps = step.layer(*keras.tree.pack_sequence_as(args, flat), **kwargs)
        if kernel in (Kernel.MATMUL, Kernel.MULTIPLY):
            steps = tf.round(steps)  # So that no optimizer moves the factor into an operand.
            return tf.round(steps * (scales[0] * scales[-1] / scale)) * scale
        return tf.round(steps + tf.sign(steps + zero_point) * TIE_NUDGE) * scale


def _reduce(step: OperationStep, steps: tf.Tensor, scale: np.float32) -> tf.Tensor:
    axes = reduced_axes(step.layer, len(steps.shape))
    sums = tf.reduce_sum(tf.cast(steps, tf.int32), axes, step.layer.keepdims)
    if step.link.kernel is Kernel.MEAN:
        scale = scale / tf.cast(math.prod(dimensions(steps)[axis] for axis in axes), tf.float32)
    return tf.cast(sums, tf.float32) * scale


def _softmax(step: OperationStep, steps: tf.Tensor, scale: np.float32) -> tf.Tensor:
    with tf.init_scope():
        axis, table = softmax_axis(step.layer), np.int64(whole_exps(wide(scale)))
    exps = tf.gather(table, tf.cast(tf.reduce_max(steps, axis, keepdims=True) - steps, tf.int32))
    return tf.cast(exps, tf.float32) / tf.cast(tf.reduce_sum(exps, axis, keepdims=True), tf.float32)


def _convolve_transposed(
    view: View, x: tf.Tensor, kernel: np.ndarray, multiply: lowering.Multiply
) -> tf.Tensor:
    """With explicit padding, which holds for inputs of any size. `x` is an image."""
    layer = view.layer
    missing = (1,) * (2 - layer.rank)
    strides, dilations = missing + layer.strides, missing + layer.dilation_rate
    taps = np.array(missing + layer.kernel_size)
    # The whole product is this much larger than the layer's output, whatever the input's size.
    excess = (taps - 1) * dilations + 1 - lowering.transposed_size(view, [1, 1])
    cropped, grown = np.maximum(excess, 0), np.maximum(-excess, 0)
    before = cropped // 2 if layer.padding == "same" else 0 * cropped
    batch, *sizes, _ = dimensions(x)
    paddings = [0, 0, *np.stack([before, cropped - before], 1).ravel().tolist(), 0, 0]

    def op(kernel: np.ndarray) -> tf.Tensor:
        return tf.raw_ops.Conv2DBackpropInput(
            input_sizes=[batch, *lowering.transposed_size(view, sizes), layer.filters],
            filter=kernel.swapaxes(-1, -2),
            out_backprop=x,
            strides=[1, *strides, 1],
            dilations=[1, *dilations, 1],
            padding="EXPLICIT",
            explicit_paddings=paddings,
        )

    return multiply(op, np.pad(kernel, [*((0, extra) for extra in grown), (0, 0), (0, 0)]))


def _round_dynamically(x: tf.Tensor, element: IntType, axes: list[int]) -> tf.Tensor:
    """Rounds to a range of its own along `axes`, as `ops.quantize` does for finite values."""
    low = tf.minimum(tf.reduce_min(x, axes, keepdims=True), 0.0)
    high = tf.maximum(tf.reduce_max(x, axes, keepdims=True), 0.0)
    scale = tf.maximum(scale_for(low, high, element), np.finfo(np.float32).tiny)
    zero_point = 0.0 if element.symmetric else tf.round(zero_point_for(low, scale, element))
    steps = tf.maximum(tf.round(x / scale), element.quant_min - zero_point)
    return tf.minimum(steps, element.quant_max - zero_point) * scale
