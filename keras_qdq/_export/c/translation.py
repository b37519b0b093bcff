"""From a lowered graph to calls of the C kernels.

A move that strides can express costs no call: its result is a view of its operand's buffer.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_qdq._export.c import constants, windows
from keras_qdq._export.c.calls import (
    Buffer,
    KernelCall,
    Repeat,
    Statement,
    Struct,
    Tensor,
    constant_buffer,
    stored_bits,
)
from keras_qdq._export.c.walks import walk
from keras_qdq._graph import Graph, Node, Type, Value, shapes
from keras_qdq._targets.c import kernels
from keras_qdq._targets.floats import as_float64

_OPERATORS = """add:Plus subtract:Minus multiply:Times floor_divide:FloorDivide modulo:Modulo
    divide:Divide maximum:Max minimum:Min equal:Equal not_equal:NotEqual less:Less greater:Greater
    less_equal:LessEqual greater_equal:GreaterEqual logical_and:Both logical_or:Either
    reduce_max:Max reduce_min:Min any:Either all:Both sum:Plus"""
OPERATORS = dict(pair.split(":") for pair in _OPERATORS.split())
"""The C function of two integers for each op. Those for floats start with `Float`."""
_Handler = Callable[..., Tensor | list[Tensor]]
_HANDLERS: dict[str, _Handler] = {}


def _handles(ops: str) -> Callable[[_Handler], _Handler]:
    """A handler takes the translator, the node and its operands, and returns its results."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(ops.split(), handler))
        return handler

    return register


def zero_point_of(type: Type) -> int:
    return int(type.grid.zero_point) if type.grid else 0


def new_tensor(type: Type, **options: Any) -> Tensor:
    buffer = Buffer(shapes.product(type.shape) or 0, **{"bits": stored_bits(type), **options})
    return Tensor.filling(buffer, type.shape, zero_point_of(type))


def constant_tensor(data: np.ndarray, type: Type) -> Tensor:
    return Tensor.filling(constant_buffer(data, stored_bits(type)), data.shape, zero_point_of(type))


