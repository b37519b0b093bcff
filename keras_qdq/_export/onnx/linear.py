"""Writing a convolution or a dense layer with its integer kernel and its bias."""

import numpy as np
import onnx

from keras_qdq._export.marking import Kernel
from keras_qdq._export.onnx import operators
from keras_qdq._export.onnx.tensors import Tensors
from keras_qdq._export.trained import Grid, check_channels
from keras_qdq.ops._layer_ops import IntType

_INT32 = IntType(-(2**31) + 1, 2**31 - 1, symmetric=True)


def write_linear(tensors: Tensors, product: onnx.NodeProto, marker: Kernel) -> str:
    """Writes `product` anew, and returns its result with the bias added."""
    kind, scope, attributes = product.op_type, product.name, operators.attributes(product)
    data, kernel = product.input[0], tensors.values(product.input[1])
    if kind == "MatMul":
        kind, kernel, attributes = "Gemm", kernel.T, {"transB": 1}
    axis, source = operators.PRODUCTS[kind], tensors.grid(data)
    check_channels(marker.grid, marker.grid.integers(kernel, axis), axis)
    weights = tensors.weight(kernel, marker.grid, axis, is_kernel=True)
    bias = np.zeros(kernel.shape[axis], np.float32) if marker.bias is None else marker.bias

    def emit(*inputs: str, **extra: float) -> str:
        return tensors.emit(kind, scope, inputs, **attributes, **extra)

    def floats(values: np.ndarray) -> str:
        return tensors.bias(marker.layer, values)

    if source is None or not _has_integer_kernel(marker, source, bias):
        return emit(data if source is None else tensors.barrier(scope, data), weights, floats(bias))
    if not tensors.signed or source.num_bits > 8:
        return emit(data, weights, _integer_bias(tensors, bias, source, marker.grid))
    # TensorRT has no int32 DequantizeLinear. ONNX Runtime rounds a float bias back by itself.
    if tensors.int8_weights:
        return emit(data, weights, floats(bias))
    # The same sums, in forms that ONNX Runtime does not give to its saturating int8 kernels.
    if kind == "Gemm":
        return emit(data, weights, floats(bias * 2), beta=0.5)
    per_channel = bias.reshape(-1, *[1] * (kernel.ndim - 2))
    return tensors.emit("Add", scope, [emit(data, weights), floats(per_channel)])


def _has_integer_kernel(marker: Kernel, source: Grid, bias: np.ndarray) -> bool:
    """Integer kernels take one zero point for all channels, and a bias of 32 bits."""
    fits = np.all(np.abs(bias) / (source.scale * marker.grid.scale) < _INT32.quant_max)
    return marker.mode == "integer" and bool(fits) and np.unique(marker.grid.zero_point).size == 1


def _integer_bias(tensors: Tensors, bias: np.ndarray, source: Grid, kernel: Grid) -> str:
    scale = np.asarray(source.scale * kernel.scale)
    grid = Grid(f"{kernel.name}/bias", kernel.layer, _INT32, scale, np.zeros(scale.shape, np.int64))
    integers = np.rint(bias.astype(np.float64) / scale)
    return tensors.integers(integers, grid, 0, onnx.TensorProto.INT32)
