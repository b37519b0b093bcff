"""Finds the range of values that each input of a graph is meant to take."""

from typing import Any, NamedTuple

import numpy as np

from keras_qdq._graph import OPS, Graph, Node, Value

_INVERSES = {"add": np.subtract, "subtract": np.add, "multiply": np.divide, "divide": np.multiply}


class Ids(NamedTuple):
    """The range of ids that is valid in every table that an input indexes."""

    first: int
    last: int


def input_ranges(graph: Graph) -> list[tuple[Any, Any] | None]:
    """Returns the lowest and the highest value for each input of the graph.

    The ends are numbers, or arrays that broadcast to the input's shape. An input that indexes a
    table gets `Ids`. Any other input gets the range of its first quantizer, mapped back through any
    normalization before that quantizer. An input that reaches neither gets None.
    """
    ranges: dict[Value, Any] = {}
    readers = [node for node in graph.operations if node.inputs]
    for node in reversed(readers):  # In reverse, so that a value's first reader decides its range.
        for x, ends in _ranges_of_operands(node, ranges.get(node.output)).items():
            ids = [own for own in (ends, ranges.get(x)) if isinstance(own, Ids)]
            ranges[x] = min(ids, default=ends)
    return [ranges.get(x) for x in graph.inputs]


def _ranges_of_operands(node: Node, ends: Any) -> dict[Value, Any]:
    """Returns the ranges of a node's operands, given the range `ends` of its result, or None."""
    (x, *others), op = node.inputs, OPS[node.op]
    if node.op in ("quantize", "as_codes") and not x.grid:
        grid = node.output.grid
        codes = np.array([grid.element.quant_min, grid.element.quant_max])
        return {x: tuple((codes - grid.zero_point) * grid.scale)}
    if node.op in ("gather", "float_rows") and x.data is not None:
        return {others[0]: Ids(0, x.data.shape[node.attrs.get("axis", 0)] - 1)}
    if ends is None:
        return {}
    is_in_place = x.dtype == "float32" and x.shape == node.output.shape and 0 not in x.shape
    if node.op in _INVERSES and is_in_place and others[0].data is not None:
        has_inverse = node.op in ("add", "subtract") or others[0].data.all()
        return {x: [_INVERSES[node.op](end, others[0].data) for end in ends]} if has_inverse else {}
    if node.op in ("cast", "round", "barrier"):
        return {x: ends}
    widest = ends if isinstance(ends, Ids) else (min(map(np.min, ends)), max(map(np.max, ends)))
    return dict.fromkeys(node.inputs[op.data], widest) if op.keeps_values else {}
