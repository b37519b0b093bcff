"""The entries of a function's table, computed as `predict` computes them."""

import numpy as np

from keras_qdq._graph import Node, Value, constant
from keras_qdq._targets.kernels import LiveGrid, true_results


def unrounded(node: Node) -> np.ndarray:
    """Returns the function's result for each code of its input, in steps of the output's grid."""
    x, y = node.inputs[0].grid, node.output.grid
    if x.is_blank or y.is_blank:
        return np.zeros(2**16 if x.is_wide else 2**8)
    x, y = (LiveGrid.of(grid.element, grid.scale, np.float64(grid.zero_point)) for grid in (x, y))
    return np.asarray(true_results(x.points(), y, node.attrs["function"]))


def entries(node: Node) -> Value:
    grid, limits = node.output.grid, np.iinfo(node.output.dtype)
    codes = np.clip(np.rint(unrounded(node)) + grid.zero_point, limits.min, limits.max)
    return constant(codes, grid, role="table")
