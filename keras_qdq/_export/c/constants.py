"""The integer constants of the C kernels, from the same formulas that `predict` uses."""

from typing import Any

import numpy as np

from keras_qdq._export.c.calls import Struct, constant_buffer, stored_bits
from keras_qdq._formats import Grid
from keras_qdq._graph import Node
from keras_qdq._targets.c import kernels
from keras_qdq._targets.kernels import LiveGrid
from keras_qdq.ops._types import NO_CLAMP


def live_grids(node: Node) -> list[LiveGrid]:
    """Returns the per-tensor grids of the operands, followed by the grid of the result."""
    grids = [x.grid for x in (*node.inputs, node.output) if x.grid and not x.grid.scale.ndim]
    return list(map(LiveGrid.like, grids))


def limits(grid: Grid, clamp: Any = None) -> dict[str, int]:
    """Returns the lowest and the highest result, as codes minus the zero point."""
    ends = np.array([grid.element.quant_min, grid.element.quant_max]) - grid.zero_point
    low, high = np.clip(np.asarray(LiveGrid.like(grid).limits(clamp or NO_CLAMP)), *ends)
    return {"low": int(low), "high": int(high)}


def multiplier_and_shift(factor: Any, is_long: bool = False) -> tuple[np.ndarray, np.ndarray]:
    multiplier, unit = kernels.fixed_point(factor, is_long)
    return np.asarray(multiplier, np.int32), _shift_for(unit)


def _shift_for(unit: Any) -> np.ndarray:
    return np.asarray(-np.log2(unit), np.int8)


def rescaling(factor: Any, ends: dict[str, int], is_long: bool = False) -> Struct:
    multiplier, shift = multiplier_and_shift(factor, is_long)
    return Struct("Rescaling", {"multiplier": multiplier, "shift": shift, **ends})


def weighting(node: Node) -> Struct:
    first, second, unit = kernels.term_weights(*live_grids(node))
    fields = {"first": int(first), "second": int(second) * (-1 if node.op == "subtract" else 1)}
    ends = limits(node.output.grid, node.attrs.get("clamp"))
    return Struct("Weighting", {**fields, "shift": _shift_for(unit), **ends})


def exponentials(node: Node) -> Struct:
    to_exponent, to_result = kernels.softmax_factors(*live_grids(node))
    fields = {"to_exponent": rescaling(to_exponent, {"low": 0, "high": kernels.LARGEST_EXPONENT})}
    fields["to_result"] = rescaling(to_result, limits(node.output.grid))
    return Struct("Exponentials", fields)


def thresholds(grid: Grid) -> Struct:
    """Finds, by bisection, the smallest int32 that quantizes to each code or a higher code."""
    codes = np.arange(grid.element.quant_min, grid.quantize(2**31 - 1).codes + np.int64(1))
    below, starts = np.full(codes.shape, -(2**31) - 1), np.full(codes.shape, 2**31 - 1)
    for _ in range(32):
        middle = (below + starts + 1) // 2
        is_reached = grid.quantize(middle).codes >= codes
        below, starts = np.where(is_reached, below, middle), np.where(is_reached, middle, starts)
    return Struct(
        "Thresholds", {"starts": constant_buffer(starts, 32, "starts"), "reached": len(codes)}
    )


def table(node: Node) -> Struct:
    """Returns a function as a piecewise linear `Curve` for 16-bit inputs, or else as a `Table`."""
    x, y = live_grids(node)
    steps = kernels.CKernels().true_table(x.points(), y, node.attrs["function"])
    codes = np.asarray(steps + y.zero_point, np.int32)
    if not x.is_wide:
        middle, half = len(codes) // 2, 2 ** (stored_bits(node.inputs[0].type) - 1)
        bits = 16 if y.is_wide else 8
        results = constant_buffer(codes[middle - half : middle + half], bits, "table")
        return Struct("Table", {"results": results, "result_bits": bits})
    counts = np.asarray(kernels.fit_curve(steps)[1])
    blocks = zip(codes.reshape(-1, kernels.BLOCK), counts, strict=True)
    knots = np.concatenate([*(own[:: kernels.BLOCK // count] for own, count in blocks), codes[-1:]])
    starts = np.cumsum([0, *counts]).astype(np.uint16)
    fields = {"first_knots": constant_buffer(starts, 16, "first_knots")}
    return Struct("Curve", {**fields, "knots": constant_buffer(knots, 16, "knots")})
