"""Builds graph nodes, infers their types, and folds constants."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_qdq._graph import shapes
from keras_qdq._graph.graph import Graph, Node, Origin, Type, Value, constant
from keras_qdq._graph.ops import OPS

_LARGEST_GROWTH = 4096
"""The most values that folding may add to a constant, since the file has to store them."""


@dataclasses.dataclass
class Builder:
    """Builds the nodes of one layer. Every op is also a method, as in `b.add(x, 1.0)`."""

    origin: Origin
    finish: Callable[[Node], list[Value]] = lambda node: node.outputs
    """Maps each new node to the values that replace its outputs. A pass applies its rules here."""
    readers: Mapping[Value, int] = dataclasses.field(default_factory=dict)
    """How often each value is read. A value that a rule has just made is not counted."""
    target: Any = None
    """The target that the graph is being lowered for."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(name)
        return functools.partial(self.op, name)

    def op(self, name: str, /, *inputs: Any, grid: Any = None, **attrs: Any) -> Any:
        """Builds one op, and returns its result, or a list if it has several results.

        The attribute `dtype` may set the result's type. An input may be an array or a number. As an
        operand, a number takes the dtype and the grid of the op's other operands. Any other
        integer, such as a size or an index, becomes an int32.
        """
        op = OPS[name]
        like = next((x for x in inputs[op.data] if isinstance(x, Value)), None)
        operands = range(len(inputs))[op.data]
        values = [_as_value(x, like if n in operands else None) for n, x in enumerate(inputs)]
        like = values[op.data][0]
        grid = like.grid if op.keeps_values else grid
        dtype = attrs.pop("dtype", None) or op.dtype or ("float32" if like.grid else like.dtype)
        attrs = {key: value for key, value in attrs.items() if value is not None}
        assert op.shape is not None
        found = op.shape(*values, **attrs)
        types = [Type(dtype, shape) for shape in (found if isinstance(found, list) else [found])]
        types = [t.on(grid) if grid else t for t in types]
        types[1:] = [Type("int32", types[0].shape)] if name == "top_k" else types[1:]
        results = self.node(name, values, types, attrs)
        return results if isinstance(found, list) else results[0]

    def node(
        self, name: str, inputs: Sequence[Value], types: Sequence[Type], attrs: dict[str, Any]
    ) -> list[Value]:
        """Builds a node with the given output types, which `op` would infer instead."""
        node = Node(name, tuple(inputs), tuple(types), attrs, self.origin)
        return [result] if (result := _folded(node)) else self.finish(node)

    def redo(self, node: Node, *inputs: Any, **changes: Any) -> Any:
        """Applies the op of `node` to other inputs, or with other attributes."""
        options = {"grid": node.grid, "dtype": node.types[0].dtype, **node.attrs, **changes}
        return self.op(node.op, *(inputs or node.inputs), **options)

    def inline(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Copies the nodes of `graph`, and returns its outputs for these inputs."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.operations:
            copy = dataclasses.replace(node, inputs=tuple(values.get(x, x) for x in node.inputs))
            values.update(zip(node.outputs, self.finish(copy), strict=True))
        return [values.get(y, y) for y in graph.outputs]

    def exactly(self) -> "Builder":
        """Returns a builder that marks its float ops as parts of an exact integer computation."""
        return dataclasses.replace(self, origin=self.origin._replace(is_exact=True))

    def is_read_once(self, x: Value) -> bool:
        return self.readers.get(x, 0) <= 1

    def floats(self, x: Value) -> Value:
        """Returns the real values of `x`, whether or not it holds codes."""
        return self.dequantize(x) if x.grid else x

    def sizes(self, x: Value) -> list[Any]:
        """Returns the shape of `x`: a number for each known size, and a scalar for each other."""
        known = enumerate(x.shape)
        return [self.index(self.shape(x), 0, axis) if n is None else n for axis, n in known]

    def vector(self, *entries: Any) -> Value:
        return self.stack(*entries, axis=0)

    def index(self, x: Value, axis: int, key: int | slice) -> Value:
        """Returns `x[:, ..., key]`, with the key at `axis`."""
        begin, end, strides = [0] * x.rank, [shapes.LAST] * x.rank, [1] * x.rank
        own = key if isinstance(key, slice) else slice(key, key + 1)
        begin[axis], strides[axis] = own.start or 0, own.step or 1
        end[axis], dropped = (
            shapes.LAST if own.stop is None else own.stop,
            (axis,) * (own is not key),
        )
        bounds = (self.vector(*v) if isinstance(v[axis], Value) else v for v in (begin, end))
        return self.slice(x, *bounds, strides=tuple(strides), dropped=dropped)

    def rearranged(self, kernel: Value) -> Value:
        """Folds the moves (such as transposes and pads) of a quantized constant into its codes.

        Any other value is returned unchanged.
        """
        node = kernel.node
        if not (kernel.grid and node.inputs and OPS[node.op].evaluate):
            return kernel
        source, *others = self.rearranged(node.inputs[0]), *node.inputs[1:]
        if any(x.data is None for x in (source, *others)):
            return kernel
        grid, move = source.grid, functools.partial(OPS[node.op].evaluate or np.copy, **node.attrs)
        arguments = [x.data for x in others]
        if node.op == "pad":  # Each channel may have a different zero point.
            zeros = grid.broadcast(source.shape)[1]
            codes = move(source.data - zeros, arguments[0], 0) + zeros
        else:
            codes = move(source.data, *arguments)
        if node.op == "transpose" and grid.format.per_channel:
            axis = node.attrs["axes"].index(grid.format.axis % source.rank)
            grid = grid.along(-1 if axis == source.rank - 1 else axis)
        return constant(codes, grid, role="kernel", packed_bits=source.packed_bits)


def _as_value(x: Any, like: Value | None) -> Value:
    if isinstance(x, Value):
        return x
    if like is None:
        dtype = {"f": np.float32, "b": np.bool_}.get(np.asarray(x).dtype.kind, np.int32)
        return constant(np.asarray(x, dtype))
    if like.grid and not like.grid.scale.ndim:
        return constant(like.grid.quantize(np.float32(x)).codes, like.grid)
    return constant(np.asarray(x, like.dtype))


def _folded(node: Node) -> Value | None:
    """Returns the node's result as a constant, or None if the result can't be folded.

    Moves of quantized constants are left to `Builder.rearranged`.
    """
    (dtype, shape, grid), evaluate = node.types[0], OPS[node.op].evaluate
    size = shapes.product(shape)
    if grid and node.op == "quantize" and (x := node.inputs[0]).data is not None and not x.grid:
        return constant(grid.quantize(x.data).codes, grid)
    if grid or size is None or "clamp" in node.attrs:
        return None
    if node.op in ("shape", "slice") and len(shape) <= 1:
        known = shapes.entries(node.output)
        if known and None not in known:
            return constant(np.array(known, dtype).reshape(shape))
    if evaluate is None or any(x.data is None or x.grid for x in node.inputs):
        return None
    if size > _LARGEST_GROWTH + sum(x.data.size for x in node.inputs):
        return None
    return constant(np.asarray(evaluate(*(x.data for x in node.inputs), **node.attrs), dtype))
