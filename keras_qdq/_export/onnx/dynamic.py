"""Dense layers that round their input at run time, in the forms that reach integer kernels.

DynamicQuantizeLinear takes one range for the whole batch, so a sample's result would depend on the
others. Here each row has its own, as in training.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from keras_qdq._export.onnx.building import UNSIGNED_OFFSET
from keras_qdq._graph import Value


def write_dense(writer: Any, x: str, kernel: Value, bias: str) -> str:
    return (_in_groups if kernel.is_grouped else _by_rows)(writer, x, kernel, bias)


def _in_groups(writer: Any, x: str, kernel: Value, bias: str) -> str:
    """ONNX Runtime makes a MatMulNBits of this, which rounds `x`."""
    grid = kernel.grid.along(-1)
    codes = writer.constant(kernel.data.T, "kernel", TensorProto.INT4)
    parameters = writer.parameters(grid, TensorProto.INT4)
    layout = {"axis": 0, "block_size": grid.format.group_size}
    weights = writer.emit("DequantizeLinear", codes, *parameters, **layout)
    return writer.emit("Sum", writer.emit("MatMul", x, weights), bias)  # An Add would make a Gemm.


def _by_rows(writer: Any, x: str, kernel: Value, bias: str) -> str:
    """With `x = (codes - zero_point) * scale`, the result is

    `codes @ kernel * scale + (-zero_point * scale) * sum(kernel) + bias`.
    """
    op, zero, last = writer.emit, np.float32(0), np.array([1])
    low, high = op("Min", op("ReduceMin", x, last), zero), op("Max", op("ReduceMax", x, last), zero)
    scale = op("Max", op("Div", op("Sub", high, low), np.float32(255)), np.finfo(np.float32).tiny)
    signed_zero = op("Round", op("Sub", np.float32(-UNSIGNED_OFFSET), op("Div", low, scale)))
    zero_point = op("Add", signed_zero, np.float32(UNSIGNED_OFFSET))
    zero_codes = op("Cast", op("Squeeze", zero_point, last), to=TensorProto.UINT8)
    codes = op("QuantizeLinear", x, op("Squeeze", scale, last), zero_codes, axis=0)
    weights = op("Transpose", writer.signed_codes(kernel))  # So that a tied table is stored once.
    if writer.int8_weights or kernel.grid.element.num_bits < 8:
        sums = op("MatMulInteger", codes, weights)
    else:
        sums = _unsaturated_product(writer, codes, weights)
    units = writer.constant(kernel.grid.scale, "scale")
    y = op("Mul", op("Cast", sums, to=TensorProto.FLOAT), op("Mul", scale, units))
    # One small product adds both the zero point's share and the bias, in one pass.
    totals = op("Mul", -kernel.data.sum(axis=1)[None].astype(np.float32), units)
    rows = op("Concat", totals, op("Unsqueeze", bias, np.array([0])), axis=0)
    columns = op("Pad", op("Mul", zero_point, scale), np.array([0, 0, 0, 1]), np.float32(1))
    return op("Gemm", columns, rows, y)


def _unsaturated_product(writer: Any, codes: str, weights: str) -> str:
    """Uses int8 weights if this CPU gets a worst case right, and else the slower uint8 ones.

    Without VNNI, x86 saturates each pair of products at 16 bits. The runtime folds the trial as it
    loads the file, and drops the other branch.
    """
    op, size = writer.emit, 4

    def branch(write: Callable[[], str]) -> Any:
        def ends() -> tuple[list[Any], list[Any]]:
            return [], [helper.make_tensor_value_info(write(), TensorProto.INT32, [None, None])]

        return writer.subgraph(writer.name("branch"), ends)

    def unsigned() -> str:
        wide = op("Add", op("Cast", weights, to=TensorProto.INT16), np.int16(UNSIGNED_OFFSET))
        shifted = op("Cast", wide, to=TensorProto.UINT8)
        return op("MatMulInteger", codes, shifted, np.uint8(0), np.uint8(UNSIGNED_OFFSET))

    worst = np.full((size, size), 255, np.uint8), np.full((size, size), 127, np.int8)
    least = op("ReduceMin", op("MatMulInteger", *worst), keepdims=0)
    is_exact = op("Equal", least, np.int32(size * 255 * 127))
    signed = branch(lambda: op("MatMulInteger", codes, weights))
    return op("If", is_exact, then_branch=signed, else_branch=branch(unsigned))
