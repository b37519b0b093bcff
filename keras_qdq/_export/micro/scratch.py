"""The buffers that each op asks TFLite Micro for, with the reference kernels and with CMSIS-NN.

The sizes follow `Prepare` in each of Micro's kernels, and CMSIS-NN's `*_get_buffer_sizes_*.c`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro import vela
from keras_qdq._targets.micro import cmsis_nn

KERNEL_SETS = {
    "reference": ("reference",),
    "cmsis-nn": ("plain", "dsp", "dsp-armclang"),
    "cmsis-nn-helium": ("helium",),
}
"""CMSIS-NN has plain C for a Cortex-M0+, DSP code for an M4, and Helium code for an M55."""
_SOFTMAX_TABLE_BYTES = 1026
_HELIUM_CHANNELS = 124
"""CMSIS-NN's depthwise kernel for Helium processes this many channels at a time."""


class Buffers(NamedTuple):
    lasting: list[int]
    """The bytes of each buffer that the op keeps between inferences."""
    scratch: list[int]
    """The bytes of each buffer that the op needs only while it runs."""


def buffers_of(file: File, op: schema.OperatorT, variant: str) -> Buffers:
    """Returns the buffers that `op` requests under `variant`, which is listed in `KERNEL_SETS`."""
    kind, x, y = file.kind(op), file.shape(op.inputs[0]), file.shape(op.outputs[0])
    dtype = file.dtype(op.outputs[0])
    is_integer = dtype in ("int8", "int16")
    match kind:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV":
            scratch = _window_scratch(file, op, variant) if is_integer else []
            return Buffers([4 * y[-1]] * 2, scratch)
        case "FULLY_CONNECTED" if is_integer:
            return _dense_buffers(file, op, variant)
        case "BATCH_MATMUL":
            transposed = [] if op.builtinOptions.adjY else [16, 32, file.size_bytes(op.inputs[1])]
            return Buffers(transposed, [4 * y[-1]] * (variant == "helium" and dtype == "int8"))
        case "AVERAGE_POOL_2D" if is_integer and variant.startswith("dsp"):
            return Buffers([], [4 * y[-1]])
        case "SOFTMAX" if file.dtype(op.inputs[0]) == "int16":
            return Buffers([_SOFTMAX_TABLE_BYTES] * 2, [])
        case "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ALL":
            sums = [4 * math.prod(y)] * (is_integer and kind in ("MEAN", "SUM"))
            return Buffers([], [*sums, 4 * len(x), file.size_bytes(op.inputs[1])])
        case "MIRROR_PAD":
            return Buffers([], [4 * len(x)] * 2)
        case "ADD_N":
            return Buffers([], [4 * len(op.inputs)])
        case vela.NPU_OP:
            return Buffers([], [size * (len(op.inputs) + len(op.outputs)) for size in (8, 4)])
    return Buffers([], [])


def _unpacked(file: File, kernel: int) -> list[int]:
    """Returns the buffer into which a reference kernel unpacks 4-bit weights on each run."""
    return [math.prod(file.shape(kernel))] * (file.dtype(kernel) == "int4")


def _dense_buffers(file: File, op: schema.OperatorT, variant: str) -> Buffers:
    kernel, (outputs, inputs) = op.inputs[1], file.shape(op.inputs[1])
    has_scales = np.size(file.tensors[kernel].quantization.scale) > 1
    multipliers = [4 * outputs] * 2 * has_scales
    if variant == "reference" or not file.dtype(kernel) == file.dtype(op.inputs[0]) == "int8":
        return Buffers(multipliers, _unpacked(file, kernel) * (variant == "reference"))
    # CMSIS-NN runs the op as a convolution.
    if len(file.shape(op.outputs[0])) > 2 and inputs % 4 == 0:
        scratch = [8 * outputs] * (not has_scales) + [4 * inputs] * (variant == "dsp-armclang")
        return Buffers(multipliers, scratch)
    # Helium keeps the sums of the weights.
    return Buffers(multipliers + [4 * outputs] * (variant == "helium"), [])


def _window_scratch(file: File, op: schema.OperatorT, variant: str) -> list[int]:
    kind, options, is_wide = file.kind(op), op.builtinOptions, file.dtype(op.outputs[0]) == "int16"
    x = file.shape(op.inputs[2 if kind == "TRANSPOSE_CONV" else 0])
    kernel, y = file.shape(op.inputs[1]), file.shape(op.outputs[0])
    if kind == "TRANSPOSE_CONV":
        if is_wide or variant == "reference":
            return [math.prod(y) * (8 if is_wide else 4)]
        return _transposed_scratch(x, kernel, (options.strideH, options.strideW), variant)
    if variant == "reference":
        return _unpacked(file, op.inputs[1])
    if kind == "DEPTHWISE_CONV_2D":
        size = 0 if is_wide else _depthwise_bytes(x, kernel, y, options, variant)
    elif is_wide:
        size = _columns_bytes(kernel[1] * kernel[2] * x[3], variant, is_wide=True)
    else:
        size = _convolution_bytes(x, kernel, y, options, variant)
    return [size] * (size > 0)


def _columns_bytes(terms: int, variant: str, is_wide: bool = False) -> int:
    """Returns the size of CMSIS-NN's im2col buffer, for windows of `terms` values.

    The buffer holds the windows of two output positions at 16 bits, or of four with Helium.
    """
    if variant != "helium":
        return 4 * (terms + -terms % 4)
    size = terms * (2 if is_wide else 1)
    return 4 * (size + -size % 16)


def _convolution_bytes(x: Any, kernel: Any, y: Any, options: Any, variant: str) -> int:
    strides = options.strideH, options.strideW
    dilations = options.dilationHFactor, options.dilationWFactor
    if cmsis_nn.is_pointwise(x, kernel, dilations):
        return 4 * x[3] * (variant == "dsp-armclang" and max(strides) == 1)
    is_padded_row = cmsis_nn.is_one_row(x, kernel, strides, dilations) and x[2] >= kernel[2]
    if variant == "helium" and is_padded_row:  # CMSIS-NN copies only the windows at the two ends.
        padding = (y[2] - 1) * strides[1] + kernel[2] - x[2]
        return (kernel[2] + padding // 2) * x[3]
    return _columns_bytes(kernel[1] * kernel[2] * x[3], variant)


def _depthwise_bytes(x: Any, kernel: Any, y: Any, options: Any, variant: str) -> int:
    taps = kernel[1] * kernel[2]
    # CMSIS-NN transposes the weights, and runs a plain convolution.
    if variant == "helium" and x[3] == 1 < y[3]:
        return _convolution_bytes(x, (*kernel[:3], 1), y, options, variant) + taps * y[3]
    is_dense = options.dilationHFactor == options.dilationWFactor == 1
    if not (is_dense and x[0] == 1 and x[3] == y[3]) or variant == "plain":
        return 0
    if variant == "helium":
        return 4 * _HELIUM_CHANNELS * taps
    return 0 if kernel[1:3] == (3, 3) else 2 * x[3] * taps


def _transposed_scratch(x: Any, kernel: Any, strides: Any, variant: str) -> list[int]:
    if not cmsis_nn.transposes_directly(x[3], strides):
        return [_columns_bytes(math.prod(kernel[1:]), variant), math.prod(kernel)]
    width = (x[2] - 1) * strides[1] + max(kernel[2], strides[0])
    return [4 * width * kernel[0] * max(kernel[1], strides[0]), 0]
