"""Writing a convolution or a dense layer with its integer kernel and its bias."""

import numpy as np
import onnx

from keras_qdq._export.marking import Product
from keras_qdq._export.onnx import operators
from keras_qdq._export.onnx.building import OnnxBuilder
from keras_qdq._export.onnx.dynamic import has_dynamic_kernel, write_by_rows, write_in_groups
from keras_qdq._export.onnx.folding import folded_weight
from keras_qdq._export.trained import NamedGrid, in_file_layout
from keras_qdq.layers._plan import Arithmetic


def write_linear(builder: OnnxBuilder, product: onnx.NodeProto, marker: Product) -> str:
    """Writes `product` anew, and returns its result with the bias added."""
    kind, scope, attributes = product.op_type, product.name, operators.attributes(product)
    data, given = product.input[:2]
    converted = builder.values(given) if given in builder.constants else None
    if kind == "MatMul":
        kind, attributes = "Gemm", {"transB": 1}
        converted = None if converted is None else converted.T
    axis, source = operators.PRODUCTS[kind], builder.grid(data)
    steps = np.moveaxis(marker.kernel.steps(), (-1, -2), (axis, 1 - axis))
    kernel, bias = in_file_layout(marker.kernel, steps, axis, converted), marker.bias_or_zeros()
    is_integer = marker.step.plan.arithmetic is Arithmetic.INTEGER
    if builder.target.folds_weights and not is_integer:
        data = builder.barrier(scope, data) if source else data
        offsets = builder.bias(marker.step.path, bias)
        if not has_dynamic_kernel(marker.step):
            return builder.emit(
                kind, scope, [data, folded_weight(builder, kernel), offsets], **attributes
            )
        if kernel.grid.format.group_size:
            return write_in_groups(builder, scope, data, marker.kernel, offsets)
        return write_by_rows(builder, scope, data, kernel, offsets)
    weights = (
        builder.fusable_kernel(kernel) if is_integer else builder.weight(kernel, is_kernel=True)
    )

    def emit(*inputs: str, **extra: float) -> str:
        return builder.emit(kind, scope, inputs, **attributes, **extra)

    def floats(values: np.ndarray) -> str:
        return builder.bias(marker.step.path, values)

    if source is None or kernel.grid.format.group_size:
        return emit(builder.barrier(scope, data) if source else data, weights, floats(bias))
    accumulator = builder.target.bias_grid(source, kernel.grid)
    # Integer kernels take one zero point for all channels, and a bias of 32 bits.
    fits = np.unique(kernel.grid.zero_point).size == 1 and accumulator.holds(bias)
    if not (is_integer and fits):
        return emit(builder.barrier(scope, data), weights, floats(bias))
    if builder.target.has_integer_bias or source.element.num_bits > 8:
        grid = NamedGrid.label(accumulator, f"{kernel.grid.name}/bias", marker.step.path)
        return emit(data, weights, builder.integers(grid.quantize(bias), onnx.TensorProto.INT32))
    if builder.int8_weights:  # ONNX Runtime rounds a float bias back by itself.
        return emit(data, weights, floats(bias))
    # The same sums, in forms that ONNX Runtime does not give to its saturating int8 kernels.
    if kind == "Gemm":
        return emit(data, weights, floats(bias * 2), beta=0.5)
    per_channel = bias.reshape(-1, *[1] * (kernel.codes.ndim - 2))
    return builder.emit("Add", scope, [emit(data, weights), floats(per_channel)])
