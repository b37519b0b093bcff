"""Scales at which an integer kernel overflows its 32 bits, and answers all the same."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.running import subject_of
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError
from keras_qdq._formats import Grid
from keras_qdq._targets.arithmetic import reference, softmax

_NARROW = "give the layer 8 bits with Rule(name, 'int8')"


def check_overflow(builder: LiteRTBuilder, program: Program) -> None:
    for op in builder.ops:
        if problem := _problem(builder, op):
            raise ExportError(f"{subject_of(builder.file, op, program)} {problem}.")


def _problem(builder: LiteRTBuilder, op: schema.OperatorT) -> str | None:
    kind, y = builder.file.kind(op), builder.grids.get(op.outputs[0]) if len(op.outputs) else None
    operands: list[Grid] = [builder.grids[x] for x in op.inputs if x in builder.grids]
    if y is None or not operands:
        return None
    is_wide = operands[0].dtype == np.int16
    if kind == "SOFTMAX" and is_wide and operands[0].scale >= softmax.COARSEST_WIDE_SCALE:
        return (
            f"has logits of up to {operands[0].scale * 2**15:.3g}, which overflow the 16-bit "
            f"softmax. Scale them down, or {_NARROW}"
        )
    if kind in ("ADD", "SUB"):
        coarsest = max(grid.scale for grid in operands)
        if 2 * coarsest >= y.scale * reference.finer_by(is_wide):
            return (
                f"has a result whose range is {coarsest / y.scale:,.0f} times narrower than that "
                "of its operands, which overflows the kernel. Center the operands, or keep the "
                "layer in float with Rule(name, None)"
            )
    return None
