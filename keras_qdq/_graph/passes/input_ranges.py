"""Finding the values that each input of a graph is meant to take."""

from typing import Any

import numpy as np

from keras_qdq._graph import OPS, Graph, Value

_INVERSES = {"add": np.subtract, "subtract": np.add, "multiply": np.divide, "divide": np.multiply}


def input_ranges(graph: Graph) -> list[tuple[Any, Any] | None]:
    """Returns the two ends for each input, as numbers or as arrays that broadcast to its shape.

    They are those of its first quantizer, taken back through a normalization; or the first and the
    last row of the table that it indexes. An input that meets neither has None.
    """
    ranges: dict[Value, Any] = {}
    for node in reversed(graph.operations):  # So the first reader of a value has the last word.
        x, ends = node.inputs[0], ranges.get(node.output)
        if node.op in ("quantize", "as_codes") and not x.grid:
            grid, element = node.output.grid, node.output.grid.element
            ends = (np.array([element.quant_min, element.quant_max]) - grid.zero_point) * grid.scale
        elif node.op in ("gather", "float_rows") and x.data is not None and not ends:
            x, ends = node.inputs[1], (0, x.data.shape[node.attrs.get("axis", 0)] - 1)
        elif ends and node.op in _INVERSES and (operand := node.inputs[1].data) is not None:
            fits = np.all(operand) or node.op in ("add", "subtract")
            fits = fits and x.shape == node.output.shape
            ends = [_INVERSES[node.op](end, operand) for end in ends] if fits else None
        elif ends and (OPS[node.op].keeps_values or node.op in ("cast", "round", "barrier")):
            if x.shape != node.output.shape or node.op == "transpose":
                ends = min(map(np.min, ends)), max(map(np.max, ends))
        else:
            continue
        if ends is not None:
            ranges[x] = tuple(ends)
    return [ranges.get(x) for x in graph.inputs]
