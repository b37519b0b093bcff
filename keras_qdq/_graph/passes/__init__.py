"""The passes that are the same for every target."""

from collections.abc import Hashable
from typing import Any

from keras_qdq._graph import OPS, Builder, Graph, Node, Value, rewrite, rule
from keras_qdq._graph.passes import epilogues, integer_ops, reshapes


def find_integer_ops(graph: Graph, target: Any) -> Graph:
    """Turns the float ops between `dequantize` and `quantize` nodes into ops on codes."""
    graph = rewrite(graph, [reshapes.drop_idle_node, reshapes.relu_as_clamp, integer_ops])
    graph = rewrite(graph, integer_ops.KERNEL_RULES, target)
    return simplify(rewrite(graph, [reshapes, epilogues]))


def simplify(graph: Graph) -> Graph:
    return merge_duplicates(rewrite(graph, [reshapes]))


def merge_duplicates(graph: Graph) -> Graph:
    """Merges the nodes that compute the same values."""
    seen: dict[Hashable, Node] = {}

    @rule(*OPS.keys() - {"input", "loop", "while", "island"})  # An island may draw random numbers.
    def reuse(b: Builder, node: Node) -> list[Value]:
        return seen.setdefault(_key(node), node).outputs

    return rewrite(graph, [reuse])


def _key(node: Node) -> Hashable:
    attrs: Any = sorted(node.attrs.items())
    if node.op == "constant":
        is_blank = node.grid and node.grid.is_blank  # Then its data is a placeholder.
        attrs = id(node) if is_blank else (node.digest, node.output.packed_bits)
    types = [(dtype, shape, grid and grid.key) for dtype, shape, grid in node.types]
    return node.op, node.inputs, repr(attrs), *types
