"""Refusing the sums that would wrap around in a runtime's 32 bits, for some input."""

import math

import numpy as np

from keras_qdq._graph import OPS, Graph, Kind, Node, shapes
from keras_qdq._targets.target import NARROW, Unsupported

_LARGEST_SUM = 2**31 - 1
_MOST_PRODUCTS = _LARGEST_SUM // 255**2
_WIDEN = "give it 16-bit activations, whose sums have 64 bits, with Rule(name, 'w8a16')"


def check_sums(graph: Graph) -> None:
    for node in graph.all_nodes():
        if OPS[node.op].kind is Kind.LINEAR:
            _check_linear_op(node)
        elif node.grid and node.op == "einsum":
            _check_product(node)
        elif node.grid and node.op in ("mean", "sum", "average_pool", "softmax"):
            _check_reduction(node)


def _check_linear_op(node: Node) -> None:
    """The worst input has its highest value at each positive weight, and its lowest elsewhere."""
    x, kernel, bias = node.inputs
    is_8_bit = not x.grid.is_wide if x.grid else "dynamic" in node.attrs
    if not (is_8_bit and kernel.grid) or kernel.is_grouped or kernel.grid.is_blank:
        return
    taps = kernel.data.size // bias.data.size
    if taps * 255**2 < 2**30:  # The bias has the other half.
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
    sizes, result = shapes.einsum_sizes(*node.inputs, **node.attrs)
    terms = shapes.product([size for label, size in sizes.items() if label not in result])
    if node.inputs[0].grid.is_wide or (terms and terms <= _MOST_PRODUCTS):
        return
    raise Unsupported(
        node,
        f"adds up {terms:,} products, which can overflow past {_MOST_PRODUCTS:,}. So {_WIDEN}."
        if terms
        else f"is a product over a free size, whose 8-bit sums can overflow past "
        f"{_MOST_PRODUCTS:,} values. Give that axis a fixed size, or {_WIDEN}.",
    )


def _check_reduction(node: Node) -> None:
    """Over a free size, a mean or a sum takes 64 bits."""
    (x,), attrs = node.inputs, node.attrs
    axes = attrs.get("axes", [attrs.get("axis")])
    terms = math.prod(attrs.get("window") or [x.shape[axis] or 0 for axis in axes])
    if terms > (most := 2**16 if x.grid.is_wide else 2**23):
        raise Unsupported(
            node,
            f"adds up {terms:,} values, and its kernel can overflow past {most:,}. Pool in two "
            f"steps{f', or {NARROW}' * x.grid.is_wide}.",
        )
