"""The first and the last passes for an ONNX file, which allow for what its runtime fuses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_qdq._graph import ELEMENTWISE, OPS, Builder, Kind, ops_of, rewrite, rule
from keras_qdq._graph.graph import Graph, Node, Value, nodes_behind
from keras_qdq._graph.passes import merge_duplicates, reshapes, simplify
from keras_qdq._targets.onnxruntime.linear import fold_weight
from keras_qdq._targets.rules.convolutions import ON_IMAGES, channels_first, channels_last

_REDUCTIONS = ("mean", "sum", "reduce_max", "reduce_min")


@rule("quantize")
def accept_single_step(b: Builder, node: Node) -> Value | None:
    """Marks the float ops before a quantizer as one integer op, if a runtime can fuse them.

    By ONNX's specification every operator computes in float, and a runtime fuses what it can. So
    float ops count as one integer op if they lead from codes to codes, and if at most one of them
    combines many values.
    """

    def may_belong(own: Node) -> bool:
        is_fusable = OPS[own.op].kind not in (Kind.LINEAR, Kind.STRUCTURE)
        return is_fusable and own.origin.may_be_integer and not own.origin.is_exact

    def float_producer(x: Value) -> Node | None:
        is_inside = x.dtype == "float32" or (x.dtype == "bool" and x.node.origin == node.origin)
        return x.node if is_inside and x.op not in ("dequantize", "constant") else None

    step = nodes_behind(node.inputs, float_producer, lambda own: own.inputs * may_belong(own))
    combining = [n for n in step if n.op not in ELEMENTWISE and not OPS[n.op].keeps_values]
    if not step or not all(map(may_belong, step)) or len(combining) > 1:
        return None
    values: dict[Value, Value] = {}
    for own in step:
        inputs, origin = [values.get(x, x) for x in own.inputs], own.origin._replace(is_exact=True)
        copy = dataclasses.replace(own, inputs=tuple(inputs), origin=origin)
        values.update(zip(own.outputs, copy.outputs, strict=True))
    return b.redo(node, values[node.inputs[0]])


def with_channels_first(graph: Graph, integer_io: bool, folds_weights: bool = True) -> Graph:
    """Gives images their channels first, and puts barriers before float ops.

    An ONNX file always takes and returns floats, whatever `integer_io` is.
    """
    graph = rewrite(graph, [_put_channels_first, _delay_transpose, reshapes.merge_transposes])
    rules = [*[_fold_weight] * folds_weights, _keep_float, _keep_both_grids]
    return merge_duplicates(rewrite(simplify(graph), rules))


@rule(*ON_IMAGES)
def _put_channels_first(b: Builder, node: Node) -> Value | None:
    if node.attrs.get("channels_first"):
        return None
    x, *others = node.inputs
    if OPS[node.op].kind is Kind.LINEAR:
        kernel, last = others[0], x.rank - 1
        codes = kernel.node.inputs[0] if kernel.op == "dequantize" else kernel
        ends = (0, last) if node.op == "conv" else (last, 0)
        moved = b.rearranged(b.transpose(codes, axes=(*ends, *range(1, last))))
        others[0] = moved if kernel.grid else b.floats(moved)
    return channels_last(b, b.redo(node, channels_first(b, x), *others, channels_first=True))


def _was_channels_first(x: Value) -> bool:
    return x.op == "transpose" and x.rank > 3 and x.node.attrs["axes"] == (0, *range(2, x.rank), 1)


@rule(*ELEMENTWISE, *_REDUCTIONS, "concatenate", "pad", "slice")
def _delay_transpose(b: Builder, node: Node) -> Value | None:
    """Moves a transpose to after the node, so that transposes between two convolutions cancel."""
    inputs, attrs = list(node.inputs), dict(node.attrs)
    data = {"select": slice(None), "pad": slice(1)}.get(node.op, OPS[node.op].data)
    rank = max(x.rank for x in inputs[data])
    if not any(x.rank == rank and _was_channels_first(x) for x in inputs[data]):
        return None
    if any(x.data is None and x.rank < rank for x in inputs[data]):
        return None
    order = [0, rank - 1, *range(1, rank - 1)]
    if node.op in ("pad", "slice"):
        inputs[1:] = [b.gather(own, order, axis=0) if own.rank else own for own in inputs[1:]]
    if "strides" in attrs:
        attrs["strides"] = tuple(attrs["strides"][axis] for axis in order)
    if "axis" in attrs:
        attrs["axis"] = order.index(attrs["axis"])
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(map(order.index, attrs["axes"])))
    inputs[data] = [_moved(b, x, order) for x in inputs[data]]
    y = b.redo(node, *inputs, **attrs)
    if y.rank == rank:
        return channels_last(b, y)
    kept = [axis for axis in order if axis not in node.attrs["axes"]]
    return b.transpose(y, axes=tuple(np.argsort(kept).tolist()))


def _moved(b: Builder, x: Value, order: Sequence[int]) -> Value:
    if x.data is None:
        return channels_first(b, x)
    if x.data.size == 1:
        return x
    whole = b.reshape(x, [1] * (len(order) - x.rank) + list(x.shape))
    return b.rearranged(channels_first(b, whole))


@rule("dequantize")
def _fold_weight(b: Builder, node: Node) -> Value | None:
    return None if node.inputs[0].data is None else fold_weight(b, *node.inputs)


@rule("island", *OPS.keys() - ops_of(Kind.INSPECTION, Kind.CONVERSION, Kind.STRUCTURE))
def _keep_float(b: Builder, node: Node) -> Any:
    """Puts a barrier between a DequantizeLinear and a float op that reads it.

    Otherwise ONNX Runtime would quantize that op by its own rules.
    """
    operands = node.inputs[OPS[node.op].data]
    if node.origin.is_exact or not any(x.op == "dequantize" for x in operands):
        return None
    inputs = list(node.inputs)
    inputs[OPS[node.op].data] = [b.barrier(x) if x.op == "dequantize" else x for x in operands]
    return b.finish(dataclasses.replace(node, inputs=tuple(inputs)))


@rule("quantize")
def _keep_both_grids(b: Builder, node: Node) -> Value | None:
    """Puts a barrier between two consecutive quantizers.

    Otherwise ONNX Runtime would merge them into one quantizer with a new scale.
    """
    (x,) = node.inputs
    return b.redo(node, b.barrier(b.dequantize(x))) if x.grid and x.op != "as_codes" else None
