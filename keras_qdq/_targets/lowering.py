"""Rewrites a graph into the ops that a target has, and refuses sums that would overflow."""

import math
from typing import NamedTuple

import numpy as np

from keras_qdq._formats import SMALL_INTEGERS
from keras_qdq._graph import OPS, Builder, Graph, Kind, Node, Origin, Value, ops_of, rewrite, rule
from keras_qdq._graph.passes import simplify
from keras_qdq._graph.shapes import einsum_sizes, product
from keras_qdq._targets.recipes import Recorder
from keras_qdq._targets.target import NARROW, Target, Unsupported

_LARGEST_SUM = 2**31 - 1
_MOST_PRODUCTS = _LARGEST_SUM // 255**2
_WIDEN = "give it 16-bit activations, whose sums have 64 bits, with Rule(name, 'w8a16')"


def lower(graph: Graph, target: Target) -> Graph:
    """Returns a graph whose nodes are all in the target's support table, or raises an error."""
    if target.kernels:
        _check_sums(graph)
    graph = rewrite(rewrite(graph, target.early_rules, target), [_follow_recipe], target)
    graph = simplify(rewrite(graph, [*target.rules, _fall_back_to_float], target))
    if target.late_rules:
        graph = simplify(rewrite(graph, target.late_rules, target))
    for node in graph.all_operations():
        if lack := target.lacks(node):
            cure = "Replace the layer."
            if any(x.dtype in SMALL_INTEGERS and not x.grid for x in node.inputs):
                cure = f"The layer reads {node.inputs[0].dtype}. Put the Rescaling, or a cast to "
                cure += "float, before it; or make the input int32, if it holds ids."
            raise Unsupported(node, f"needs {lack}, which {target.runtime} does not have. {cure}")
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
    pairs = zip(results, node.types, strict=True)
    return [b.quantize(y, grid=type.grid) if type.grid else y for y, type in pairs]


class FloatOp(NamedTuple):
    name: str
    """The op's name in the file."""
    origin: Origin


def float_ops(graph: Graph, target: Target) -> list[FloatOp]:
    """Lists the ops of a lowered graph that compute in float."""
    computing, moving = list[FloatOp](), list[FloatOp]()
    for node in (node for node in graph.all_operations() if not node.origin.is_exact):
        kind, tensors = OPS[node.op].kind, (*node.inputs, node.output)
        has_floats = not (node.grid or "dynamic" in node.attrs)
        has_floats &= any(x.dtype == "float32" for x in tensors)
        if node.op == "island":
            computing += [FloatOp(name, node.origin) for name in node.attrs["island"].float_ops]
        elif has_floats and node.op != "shape" and kind not in target.unlisted_kinds:
            op = FloatOp(target.name_of(node), node.origin)
            (moving if kind is Kind.MOVE else computing).append(op)
    # Moves of floats are listed only if no op computes in float, since such an op explains them.
    return computing or moving


def _check_sums(graph: Graph) -> None:
    """Refuses the sums that would wrap around in a runtime's 32 bits, for some input."""
    for node in graph.all_operations():
        if OPS[node.op].kind is Kind.LINEAR:
            _check_linear_op(node)
        elif node.grid and node.op == "einsum":
            _check_product(node)
        elif node.grid and node.op in ("mean", "sum", "average_pool", "softmax"):
            _check_reduction(node)


def _check_linear_op(node: Node) -> None:
    """Refuses a linear op whose 32-bit sums overflow for the worst possible input.

    That input has its highest value at each positive weight, and its lowest value elsewhere.
    """
    x, kernel, bias = node.inputs
    is_8_bit = not x.grid.is_wide if x.grid else "dynamic" in node.attrs
    if not (is_8_bit and kernel.grid) or kernel.is_grouped or kernel.grid.is_blank:
        return
    taps = kernel.data.size // bias.data.size
    if taps * 255**2 < 2**30:  # The other half of the accumulator is for the bias.
        return
    steps = kernel.data - kernel.grid.broadcast(kernel.shape)[1].astype(np.int16)
    steps = steps.reshape(taps, -1).T if node.op == "depthwise" else steps.reshape(-1, taps)
    rising, falling = (np.maximum(s, 0).sum(axis=1, dtype=np.float64) for s in (steps, -steps))
    low, high, offset = -255, 255, 0.0
    if x.grid:
        low, high = -128 - x.grid.zero_point, 127 - x.grid.zero_point
        offset = bias.data / (float(x.grid.scale) * kernel.grid.scale)
    ends = rising * high - falling * low + offset, rising * low - falling * high + offset
    if np.abs(ends).max() > _LARGEST_SUM:
        raise Unsupported(
            node,
            f"adds up {taps:,} products, which can overflow the runtime's 32 bits. Split its input "
            f"among several layers and add their results, or {_WIDEN}.",
        )


def _check_product(node: Node) -> None:
    sizes, result = einsum_sizes(*node.inputs, **node.attrs)
    terms = product([size for label, size in sizes.items() if label not in result])
    if node.inputs[0].grid.is_wide or (terms and terms <= _MOST_PRODUCTS):
        return
    raise Unsupported(
        node,
        f"adds up {terms:,} products, and a sum of more than {_MOST_PRODUCTS:,} can overflow. "
        f"To avoid that, {_WIDEN}."
        if terms
        else f"is a product over a free size, whose 8-bit sums can overflow past "
        f"{_MOST_PRODUCTS:,} values. Give that axis a fixed size, or {_WIDEN}.",
    )


def _check_reduction(node: Node) -> None:
    """Refuses a reduction over too many values. Over a free size, a mean or sum uses 64 bits."""
    (x,), attrs = node.inputs, node.attrs
    axes = attrs.get("axes", [attrs.get("axis")])
    terms = math.prod(attrs.get("window") or [x.shape[axis] or 0 for axis in axes])
    if terms > (most := 2**16 if x.grid.is_wide else 2**23):
        raise Unsupported(
            node,
            f"adds up {terms:,} values, and its kernel can overflow past {most:,}. Pool in two "
            f"steps{f', or {NARROW}' * x.grid.is_wide}.",
        )
