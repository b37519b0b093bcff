"""How the floats that an application has become a file's integers."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.marking import EXACT
from keras_qdq._export.program import Program
from keras_qdq._targets import litert


def integer_input(builder: LiteRTBuilder, tensor: int) -> int:
    """The integer form of an input, if quantizing it is all that the graph does with it."""
    file = builder.file
    readers = [op for op in builder.ops if tensor in op.inputs]
    quantizers = [op for op in readers if file.kind(op) == "QUANTIZE"]
    others = [op for op in readers if file.kind(op) not in ("QUANTIZE", "SHAPE")]
    if len(quantizers) != 1 or others or not file.is_float(tensor) or tensor in file.graph.outputs:
        return tensor
    builder.ops.remove(quantizers[0])
    integer = quantizers[0].outputs[0]
    for op in readers:
        op.inputs = [integer if other == tensor else other for other in op.inputs]
    return integer


def round_float_inputs(builder: LiteRTBuilder, program: Program) -> None:
    """Puts `rint(x / scale) * scale` before each QUANTIZE of an input, moved or normalized.

    That op multiplies by the reciprocal in one runtime, and rounds ties away in another.
    """
    file, ops = builder.file, list(builder.ops)
    builder.ops.clear()
    given = set(file.graph.inputs)
    for op in ops:
        x, y = op.inputs[0], op.outputs[0]
        is_moved = file.kind(op) in litert.TARGET.moving and x in given
        given.update(op.outputs if is_moved or program.prepares_input(file.name(y)) else ())
        if file.kind(op) == "QUANTIZE" and x in given and file.is_float(x):
            name, grid = file.name(y) + EXACT, builder.grids[y]
            scale = file.add_constant(f"{name}_scale", grid.scale.reshape(1))
            steps, whole, real = (file.add_tensor(x, f"{name}_{n}", np.float32) for n in range(3))
            builder.emit("DIV", 1, [x, scale], [steps], schema.DivOptionsT())
            builder.emit("ROUND", 1, [steps], [whole])
            builder.emit("MUL", 1, [whole, scale], [real], schema.MulOptionsT())
            op.inputs = [real]
        builder.ops.append(op)
