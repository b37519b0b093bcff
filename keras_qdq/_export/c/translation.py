"""Translates a lowered graph into calls of the C kernels.

A move that strides can express needs no call: its result is a view of its operand's buffer.
"""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_qdq._export.c import constants, windows
from keras_qdq._export.c.call_list import CallList, constant_tensor, new_tensor, zero_point_of
from keras_qdq._export.c.calls import Repeat, Struct, Tensor, stored_bits
from keras_qdq._export.c.walks import walk
from keras_qdq._graph import OPS, Graph, Kind, Node, Type, Value, shapes
from keras_qdq._targets.c import kernels
from keras_qdq._targets.floats import as_float64

_OPERATORS = """add:Plus subtract:Minus multiply:Times floor_divide:FloorDivide modulo:Modulo
    divide:Divide maximum:Max minimum:Min equal:Equal not_equal:NotEqual less:Less greater:Greater
    less_equal:LessEqual greater_equal:GreaterEqual logical_and:Both logical_or:Either
    reduce_max:Max reduce_min:Min any:Either all:Both sum:Plus"""
OPERATORS = dict(pair.split(":") for pair in _OPERATORS.split())
"""The binary C function on integers for each op. The float versions have the prefix `Float`."""
_LARGE_MAP_BYTES = 1024
_Handler = Callable[..., Tensor | list[Tensor]]
_HANDLERS: dict[str, _Handler] = {}


def _handles(ops: str) -> Callable[[_Handler], _Handler]:
    """Registers a function as the handler of `ops`, whose names are separated by whitespace.

    A handler takes the `CallList`, the node and its operands, and returns the node's results.
    """

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(ops.split(), handler))
        return handler

    return register


