"""Applies rules to a graph, node by node."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from keras_qdq._graph.builder import Builder
from keras_qdq._graph.graph import Graph, Node, Value


class NodeRule(NamedTuple):
    ops: tuple[str, ...]
    apply: Callable[[Builder, Node], Any]
    """Returns the values that replace the node's outputs, or None if the rule does not apply."""


Rules: TypeAlias = Sequence[NodeRule | ModuleType]
"""A list of rules. A module in it stands for the module's public rules, from top to bottom."""


def rule(*ops: str) -> Callable[[Callable[[Builder, Node], Any]], NodeRule]:
    """Turns a function into a rule for the nodes with one of these ops."""
    return lambda apply: NodeRule(ops, apply)


def _each_rule(rules: Rules) -> Iterator[NodeRule]:
    for entry in rules:
        members = vars(entry).items() if isinstance(entry, ModuleType) else [("", entry)]
        yield from (x for name, x in members if isinstance(x, NodeRule) and name[:1] != "_")


def rewrite(
    graph: Graph, rules: Rules, target: Any = None, inputs: Mapping[Value, Value] | None = None
) -> Graph:
    """Returns a graph in which each node is replaced by the result of its first matching rule.

    A rule sees the node with its inputs already rewritten. The rules also apply to the nodes that a
    rule makes, and inside loops. `inputs` maps some of the graph's inputs to replacements.
    """
    by_op = collections.defaultdict(list)
    for own in _each_rule(rules):
        for op in own.ops:
            by_op[op].append(own.apply)
    readers = collections.Counter(x for node in graph.nodes for x in node.inputs)
    readers.update(graph.outputs)

    def finish(node: Node) -> list[Value]:
        for apply in by_op[node.op]:
            if (result := apply(Builder(node.origin, finish, readers, target), node)) is not None:
                return [result] if isinstance(result, Value) else result
        graphs = {k: rewrite(g, rules, target) for k, g in node.attrs.items() if type(g) is Graph}
        return (dataclasses.replace(node, attrs=node.attrs | graphs) if graphs else node).outputs

    values = dict(inputs or {})
    for node in (node for node in graph.nodes if node.op != "input"):
        operands = tuple(values.get(x, x) for x in node.inputs)
        same = node if operands == node.inputs else dataclasses.replace(node, inputs=operands)
        for old, new in zip(node.outputs, finish(same), strict=True):
            if new != old:
                values[old] = new
                readers[new] += readers[old]
    return Graph(graph.inputs, [values.get(y, y) for y in graph.outputs])
