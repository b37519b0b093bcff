"""Reading a LiteRT file back, to check its scales and list its float ops."""

from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.backend import FloatOp
from keras_qdq._export.litert import kernels
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.program import Grid, check_grid

# They cross between float and integer, or look at a shape, and compute nothing.
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST", "SHAPE")


def audit(path: Path, trained: dict[str, Grid]) -> list[FloatOp]:
    file = File.read(path)
    written = {tensor.name.decode(): tensor.quantization for tensor in file.tensors}
    for name, grid in trained.items():
        found = written.get(name) or schema.QuantizationParametersT()
        check_grid(grid, np.asarray(found.scale), np.asarray(found.zeroPoint))
    return float_ops(file)


def float_ops(file: File) -> list[FloatOp]:
    """Those of the main graph. A loop counts as one."""
    ops = [
        FloatOp(file.kind(op), file.name(op.outputs[0]))
        for op in file.graph.operators
        if file.kind(op) not in _CONVERSIONS and any(map(file.is_float, [*op.inputs, *op.outputs]))
    ]
    # Moving floats about is the fault of the op that made them, or that needs them.
    return [op for op in ops if op.kind not in kernels.MOVING or op.kind in _SELECTING] or ops


_SELECTING = ("RELU", "MAXIMUM", "MINIMUM", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN")
