"""The passes that are the same for every target."""

from typing import Any

from keras_qdq._graph.graph import Graph
from keras_qdq._graph.passes import duplicates, epilogues, integer_kernels, integer_moves, reshapes
from keras_qdq._graph.rewriting import rewrite


def find_integer_ops(graph: Graph, target: Any) -> Graph:
    """Turns the float ops between `dequantize` and `quantize` nodes into ops on codes."""
    graph = rewrite(rewrite(graph, integer_moves.RULES), integer_kernels.RULES, target)
    return simplify(rewrite(graph, [*reshapes.RULES, *epilogues.RULES]))


def simplify(graph: Graph) -> Graph:
    return duplicates.merge(rewrite(graph, reshapes.RULES))
