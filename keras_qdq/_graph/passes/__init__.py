"""The passes that are the same for every target."""

from typing import Any

from keras_qdq._graph import Graph, rewrite
from keras_qdq._graph.passes import duplicates, epilogues, integer_kernels, integer_moves, reshapes


def find_integer_ops(graph: Graph, target: Any) -> Graph:
    """Turns the float ops between `dequantize` and `quantize` nodes into ops on codes."""
    graph = rewrite(graph, [reshapes.relu_as_clamp, *integer_moves.RULES])
    graph = rewrite(graph, integer_kernels.RULES, target)
    return simplify(rewrite(graph, [*reshapes.RULES, *epilogues.RULES]))


def simplify(graph: Graph) -> Graph:
    return duplicates.merge(rewrite(graph, reshapes.RULES))
