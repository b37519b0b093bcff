"""The marked trace, where ONNX wants it otherwise than LiteRT."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export import lowering
from keras_qdq._export.marking import MarkingProbe, Rounding
from keras_qdq._export.program import Program
from keras_qdq._schemes import stored_activations
from keras_qdq.layers import _linear, _table
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._folding import FoldedLinear
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops._arithmetic import divide
from keras_qdq.ops._layer_ops import IntType


class Weight(Rounding):
    """The marked tensor is a weight, and on its grid already."""


class OnnxProbe(MarkingProbe):
    def __init__(self, program: Program) -> None:
        super().__init__(program, "ONNX")
        self._is_in_loop = False

    @staticmethod
    def multiply(
        view: _linear.Linear, x: tf.Tensor, kernel: tf.Tensor, finish: lowering.Finish
    ) -> tf.Tensor:
        if not isinstance(view, _linear.ConvTranspose) or view.layer.rank == 3:
            return lowering.multiply(view, x, kernel, finish)
        if view.layer.rank == 2:
            return finish(_convolve_transposed(view, x, kernel))
        return tf.squeeze(finish(_convolve_transposed(view, tf.expand_dims(x, 1), kernel)), 1)

    def weight(self, quantizer: WeightQuantizer, weight: tf.Tensor) -> tf.Tensor:
        rounded, grid = self._grids.of_weight(quantizer)
        if self._is_in_loop:  # tf2onnx makes an LSTM operator of it, but only from plain constants.
            return rounded
        return self.mark(rounded, Weight(grid, quantizer.axis or 0))

    def linear(self, linear: FoldedLinear, x: tf.Tensor, site: int) -> tf.Tensor:
        is_dense = isinstance(linear.view, _linear.Dense)
        if (fmt := linear.dynamic_format()) is not None:
            x = _round_dynamically(x, fmt, [-1] if is_dense else list(range(1, len(x.shape))))
        if len(x.shape) == 2 or not is_dense:
            return super().linear(linear, x, site)
        # Only Gemm takes a bias, and it takes only matrices.
        y = super().linear(linear, tf.reshape(x, [-1, x.shape[-1]]), site)
        return lowering.reshape_like(y, x, [y.shape[-1]])

    def operation(self, layer: Quantized, site: int, *args: Any, **kwargs: Any) -> Any:
        """ONNX leaves kernels to the runtime, so the file holds the trained arithmetic itself."""
        self._is_in_loop = _has_lstm_loop(layer)
        outputs = layer.operate(site, *args, **kwargs)
        if not _computes_in_float(layer):
            return outputs
        return tf.nest.map_structure(lambda y: self.fence(y) if _table.is_float(y) else y, outputs)


def _computes_in_float(layer: Quantized) -> bool:
    if layer.row().range is _table.Range.UNTOUCHED:
        return False
    is_opaque = _table.row_of(layer.layer) is None or bool(layer.placement.float_reason)
    return is_opaque or not stored_activations(layer.scheme)


def _has_lstm_loop(layer: Quantized) -> bool:
    return any(not lstm.unroll for lstm in layers_of(layer, keras.layers.LSTM))


def _convolve_transposed(view: _linear.Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """With explicit padding, which holds for inputs of any size. `x` is an image."""
    layer = view.layer
    missing = (1,) * (2 - layer.rank)
    strides, dilations = missing + layer.strides, missing + layer.dilation_rate
    taps = np.array(missing + layer.kernel_size)
    # The whole product is this much larger than the layer's output, whatever the input's size.
    shape = layer.compute_output_shape((1,) * (layer.rank + 2))
    from_one = (*missing, *(shape[1:-1] if layer.data_format == "channels_last" else shape[2:]))
    excess = (taps - 1) * dilations + 1 - from_one
    cropped, grown = np.maximum(excess, 0), np.maximum(-excess, 0)
    before = cropped // 2 if layer.padding == "same" else 0 * cropped
    with tf.init_scope():
        kernel = tf.reshape(tf.linalg.matrix_transpose(kernel), [*taps, layer.filters, -1])
        kernel = tf.pad(kernel, [*((0, extra) for extra in grown), (0, 0), (0, 0)])
    batch, *sizes, _ = _linear.dimensions(x)
    growth = zip(sizes, strides, from_one, strict=True)
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=[batch, *((n - 1) * step + first for n, step, first in growth), layer.filters],
        filter=kernel,
        out_backprop=x,
        strides=[1, *strides, 1],
        dilations=[1, *dilations, 1],
        padding="EXPLICIT",
        explicit_paddings=[0, 0, *np.stack([before, cropped - before], 1).ravel().tolist(), 0, 0],
    )


def _round_dynamically(x: tf.Tensor, fmt: IntType, axes: list[int]) -> tf.Tensor:
    """Rounds to a range of its own along `axes`, as `ops.quantize` does for finite values.

    DynamicQuantizeLinear takes one range for the whole batch, so it would give other numbers.
    """
    low = tf.minimum(tf.reduce_min(x, axes, keepdims=True), 0.0)
    high = tf.maximum(tf.reduce_max(x, axes, keepdims=True), 0.0)
    if fmt.symmetric:
        scale = tf.maximum(divide(high, fmt.quant_max), divide(low, fmt.quant_min))
    else:
        scale = divide(high - low, fmt.quant_max - fmt.quant_min)
    scale = tf.maximum(scale, np.finfo(np.float32).tiny)
    zero_point = 0.0 if fmt.symmetric else tf.round(fmt.quant_min - low / scale)
    steps = tf.maximum(tf.round(x / scale), fmt.quant_min - zero_point)
    return tf.minimum(steps, fmt.quant_max - zero_point) * scale
