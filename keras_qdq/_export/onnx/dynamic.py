"""Dense layers that round their input at run time, in the forms that reach integer kernels.

DynamicQuantizeLinear takes one range for the whole batch, so a sample's result would depend on the
others. Here each row has its own, as in training.
"""

import functools
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from keras_qdq._export.onnx.building import UNSIGNED_OFFSET, OnnxBuilder
from keras_qdq._export.onnx.operators import AT_RUN_TIME, QUANTIZE
from keras_qdq._export.trained import Constant
from keras_qdq._formats import IntType
from keras_qdq.layers._linear_step import LinearStep

_BYTE = IntType.of_width(8)


def has_dynamic_kernel(step: LinearStep) -> bool:
    """If not, the file rounds the input with float operators."""
    if step.dynamic is None or step.view.product != "dense":
        return False
    if step.dynamic.group_size:  # The runtime fuses no product whose kernel another one reads.
        return step.placement.sites == 1 and not step.placement.tied
    weights = step.weights[0].format
    is_plain = weights.element.symmetric and weights.element.num_bits <= 8
    fits_32_bits = step.weights[0].weight_shape[0] * 255 * 128 < 2**31
    return step.dynamic.element == _BYTE and is_plain and fits_32_bits and not weights.group_size


def write_in_groups(builder: OnnxBuilder, scope: str, x: str, kernel: Constant, bias: str) -> str:
    """ONNX Runtime makes this a MatMulNBits, which rounds `x`. `kernel` has its channels last."""
    weights = builder.integers(kernel, TensorProto.INT4)
    scope += AT_RUN_TIME
    product = builder.emit("MatMul", scope, [x, weights])
    return builder.emit("Sum", scope, [product, bias])  # With an Add it would make a float Gemm.


def write_by_rows(builder: OnnxBuilder, scope: str, x: str, kernel: Constant, bias: str) -> str:
    """`kernel` has its channels first, so that a tied table is stored once.

    With `x = (codes - zero_point) * scale`, the result is
    `codes @ kernel * scale + (-zero_point * scale) * sum(kernel) + bias`.
    """
    scope += AT_RUN_TIME

    def op(kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [v if isinstance(v, str) else builder.constant(f"{scope}/c", v) for v in inputs]
        return builder.emit(kind, scope, names, **attributes)

    zero, last = np.float32(0), np.array([1])
    low, high = op("Min", op("ReduceMin", x, last), zero), op("Max", op("ReduceMax", x, last), zero)
    scale = op("Max", op("Div", op("Sub", high, low), np.float32(255)), np.finfo(np.float32).tiny)
    signed_zero = op("Round", op("Sub", np.float32(-UNSIGNED_OFFSET), op("Div", low, scale)))
    zero_point = op("Add", signed_zero, np.float32(UNSIGNED_OFFSET))
    zero_codes = op("Cast", op("Squeeze", zero_point, last), to=TensorProto.UINT8)
    codes = op(QUANTIZE, x, op("Squeeze", scale, last), zero_codes, axis=0)
    weights = op("Transpose", builder.codes(kernel))
    if builder.int8_weights or kernel.grid.element.num_bits < 8:
        sums = op("MatMulInteger", codes, weights)
    else:
        sums = _unsaturated_product(builder, op, codes, weights)
    (units,) = builder.float_parameters(kernel.grid)
    y = op("Mul", op("Cast", sums, to=TensorProto.FLOAT), op("Mul", scale, units))
    # One small product adds both the zero point's share and the bias, in one pass.
    totals = op("Mul", -kernel.codes.sum(axis=1)[None].astype(np.float32), units)
    rows = op("Concat", totals, op("Unsqueeze", bias, np.array([0])), axis=0)
    columns = op("Pad", op("Mul", zero_point, scale), np.array([0, 0, 0, 1]), np.float32(1))
    return op("Gemm", columns, rows, y)


def _unsaturated_product(builder: OnnxBuilder, op: Any, codes: str, weights: str) -> str:
    """With int8 weights if this CPU gets a worst case right, and else with the slower uint8 ones.

    Without VNNI, x86 saturates each pair of products at 16 bits. The runtime folds the trial as it
    loads the file, and drops the other branch.
    """

    def branch(write: Any) -> Any:
        first = len(builder.nodes)
        result = helper.make_tensor_value_info(write(), TensorProto.INT32, [None, None])
        nodes, builder.nodes[first:] = builder.nodes[first:], []
        return helper.make_graph(nodes, result.name, [], [result])

    def unsigned() -> str:
        wide = op("Add", op("Cast", weights, to=TensorProto.INT16), np.int16(UNSIGNED_OFFSET))
        shifted = op("Cast", wide, to=TensorProto.UINT8)
        return op("MatMulInteger", codes, shifted, np.uint8(0), np.uint8(UNSIGNED_OFFSET))

    size = 4
    trial = op(
        "MatMulInteger", np.full((size, size), 255, np.uint8), np.full((size, size), 127, np.int8)
    )
    is_exact = op("Equal", op("ReduceMin", trial, keepdims=0), np.int32(size * 255 * 127))
    signed = functools.partial(op, "MatMulInteger", codes, weights)
    return op("If", is_exact, then_branch=branch(signed), else_branch=branch(unsigned))