@dataclasses.dataclass
class Translator:
    """Collects the statements for a graph, or for the body of a loop."""

    target: Any
    statements: list[Statement] = dataclasses.field(default_factory=list)
    layer: str = ""
    op: str = "copy"
    _spent: set[Buffer] = dataclasses.field(default_factory=set)
    """The buffers that nothing reads but the node at hand, which may therefore overwrite them."""

    def run(self, graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        readers = collections.Counter([*graph.outputs, *(x for n in graph.nodes for x in n.inputs)])
        shared = {tensor.buffer for tensor in inputs}

        def tensor_of(x: Value) -> Tensor:
            if x not in tensors:
                tensors[x] = constant_tensor(x.data, x.type)
            return tensors[x]

        for node in graph.operations:
            self.layer, self.op = node.origin.layer, node.op
            count = 1 if node.op in ("dense", "conv", "depthwise") else None
            operands = list(map(tensor_of, node.inputs[:count]))
            self._spent = {x.buffer for x in operands if x.buffer.is_in_arena} - shared
            results = _HANDLERS[node.op](self, node, *operands)
            results = [results] if isinstance(results, Tensor) else results
            tensors.update(zip(node.outputs, results, strict=True))
            shared |= {tensors[y].buffer for y in node.outputs if readers[y] > 1}
        self.op, self._spent = "copy", set()
        return list(map(tensor_of, graph.outputs))

    def walk(self, function: str, tensors: list[Tensor], *args: Any, **options: Any) -> Tensor:
        if tensors[0].places.size:
            self.statements.append(walk(self.layer, self.op, function, tensors, *args, **options))
        return tensors[0]

    def map(self, function: str, type: Type, *operands: Tensor, settings: Any = None) -> Tensor:
        """Applies an elementwise function, in the place of an operand if that is free."""
        y = new_tensor(type)
        for x in operands:
            is_alike = x.is_whole and (x.buffer.size, x.buffer.bits) == (
                y.buffer.size,
                y.buffer.bits,
            )
            y = y._replace(buffer=x.buffer) if is_alike and x.buffer in self._spent else y
        return self.walk(function, [y, *operands], settings)

    def copy(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Copies `x` into `y`, or into a new buffer."""
        buffer = Buffer(x.places.size, x.buffer.bits)
        return self.walk("Copy", [y or Tensor.filling(buffer, x.places.shape, x.zero_point), x])

    def whole(self, x: Tensor) -> Tensor:
        return x if x.is_whole else self.copy(x)

    def reshaped(self, x: Tensor, shape: Any) -> Tensor:
        places = x.places.reshape(shape)
        is_view = np.may_share_memory(places, x.places) or not places.size
        return x.seen_as(places) if is_view else self.reshaped(self.copy(x), shape)

    def as_lines(self, x: Tensor, axes: Any) -> Tensor:
        """Moves these axes to the end, and merges them into one."""
        places = np.moveaxis(x.places, axes, range(-len(axes), 0))
        return self.reshaped(x.seen_as(places), (*places.shape[: places.ndim - len(axes)], -1))

    def reduce(self, function: str, type: Type, *lines: Tensor, settings: Any = None) -> Tensor:
        """Applies a function that makes one value of each line."""
        y, shape = new_tensor(type), np.broadcast_shapes(*(x.places.shape for x in lines))
        column = y.seen_as(y.places.reshape(*shape[:-1], 1))
        self.walk(function, [column, *lines], settings, whole_lines=True, shape=shape)
        return y

    def assign(self, states: list[Tensor], values: list[Tensor]) -> None:
        """Gives all states their next values at once, although a value may be another state."""
        buffers = {state.buffer for state in states}
        values = [self.copy(x) if x.buffer in buffers else x for x in values]
        for state, x in zip(states, values, strict=True):
            self.copy(x, state)


@_handles("reshape expand_dims squeeze barrier")
def _reshape(t: Translator, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    return t.reshaped(x, node.output.shape)


@_handles("transpose reverse broadcast slice")
def _view(t: Translator, node: Node, x: Tensor, *_: Tensor) -> Tensor:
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
def _join(t: Translator, node: Node, *parts: Tensor) -> Tensor:
    y, axis = new_tensor(node.output.type), node.attrs["axis"]
    if node.op == "stack":
        parts = tuple(x.seen_as(np.expand_dims(x.places, axis)) for x in parts)
    ends = np.cumsum([x.places.shape[axis] for x in parts])
    for x, share in zip(parts, np.split(y.places, ends[:-1], axis), strict=True):
        t.copy(x, y.seen_as(share))
    return y


@_handles("pad")
def _pad(t: Translator, node: Node, x: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    y, widths = t.copy(fill, new_tensor(node.output.type)), node.inputs[1].data
    middle = (slice(n, n + size) for (n, _), size in zip(widths, x.places.shape, strict=True))
    t.copy(x, y.seen_as(y.places[tuple(middle)]))
    return y


@_handles("gather")
def _gather(t: Translator, node: Node, x: Tensor, ids: Tensor) -> Tensor:
    axis, y = node.attrs.get("axis", 0), new_tensor(node.output.type)
    outer, size = x.places.shape[:axis], x.places.shape[axis]
    rows = t.reshaped(x, (*outer, size, -1))
    choices = Struct("Choices", {"size": size, "stride": rows.places.strides[-2] // 4})
    first_row = np.expand_dims(rows.places[..., 0, :], tuple(range(axis, axis + ids.places.ndim)))
    tensors = [y.seen_as(y.places.reshape(*outer, *ids.places.shape, -1)), rows.seen_as(first_row)]
    t.walk("Gather", [*tensors, ids.seen_as(ids.places[..., None])], choices, whole_lines=True)
    return y


@_handles("cast as_codes quantize dequantize")
def _convert(t: Translator, node: Node, x: Tensor) -> Tensor:
    (source,), y = node.inputs, node.output.type
    if source.dtype == "uint8":
        x = t.map("CopyUnsigned", y if y.grid else y._replace(dtype="int16"), x)
    if y.dtype == "float32":
        scale = source.grid.scale if node.op == "dequantize" else 1
        x = x if node.op == "dequantize" else x._replace(zero_point=0)
        settings = Struct("Scale", {"scale": float(scale), "low": 0, "high": 0})
        return t.map("Dequantize", y, x, settings=settings)
    if node.op == "as_codes" and x.buffer.bits != stored_bits(y):
        x = t.map("Copy", y._replace(grid=None), x)
    if node.op != "quantize":  # Every kernel reads every width, so the values stay as they are.
        is_float = source.dtype == "float32"
        return t.map("Truncate", y, x) if is_float else x._replace(zero_point=zero_point_of(y))
    ends = constants.limits(node.output.grid)
    if not source.grid:
        settings = Struct("Scale", {"scale": float(node.output.grid.scale), **ends})
        return t.map("Quantize", y, x, settings=settings)
    factor = kernels.sum_factor(*constants.live_grids(node))
    return t.map("Requantize", y, x, settings=constants.rescaling(factor, ends))


def _operator(node: Node, op: str | None = None) -> Struct:
    name = "Float" * (node.inputs[0].dtype == "float32") + OPERATORS[op or node.op]
    return Struct("Operator", {"function": name})


@_handles("""add subtract multiply divide floor_divide modulo maximum minimum logical_and logical_or
    equal not_equal less less_equal greater greater_equal""")
def _pair(t: Translator, node: Node, a: Tensor, b: Tensor) -> Tensor:
    function, settings = "Combine", _operator(node)
    if node.grid and node.op in ("add", "subtract"):
        function, settings = "Add", constants.weighting(node)
    elif node.grid and node.op == "multiply":
        factor = kernels.product_factor(*constants.live_grids(node))
        ends = constants.limits(node.grid, node.attrs.get("clamp"))
        function, settings = "Multiply", constants.rescaling(factor, ends)
    return t.map(function, node.output.type, a, b, settings=settings)


@_handles("clamp")
def _clamp(t: Translator, node: Node, x: Tensor) -> Tensor:
    type = node.output.type
    if node.grid:
        ends = constants.limits(node.grid, node.attrs["clamp"])
        return t.map("Saturate", type, x, settings=Struct("Limits", ends))
    for op, end in zip(("maximum", "minimum"), node.attrs["clamp"], strict=True):
        if math.isfinite(end):
            bound = constant_tensor(np.asarray(end, type.dtype), type)
            x = t.map("Combine", type, x, bound, settings=_operator(node, op))
    return x


@_handles("select")
def _select(t: Translator, node: Node, *operands: Tensor) -> Tensor:
    return t.map("Select", node.output.type, *operands)


@_handles("table")
def _table(t: Translator, node: Node, x: Tensor) -> Tensor:
    settings = constants.table(node)
    function = "LookUp" if settings.type == "Table" else "Interpolate"
    return t.map(function, node.output.type, x, settings=settings)


@_handles("sum mean masked_mean sum_of_squares mean_of_squares reduce_max reduce_min any all")
def _reduction(t: Translator, node: Node, *operands: Tensor) -> Tensor:
    lines, y = [t.as_lines(x, node.attrs["axes"]) for x in operands], node.output.type
    if not node.grid or node.op.startswith("reduce"):
        return t.reduce("Fold", y, *lines, settings=_operator(node))
    (x, result), ends = constants.live_grids(node), constants.limits(node.grid)
    count = lines[0].places.shape[-1] if node.op.startswith("mean") else 1
    if node.op.endswith("squares"):
        settings = constants.rescaling(kernels.product_factor(x, x, result, count), ends, True)
        return t.reduce("DotProduct", y, *lines * 2, settings=settings)
    function, count = ("MaskedMean", kernels.MEAN_FRACTION) if lines[1:] else ("Sum", count)
    settings = constants.rescaling(kernels.sum_factor(x, result, count), ends)
    return t.reduce(function, y, *lines, settings=settings)


@_handles("einsum")
def _product(t: Translator, node: Node, *operands: Tensor) -> Tensor:
    *terms, result = shapes.einsum_labels(node.attrs["equation"], [x.rank for x in node.inputs])
    sizes, _ = shapes.einsum_sizes(*node.inputs, **node.attrs)
    summed, lines = [label for label in terms[0] if label not in result], []
    for x, term in zip(operands, terms, strict=True):
        labels = [*term, *(label for label in result if label not in term)]
        places = x.places.reshape(*x.places.shape, *[1] * (len(labels) - len(term)))
        places = places.transpose([labels.index(label) for label in (*result, *summed)])
        shape = (*places.shape[: len(result)], *(sizes[label] for label in summed))
        lines.append(
            t.reshaped(x.seen_as(np.broadcast_to(places, shape)), (*shape[: len(result)], -1))
        )
    grid, factor = node.output.grid, kernels.product_factor(*constants.live_grids(node))
    settings = constants.rescaling(factor, constants.limits(grid), grid.is_wide)
    function = "DotProduct" + "OfBytes" * all(x.buffer.bits == 8 for x in operands)
    return t.reduce(function, node.output.type, *lines, settings=settings)


@_handles("softmax")
def _softmax(t: Translator, node: Node, x: Tensor) -> Tensor:
    y = new_tensor(node.output.type)
    lines = [t.as_lines(own, [node.attrs["axis"]]) for own in (y, x)]
    t.walk("Softmax", lines, constants.exponentials(node), whole_lines=True)
    return y


@_handles("top_k arg_max arg_min")
def _rank(t: Translator, node: Node, x: Tensor) -> list[Tensor]:
    lines, results = t.as_lines(x, node.attrs.get("axes", [-1])), list(map(new_tensor, node.types))
    fields = {"count": node.attrs.get("k", 1), "takes_smallest": node.op == "arg_min"}
    for y in results:
        ranking = Struct("Ranking", {**fields, "gives_indices": y is results[-1]})
        rows = y.seen_as(y.places.reshape(*lines.places.shape[:-1], -1))
        t.walk("TopK", [rows, lines], ranking, whole_lines=True, shape=lines.places.shape)
    return results


@_handles("resize_bilinear")
def _resize(t: Translator, node: Node, x: Tensor, _: Tensor) -> Tensor:
    y, positions = new_tensor(node.output.type), []
    for axis, shape in ((1, (-1, 1, 1)), (2, (-1, 1))):
        old, new = (own.places.shape[axis] for own in (x, y))
        at = np.clip(kernels.pixel_positions(as_float64(old), as_float64(new)), 0, old - 1)
        positions.append(constant_tensor(np.int32(at * 2048).reshape(shape), Type("int32", ())))
    strides = (stride // 4 for stride in x.places.strides[1:3])
    image = Struct("Image", dict(zip(("row_stride", "column_stride"), strides, strict=True)))
    corner = x.seen_as(x.places[:, :1, :1])
    return t.walk("ResizeBilinear", [y, corner, *positions], image, whole_lines=True)


@_handles("dense conv depthwise max_pool average_pool")
def _slide(t: Translator, node: Node, x: Tensor) -> Tensor:
    is_pool, y = node.op.endswith("pool"), new_tensor(node.output.type)
    make = windows.pooling if is_pool else functools.partial(windows.linear, target=t.target)
    t.statements.append(make(node, t.whole(x), y))
    return y


@_handles("loop")
def _loop(t: Translator, node: Node, *operands: Tensor) -> list[Tensor]:
    count, graph, attrs = node.attrs["sequences"], node.attrs["body"], node.attrs
    y, *states = map(new_tensor, node.types)
    frames = [new_tensor(x.type) for x in graph.inputs[:count]]
    t.assign(states, list(operands[count:]))
    body, length = Translator(t.target, layer=t.layer), operands[0].places.shape[1]

    def by_time(x: Tensor, direction: int = 1) -> Tensor:
        return x.seen_as(np.moveaxis(x.places, 1, 0)[::direction])

    def copy_frame(to: Tensor, source: Tensor) -> None:
        shape = np.broadcast_shapes(to.places.shape, source.places.shape)
        call: KernelCall = walk(t.layer, "copy", "Copy", [to, source], shape=shape)
        accesses = [access._replace(reach=None) for access in call.accesses]
        own: dict[str, Any] = {"result": accesses[0], "operands": accesses[1:]}
        body.statements.append(dataclasses.replace(call, **own, frame=call.size // length))

    for frame, sequence in zip(frames, operands, strict=False):
        copy_frame(frame, by_time(sequence, -1 if attrs["go_backwards"] else 1))
    output, *updated = body.run(graph, frames + states)
    body.layer = t.layer
    if attrs["return_sequences"]:
        copy_frame(by_time(y), output)
    else:
        body.copy(output, y)
    body.assign(states, updated)
    t.statements.append(Repeat(t.layer, length, body.statements))
    return [y, *states]
