"""Rewriting a graph into the ops that a target has."""

from typing import NamedTuple

from keras_qdq._formats import SMALL_INTEGERS
from keras_qdq._graph import OPS, Builder, Graph, Kind, Node, Origin, Value, ops_of, rewrite, rule
from keras_qdq._graph.passes import simplify
from keras_qdq._targets.overflow import check_sums
from keras_qdq._targets.recipes import Recorder
from keras_qdq._targets.target import Target, Unsupported


def lower(graph: Graph, target: Target) -> Graph:
    """Afterwards, the target's support table covers every node. If it can't, this raises."""
    if target.kernels:
        check_sums(graph)
    graph = rewrite(rewrite(graph, target.early_rules, target), [_follow_recipe], target)
    graph = simplify(rewrite(graph, [*target.rules, _fall_back_to_float], target))
    for node in graph.all_nodes():
        if lack := target.lacks(node):
            what = f"needs {lack}, which {target.runtime} does not have"
            is_pixels = any(x.dtype in SMALL_INTEGERS and not x.grid for x in node.inputs)
            raise Unsupported(
                node,
                f"{what}. The layer reads {node.inputs[0].dtype}. Put the Rescaling, or a cast to "
                "float, before it; or make the input int32, if it holds ids."
                if is_pixels
                else f"{what}. Replace the layer.",
            )
    return graph


@rule(*ops_of(Kind.KERNEL, Kind.INTERPOLATION))
def _follow_recipe(b: Builder, node: Node) -> Value | None:
    if not (node.grid and node.op in b.target.recipes):
        return None
    attrs = {"shapes": tuple(x.shape for x in node.inputs), **node.attrs}
    recorder = Recorder(node.origin._replace(is_exact=True), target=b.target)
    return b.target.recipes[node.op](recorder, *node.inputs, grid=node.grid, **attrs)


@rule(*ops_of(Kind.MOVE, Kind.SELECTION, Kind.INTERPOLATION, Kind.KERNEL, Kind.INSPECTION))
def _fall_back_to_float(b: Builder, node: Node) -> list[Value] | None:
    if not (any(x.grid for x in node.inputs) and b.target.lacks(node)):
        return None
    return in_float(b, node)


def in_float(b: Builder, node: Node) -> list[Value]:
    """Computes an integer node in float. The report then lists it among the float ops."""
    b.origin = b.origin._replace(is_exact=False)
    types = [type.on(None) if type.grid else type for type in node.types]
    results = b.node(node.op, list(map(b.floats, node.inputs)), types, node.attrs)
    return [b.quantize(y, grid=node.grid) if node.grid else y for y in results]


class FloatOp(NamedTuple):
    name: str
    """The op's name in the file."""
    origin: Origin


def float_ops(graph: Graph, target: Target) -> list[FloatOp]:
    """Lists the ops of a lowered graph that compute in float."""
    computing, moving = list[FloatOp](), list[FloatOp]()
    for node in (node for node in graph.all_nodes() if not node.origin.is_exact):
        kind = OPS[node.op].kind
        has_floats = not node.grid and any(
            x.dtype == "float32" for x in (*node.inputs, node.output)
        )
        if node.op == "island":
            computing += [FloatOp(name, node.origin) for name in node.attrs["island"].float_ops]
        elif has_floats and node.op != "shape" and kind not in target.unlisted_kinds:
            op = FloatOp(target.name_of(node), node.origin)
            (moving if kind is Kind.MOVE else computing).append(op)
    # A move of floats is the fault of the op that made them or that needs them, if there is one.
    return computing or moving