def translate(calls: CallList, graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
    """Appends the calls for a graph, and returns its outputs."""
    tensors = dict(zip(graph.inputs, inputs, strict=True))
    readers = collections.Counter([*graph.outputs, *(x for n in graph.nodes for x in n.inputs)])
    shared = {tensor.buffer for tensor in inputs}

    def tensor_of(x: Value) -> Tensor:
        if x not in tensors:
            tensors[x] = constant_tensor(x.data, x.type)
        return tensors[x]

    for node in graph.operations:
        calls.layer, calls.op = node.origin.layer, node.op
        is_linear = OPS[node.op].kind is Kind.LINEAR  # Its weights go into its settings.
        operands = list(map(tensor_of, node.inputs[: 1 if is_linear else None]))
        calls.spent = {x.buffer for x in operands if x.buffer.is_in_arena} - shared
        results = _HANDLERS[node.op](calls, node, *operands)
        results = [results] if isinstance(results, Tensor) else results
        tensors.update(zip(node.outputs, results, strict=True))
        shared |= {tensors[y].buffer for y in node.outputs if readers[y] > 1}
    calls.op, calls.spent = "copy", set()
    return list(map(tensor_of, graph.outputs))


@_handles("reshape expand_dims squeeze barrier")
def _reshape(calls: CallList, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    return calls.reshaped(x, node.output.shape)


@_handles("transpose reverse broadcast slice")
def _view(calls: CallList, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    match node.op:
        case "transpose":
            return x.seen_as(x.places.transpose(node.attrs["axes"]))
        case "reverse":
            return x.seen_as(np.flip(x.places, node.attrs["axis"]))
        case "broadcast":
            return x.seen_as(np.broadcast_to(x.places, node.output.shape))  # type: ignore[arg-type]
    bounds = (own.data.tolist() for own in node.inputs[1:])
    return x.seen_as(x.places[*shapes.index_of(*bounds, **node.attrs), ...])


@_handles("concatenate stack")
def _join(calls: CallList, node: Node, *parts: Tensor) -> Tensor:
    y, axis = new_tensor(node.output.type), node.attrs["axis"]
    if node.op == "stack":
        parts = tuple(x.seen_as(np.expand_dims(x.places, axis)) for x in parts)
    ends = np.cumsum([x.places.shape[axis] for x in parts])
    for x, share in zip(parts, np.split(y.places, ends[:-1], axis), strict=True):
        calls.copy(x, y.seen_as(share))
    return y


@_handles("pad")
def _pad(calls: CallList, node: Node, x: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    y, widths = calls.copy(fill, new_tensor(node.output.type)), node.inputs[1].data
    middle = (slice(n, n + size) for (n, _), size in zip(widths, x.places.shape, strict=True))
    calls.copy(x, y.seen_as(y.places[tuple(middle)]))
    return y


@_handles("gather")
def _gather(calls: CallList, node: Node, x: Tensor, ids: Tensor) -> Tensor:
    axis, y = node.attrs.get("axis", 0), new_tensor(node.output.type)
    outer, size = x.places.shape[:axis], x.places.shape[axis]
    rows = calls.reshaped(x, (*outer, size, -1))
    choices = Struct(
        "Choices", {"size": size, "stride": rows.places.strides[-2] // x.places.itemsize}
    )
    first_row = np.expand_dims(rows.places[..., 0, :], tuple(range(axis, axis + ids.places.ndim)))
    tensors = [y.seen_as(y.places.reshape(*outer, *ids.places.shape, -1)), rows.seen_as(first_row)]
    calls.walk("Gather", [*tensors, ids.seen_as(ids.places[..., None])], choices, whole_lines=True)
    return y


@_handles("cast as_codes quantize dequantize")
def _convert(calls: CallList, node: Node, x: Tensor) -> Tensor:
    (source,), y = node.inputs, node.output.type
    if source.dtype == "uint8":
        x = calls.map("CopyUnsigned", y if y.grid else y._replace(dtype="int16"), x)
    if y.dtype == "float32":
        scale = source.grid.scale if node.op == "dequantize" else 1
        x = x if node.op == "dequantize" else x._replace(zero_point=0)
        settings = Struct("Scale", {"scale": float(scale), "low": 0, "high": 0})
        return calls.map("Dequantize", y, x, settings=settings)
    if node.op == "as_codes" and x.buffer.bits != stored_bits(y):
        x = calls.map("Copy", y._replace(grid=None), x)
    if node.op != "quantize":  # C kernels read integers of any width, so no copy is needed.
        is_float = source.dtype == "float32"
        return calls.map("Truncate", y, x) if is_float else x._replace(zero_point=zero_point_of(y))
    ends = constants.limits(node.output.grid)
    if source.dtype == "int32":
        return calls.map("QuantizeIntegers", y, x, settings=constants.thresholds(node.output.grid))
    if not source.grid:
        settings = Struct("Scale", {"scale": float(node.output.grid.scale), **ends})
        return calls.map("Quantize", y, x, settings=settings)
    factor = kernels.sum_factor(*constants.live_grids(node))
    return calls.map("Requantize", y, x, settings=constants.rescaling(factor, ends))


def _operator(node: Node, op: str | None = None) -> Struct:
    name = "Float" * (node.inputs[0].dtype == "float32") + OPERATORS[op or node.op]
    return Struct("Operator", {"function": name})


@_handles("""add subtract multiply divide floor_divide modulo maximum minimum logical_and logical_or
    equal not_equal less less_equal greater greater_equal""")
def _pair(calls: CallList, node: Node, a: Tensor, b: Tensor) -> Tensor:
    function, settings = "Combine", _operator(node)
    if node.grid and node.op in ("add", "subtract"):
        function, settings = "Add", constants.weighting(node)
    elif node.grid and node.op == "multiply":
        factor = kernels.product_factor(*constants.live_grids(node))
        ends = constants.limits(node.grid, node.attrs.get("clamp"))
        function, settings = "Multiply", constants.rescaling(factor, ends)
    return calls.map(function, node.output.type, a, b, settings=settings)


@_handles("clamp")
def _clamp(calls: CallList, node: Node, x: Tensor) -> Tensor:
    type = node.output.type
    if node.grid:
        ends = constants.limits(node.grid, node.attrs["clamp"])
        return calls.map("Saturate", type, x, settings=Struct("Limits", ends))
    for op, end in zip(("maximum", "minimum"), node.attrs["clamp"], strict=True):
        if math.isfinite(end):
            bound = constant_tensor(np.asarray(end, type.dtype), type)
            x = calls.map("Combine", type, x, bound, settings=_operator(node, op))
    return x


@_handles("select")
def _select(calls: CallList, node: Node, *operands: Tensor) -> Tensor:
    return calls.map("Select", node.output.type, *operands)


@_handles("table")
def _table(calls: CallList, node: Node, x: Tensor) -> Tensor:
    settings = constants.table(node)
    function = "LookUp" if settings.type == "Table" else "Interpolate"
    return calls.map(function, node.output.type, x, settings=settings)


@_handles("sum mean masked_mean sum_of_squares mean_of_squares reduce_max reduce_min any all")
def _reduction(calls: CallList, node: Node, *operands: Tensor) -> Tensor:
    if node.op in ("sum", "mean", "reduce_max") and _pools_a_large_map(node, operands[0]):
        return _running_reduction(calls, node, operands[0])
    lines, y = [calls.as_lines(x, node.attrs["axes"]) for x in operands], node.output.type
    if not node.grid or node.op.startswith("reduce"):
        return calls.reduce("Fold", y, *lines, settings=_operator(node))
    (x, result), ends = constants.live_grids(node), constants.limits(node.grid)
    count = lines[0].places.shape[-1] if node.op.startswith("mean") else 1
    if node.op.endswith("squares"):
        settings = constants.rescaling(kernels.product_factor(x, x, result, count), ends, True)
        return calls.reduce("DotProduct", y, *lines * 2, settings=settings)
    function, count = ("MaskedMean", kernels.MEAN_FRACTION) if lines[1:] else ("Sum", count)
    settings = constants.rescaling(kernels.sum_factor(x, result, count), ends)
    return calls.reduce(function, y, *lines, settings=settings)


def _pools_a_large_map(node: Node, x: Tensor) -> bool:
    totals, is_over_channels = (
        shapes.product(node.output.shape) or 0,
        x.places.ndim - 1 in node.attrs["axes"],
    )
    is_large = x.buffer.size_bytes >= max(_LARGE_MAP_BYTES, 8 * totals)
    return (
        bool(node.grid)
        and x.is_whole
        and x.buffer.is_in_arena
        and is_large
        and not is_over_channels
    )


def _running_reduction(calls: CallList, node: Node, x: Tensor) -> Tensor:
    """Reduces `x` with a running total per result, so that `x` can be computed in strips."""
    shape = shapes.reduce(node.inputs[0], node.attrs["axes"], keepdims=True)
    totals, is_maximum = new_tensor(type := Type("int32", shape)), node.op == "reduce_max"
    calls.copy(constant_tensor(np.asarray(-(2**16) * is_maximum, np.int32), type), totals)
    function = "AccumulateMaximum" if is_maximum else "Accumulate"
    call = walk(calls.layer, calls.op, function, [totals, x], shape=x.places.shape)
    reads = [*call.operands, call.result]  # The totals are an operand too.
    calls.statements.append(dataclasses.replace(call, operands=reads, accumulates=True))
    y, totals = node.output.type, calls.reshaped(totals, node.output.shape)
    if is_maximum:
        return calls.map("Copy", y, totals)
    count = x.places.size // totals.places.size if node.op == "mean" else 1
    source, result = constants.live_grids(node)
    factor = kernels.sum_factor(source, result, count)
    settings = constants.rescaling(factor, constants.limits(node.output.grid))
    return calls.map("Requantize", y, totals, settings=settings)


@_handles("einsum")
def _product(calls: CallList, node: Node, *operands: Tensor) -> Tensor:
    *terms, result = shapes.einsum_labels(node.attrs["equation"], [x.rank for x in node.inputs])
    sizes, _ = shapes.einsum_sizes(*node.inputs, **node.attrs)
    summed, lines = [label for label in terms[0] if label not in result], []
    for x, term in zip(operands, terms, strict=True):
        labels = [*term, *(label for label in result if label not in term)]
        places = x.places.reshape(*x.places.shape, *[1] * (len(labels) - len(term)))
        places = places.transpose([labels.index(label) for label in (*result, *summed)])
        shape = (*places.shape[: len(result)], *(sizes[label] for label in summed))
        lines.append(
            calls.reshaped(x.seen_as(np.broadcast_to(places, shape)), (*shape[: len(result)], -1))
        )
    grid, factor = node.output.grid, kernels.product_factor(*constants.live_grids(node))
    settings = constants.rescaling(factor, constants.limits(grid), grid.is_wide)
    function = "DotProduct" + "OfBytes" * all(x.buffer.bits == 8 for x in operands)
    return calls.reduce(function, node.output.type, *lines, settings=settings)


@_handles("softmax")
def _softmax(calls: CallList, node: Node, x: Tensor) -> Tensor:
    y = new_tensor(node.output.type)
    lines = [calls.as_lines(own, [node.attrs["axis"]]) for own in (y, x)]
    calls.walk("Softmax", lines, constants.exponentials(node), whole_lines=True)
    return y


@_handles("top_k arg_max arg_min")
def _rank(calls: CallList, node: Node, x: Tensor) -> list[Tensor]:
    lines, results = (
        calls.as_lines(x, node.attrs.get("axes", [-1])),
        list(map(new_tensor, node.types)),
    )
    fields = {"count": node.attrs.get("k", 1), "takes_smallest": node.op == "arg_min"}
    for y in results:
        ranking = Struct("Ranking", {**fields, "gives_indices": y is results[-1]})
        rows = y.seen_as(y.places.reshape(*lines.places.shape[:-1], -1))
        calls.walk("TopK", [rows, lines], ranking, whole_lines=True, shape=lines.places.shape)
    return results


@_handles("resize_bilinear")
def _resize(calls: CallList, node: Node, x: Tensor, _: Tensor) -> Tensor:
    y, positions = new_tensor(node.output.type), []
    for axis, shape in ((1, (-1, 1, 1)), (2, (-1, 1))):
        old, new = (own.places.shape[axis] for own in (x, y))
        at = np.clip(kernels.pixel_positions(as_float64(old), as_float64(new)), 0, old - 1)
        whole = np.asarray(at * kernels.PIXEL_FRACTION, np.int32).reshape(shape)
        positions.append(constant_tensor(whole, Type("int32", ())))
    strides = (stride // x.places.itemsize for stride in x.places.strides[1:3])
    image = Struct("Image", dict(zip(("row_stride", "column_stride"), strides, strict=True)))
    corner = x.seen_as(x.places[:, :1, :1])
    return calls.walk("ResizeBilinear", [y, corner, *positions], image, whole_lines=True)


@_handles("dense conv depthwise max_pool average_pool")
def _slide(calls: CallList, node: Node, x: Tensor) -> Tensor:
    is_pool, y = node.op.endswith("pool"), new_tensor(node.output.type)
    make = windows.pooling if is_pool else windows.linear
    calls.statements.append(make(node, calls.whole(x), y))
    return y


@_handles("loop")
def _loop(calls: CallList, node: Node, *operands: Tensor) -> list[Tensor]:
    count, graph, attrs = node.attrs["sequences"], node.attrs["body"], node.attrs
    y, *states = map(new_tensor, node.types)
    frames = [new_tensor(x.type) for x in graph.inputs[:count]]
    calls.assign(states, list(operands[count:]))
    body, length = CallList(layer=calls.layer), operands[0].places.shape[1]

    def by_time(x: Tensor, direction: int = 1) -> Tensor:
        return x.seen_as(np.moveaxis(x.places, 1, 0)[::direction])

    def copy_frame(to: Tensor, source: Tensor) -> None:
        shape = np.broadcast_shapes(to.places.shape, source.places.shape)
        call = walk(calls.layer, "copy", "Copy", [to, source], shape=shape)
        accesses = [access._replace(reach=None) for access in call.accesses]
        own: dict[str, Any] = {"result": accesses[0], "operands": accesses[1:]}
        body.statements.append(dataclasses.replace(call, **own, frame=call.size // length))

    for frame, sequence in zip(frames, operands, strict=False):
        copy_frame(frame, by_time(sequence, -1 if attrs["go_backwards"] else 1))
    output, *updated = translate(body, graph, frames + states)
    body.layer = calls.layer
    if attrs["return_sequences"]:
        copy_frame(by_time(y), output)
    else:
        body.copy(output, y)
    body.assign(states, updated)
    calls.statements.append(Repeat(calls.layer, length, body.statements))
    return [y, *states]
