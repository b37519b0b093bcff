"""Reading a LiteRT file back, to check its numbers and list its float ops."""

from pathlib import Path

import numpy as np

from keras_qdq._export.backend import FloatOp
from keras_qdq._export.litert.flatbuffer import File, short_name
from keras_qdq._export.marking import EXACT
from keras_qdq._export.trained import NamedGrid, Trained, check_grid, check_values
from keras_qdq._targets import litert

# They cross between float and integer, or look at a shape, and compute nothing.
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST", "SHAPE")
_SELECTING = ("RELU", "MAXIMUM", "MINIMUM", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN")


def audit(path: Path, trained: Trained) -> list[FloatOp]:
    file = File.read(path)
    numbers = {short_name(tensor): number for number, tensor in enumerate(file.tensors)}
    for name, expected in trained.items():
        number = numbers.get(name)
        if isinstance(expected, NamedGrid):
            check_grid(expected, *([np.empty(0)] * 2 if number is None else file.grid(number)))
        check_values(expected, None if number is None else file.values(number))
    return float_ops(file)


def float_ops(file: File) -> list[FloatOp]:
    """A loop over floats counts as one."""
    ops, pending = [], list(file.graph.operators)
    for op in pending:
        floats = [
            file.name(tensor) for tensor in (*op.inputs, *op.outputs) if file.is_float(tensor)
        ]
        if file.kind(op) == "WHILE" and not floats:
            pending += file.model.subgraphs[op.builtinOptions.bodySubgraphIndex].operators
        if floats and file.kind(op) not in _CONVERSIONS and not any(EXACT in n for n in floats):
            ops.append(FloatOp(file.kind(op), file.name(op.outputs[0])))
    # Moving floats about is the fault of the op that made them, or that needs them.
    return [op for op in ops if op.kind not in litert.TARGET.moving or op.kind in _SELECTING] or ops
