"""Estimates the flash and RAM that a file for TFLite Micro takes on a board, with the runtime.

The code sizes come from linking each kernel of TFLite Micro 90b983c, with CMSIS-NN and with
assertions on, for a Cortex-M4 by GCC 12.2 at -O2. The kernels share some code, so the sum of their
sizes is an overestimate.
"""

from typing import NamedTuple

from keras_qdq._export.backend import Draft
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.micro.arena import arenas
from keras_qdq._export.micro.firmware import kernels_to_link
from keras_qdq._export.micro.vela import compile_file, compiled_path

_INTERPRETER_BYTES = 38_000
_PRODUCT_BYTES = 13_600
_WITH_PRODUCTS = {"FULLY_CONNECTED", "FULLY_CONNECTED_INT8", "CONV_2D", "CONV_2D_INT8"}
"""These kernels share CMSIS-NN's matrix products of int8 values."""
_KERNELS_BY_SIZE = {
    0: "FULLY_CONNECTED_INT8",
    2_000: """ARG_MAX ARG_MIN CAST DEQUANTIZE EXPAND_DIMS FULLY_CONNECTED_INT16 HARD_SWISH
        LEAKY_RELU MIRROR_PAD PACK RELU RELU6 RESHAPE SPLIT SQUEEZE UNPACK""",
    6_500: """ADD_INT8 ADD_INT16 CONCATENATION DEPTHWISE_CONV_2D_INT16 LOGISTIC MEAN MUL_INT8
        REVERSE_V2 SUM TANH""",
    8_500: """CONV_2D_INT16 DIV EQUAL GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM NOT_EQUAL
        SELECT_V2 SOFTMAX SOFTMAX_INT8 SOFTMAX_INT8_INT16""",
    10_500: "BATCH_MATMUL CONV_2D_INT8 DEPTHWISE_CONV_2D_INT8 GREATER SUB",
    13_000: "ADD MUL STRIDED_SLICE",
    17_000: "CONV_2D_INT4 TRANSPOSE_CONV",
    20_500: "DEPTHWISE_CONV_2D",
    27_500: "CONV_2D",
}
"""Micro's kernels by their code size in bytes. Any other kernel takes about 4,000 bytes."""
_KERNEL_BYTES = {name: size for size, names in _KERNELS_BY_SIZE.items() for name in names.split()}


class Footprint(NamedTuple):
    flash_bytes: int
    ram_bytes: int
    """The size of the arena, including the inputs and outputs. It suffices for every kernel set."""
    npu_cycles: int | None


def footprint(draft: Draft) -> Footprint:
    accelerator = draft.program.target.npu
    npu = compile_file(draft, accelerator) if accelerator else None
    file = File.read(path := compiled_path(draft.path) if npu else draft.path)
    flash = path.stat().st_size + runtime_bytes(file)
    return Footprint(flash, max(arenas(file).values()), npu.cycles if npu else None)


def runtime_bytes(file: File) -> int:
    kernels = kernels_to_link(file).values()
    shared = _INTERPRETER_BYTES + _PRODUCT_BYTES * (not _WITH_PRODUCTS.isdisjoint(kernels))
    return shared + sum(_KERNEL_BYTES.get(kernel, 4_000) for kernel in kernels)
