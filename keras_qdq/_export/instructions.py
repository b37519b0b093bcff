"""Estimates the number of instructions that one inference takes on a Cortex-M4.

The work of a graph is counted by kind, and each kind has a price in instructions. The prices are a
least-squares fit to counts from the emulator, with GCC 12.2 at -O2, and with CMSIS-NN for TFLite
Micro. tests/arm/test_cortex_m.py fails if the prices for plain C are out of date.
"""

import collections
import math

from keras_qdq._graph import OPS, Graph, Kind, Node, Value
from keras_qdq._targets.target import Target

_PRICES: dict[str, tuple[float, float]] = {
    "16-bit conv products": (3.9, 1.56),
    "16-bit conv results": (31.8, 67.2),
    "16-bit dense products": (2.87, 4.51),
    "16-bit dense results": (47.7, 108),
    "16-bit depthwise products": (15.6, 9.5),
    "16-bit depthwise results": (0, 217),
    "16-bit function values": (35.4, 49.4),
    "16-bit pairs of values": (58.1, 55.3),
    "16-bit products of activations": (26.8, 4.46),
    "16-bit softmax": (151, 58.7),
    "conv products": (0.966, 1.58),
    "conv results": (16.4, 40.6),
    "dense products": (1.9, 1.9),
    "dense results": (20.2, 58.6),
    "depthwise products": (6.85, 8.56),
    "depthwise results": (0, 0),
    "function values": (15.1, 52.1),
    "moved values": (16.5, 4.68),
    "odd packed conv products": (0.96, 0.643),
    "odd packed dense products": (4.75, 2.89),
    "odd packed depthwise products": (0.142, 0),
    "ops": (247, 289),
    "packed conv products": (0.693, 0.643),
    "packed dense products": (3.1, 2.89),
    "packed depthwise products": (0.245, 0),
    "packed values": (22.1, 0),
    "packed values at the ends": (39.5, 0),
    "packed values of linear layers": (12.5, 0),
    "pairs of values": (27.5, 70.2),
    "products of activations": (15.5, 6.97),
    "reduced values": (9.3, 175),
    "softmax": (149, 520),
    "values in patches": (10.1, 11.7),
    "values under average_pool": (7.35, 7.93),
    "values under max_pool": (13.5, 11),
}
"""Instructions for one unit of each kind of work: in plain C, and in TFLite Micro."""


def estimate_instructions(graph: Graph, target: Target) -> float:
    """Returns the estimate for a graph that has its integer ops but is not lowered yet."""
    column = target.format != "c"
    return sum(_PRICES[kind][column] * n for kind, n in count_work(graph).items())


def count_work(graph: Graph) -> collections.Counter[str]:
    work = collections.Counter[str]()
    for node in graph.operations:
        if node.op == "loop":
            turns = node.inputs[0].shape[1] or 1
            work.update({kind: n * turns for kind, n in count_work(node.attrs["body"]).items()})
        elif node.op not in ("reshape", "expand_dims", "squeeze") and node.inputs:
            work.update(_work_of(node), ops=1)
    return work


def _work_of(node: Node) -> dict[str, int]:
    x, results = node.inputs[0], _size(node.output)
    packed = sum(_size(y) for y in (x, node.output) if _is_narrow(y))
    if node.op in ("quantize", "dequantize") and not (x.grid and node.grid):
        return {"packed values at the ends": packed}  # The model takes and returns integers.
    wide = "16-bit " * bool(x.grid and x.grid.is_wide)
    if node.op in ("dense", "conv", "depthwise", "transposed"):
        return _work_of_linear(node, wide) | {"packed values of linear layers": packed}
    if node.op in ("einsum", "matmul"):
        work = {f"{wide}products of activations": results * (x.shape[-1] or 1)}
    elif node.op in ("average_pool", "max_pool"):
        work = {f"values under {node.op}": results * math.prod(node.attrs["window"])}
    elif node.op == "softmax":
        work = {f"{wide}softmax": results}
    elif OPS[node.op].kind is Kind.MOVE:
        work = {"moved values": results}
    elif _size(x) > results:
        work = {"reduced values": _size(x)}
    else:
        work = {wide + ("function values" if len(node.inputs) == 1 else "pairs of values"): results}
    return work | {"packed values": packed}


def _work_of_linear(node: Node, wide: str) -> dict[str, int]:
    (x, kernel, _), results = node.inputs, _size(node.output)
    channels = kernel.shape[-1 if node.op == "depthwise" else 0] or 1
    pixels = _size(x) // (x.shape[-1] or 1) if node.op == "transposed" else results // channels
    kind = "depthwise" if node.op == "depthwise" else "dense" if pixels == 1 else "conv"
    products = pixels * _size(kernel)
    work = {f"{wide}{kind} products": products, f"{wide}{kind} results": results}
    if kind == "conv" and math.prod(n or 1 for n in kernel.shape[1:-1]) > 1:
        work["values in patches"] = products // channels
    if _is_narrow(kernel):
        speed = "" if kernel.grid.element.num_bits in (2, 4) else "odd "
        work |= {f"{speed}packed {kind} products": products}
    return work


def _is_narrow(x: Value) -> bool:
    return bool(x.grid and x.grid.element.num_bits < 8)


def _size(x: Value) -> int:
    return math.prod(n or 1 for n in x.shape)
