"""Finds the shape that each tensor has for one example input."""

import contextlib
from collections.abc import Iterable, Sequence

from keras_qdq._graph import OPS, Builder, Graph, Value, graph_input
from keras_qdq._graph.graph import Shape


def example_shapes(graph: Graph, trials: Iterable[Sequence[Shape]]) -> dict[Value, Shape]:
    """Returns each tensor's shape, for the first input shapes in `trials` that fit the graph.

    A size that depends on the data stays None. The result is empty if no trial fits.
    """
    for input_shapes in trials:
        with contextlib.suppress(ValueError, IndexError):
            return {old: new.shape for old, new in _with_shapes(graph, input_shapes).items()}
    return {}


def _with_shapes(graph: Graph, input_shapes: Sequence[Shape]) -> dict[Value, Value]:
    pairs = zip(graph.inputs, input_shapes, strict=True)
    values = {x: graph_input(x.type._replace(shape=shape)) for x, shape in pairs}
    for node in graph.operations:
        inputs, results = [values.get(x, x) for x in node.inputs], node.outputs
        if node.op == "while":  # A loop's results have the types of its inputs.
            for name in ("condition", "body"):
                values |= _with_shapes(node.attrs[name], [x.shape for x in inputs])
            results = [graph_input(x.type) for x in inputs]
        elif OPS[node.op].shape:
            found = Builder(node.origin).redo(node, *inputs)
            results = found if isinstance(found, list) else [found]
        for old, new in zip(node.outputs, results, strict=True):
            if min((n for n in new.shape if n is not None), default=1) <= 0 and 0 not in old.shape:
                raise ValueError("The input is too small.")
            values[old] = new
    return values
