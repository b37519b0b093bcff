"""Masks for an NPU, which has no bool and no SELECT: a flag is 0 or 1, and selects by products."""

import functools
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.loops import ops_behind
from keras_qdq._export.trained import NamedGrid
from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._targets.litert import LiteRTTarget

_BYTE = Format(IntType.of_width(8))
_AT_MOST_ONE = Grid.of(_BYTE, 1.0, 126)


def select_by_products(builder: LiteRTBuilder, target: LiteRTTarget) -> None:
    """Does so for each mask that is an input, or that comes from a test for zero."""
    writer, graph = _FlagWriter(builder, target), builder.file.graph
    for op in list(builder.ops):
        is_integer = builder.file.kind(op) == "SELECT_V2" and writer.has_grid(op.outputs[0])
        if is_integer and writer.is_within_reach(op.inputs[0]):
            builder.ops.remove(op)
            writer.select(*op.inputs, *op.outputs)
    if writer.inputs or len(builder.ops) != writer.op_count:
        builder.ops[:] = ops_behind(builder.ops, list(map(builder.current, graph.outputs)))
    for flag, integer in writer.inputs.items():
        graph.inputs[graph.inputs.index(flag)] = integer
        if any(flag in op.inputs for op in builder.ops):
            builder.ops.insert(0, builder.file.make_op("CAST", 3, [integer], [flag]))


class _FlagWriter:
    def __init__(self, builder: LiteRTBuilder, target: LiteRTTarget) -> None:
        self.builder, self.file, self.target = builder, builder.file, target
        self.inputs: dict[int, int] = {}
        """The int8 input that stands in for each bool one. Their bytes are the same."""
        self.op_count = len(builder.ops)
        self._producers = {tensor: op for op in builder.ops for tensor in op.outputs}
        self._flag = functools.cache(self._new_flag)

    def has_grid(self, tensor: int) -> bool:
        return self.file.dtype(tensor) in (np.int8, np.int16)

    def is_within_reach(self, mask: int) -> bool:
        if (op := self._producers.get(mask)) is None:
            return mask in self.file.graph.inputs
        kind = self.file.kind(op)
        if kind == "NOT_EQUAL":
            return self.file.name(op.inputs[0]).partition("/part")[0].endswith("/codes")
        is_known = kind in ("LOGICAL_NOT", "REDUCE_ALL", "RESHAPE", "SLICE", "STRIDED_SLICE")
        return is_known and self.is_within_reach(op.inputs[0])

    def select(self, mask: int, chosen: int, other: int, result: int) -> None:
        flag = self._flag(mask)
        terms = []
        for x, factor in ((chosen, flag), (other, self._negated(flag))):
            if self.file.dtype(x) == np.int16:
                factor = self._emit("QUANTIZE", [factor], self._on(factor, self._unit(x)))
            shape = np.broadcast_shapes(self.file.shape(x), self.file.shape(factor))
            terms.append(self._product(x, factor, self.file.add_reshaped(result, list(shape))))
        self._emit("ADD", terms, result, schema.AddOptionsT(potScaleInt16=False))

    def _new_flag(self, mask: int) -> int:
        if (op := self._producers.get(mask)) is None:
            return self.inputs.setdefault(mask, self._on(mask, Grid.of(_BYTE, 1.0)))
        match kind := self.file.kind(op):
            case "NOT_EQUAL":
                return self._is_nonzero(self._producers[op.inputs[0]].inputs[0])
            case "LOGICAL_NOT":
                return self._negated(self._flag(op.inputs[0]))
        flag, kind = self._flag(op.inputs[0]), kind.replace("REDUCE_ALL", "REDUCE_MIN")
        result = self.file.add_reshaped(flag, self.file.shape(mask))
        return self._emit(kind, [flag, *op.inputs[1:]], result, op.builtinOptions)

    def _is_nonzero(self, x: int) -> int:
        """Its square, counted in steps, and cut off at 1."""
        unit, scale = self._unit(x), np.float64(self.file.tensors[x].quantization.scale[0])
        square = self._product(x, x, self._on(x, Grid.of(unit.format, scale**2)))
        steps = self._product(square, self._one(unit, 1 / scale**2), self._on(x, unit))
        return self._emit("QUANTIZE", [steps], self._on(x, _AT_MOST_ONE))

    def _negated(self, flag: int) -> int:
        result = self.file.add_reshaped(flag, self.file.shape(flag))
        return self._emit("SUB", [self._one(self._unit(flag)), flag], result, schema.SubOptionsT())

    def _unit(self, like: int) -> Grid:
        bits = 8 * np.dtype(self.file.dtype(like)).itemsize
        return Grid.of(Format(IntType.of_width(bits)), 1.0)

    def _one(self, unit: Grid, scale: Any = 1.0) -> int:
        grid = NamedGrid.label(Grid.of(unit.format, scale), "mask:one", "mask")
        return self.builder.new_constant(grid.from_steps(np.ones(1)))

    def _on(self, like: int, grid: Grid) -> int:
        return self.file.add_tensor(like, f"{self.file.name(like)}/flag", grid.dtype, grid)

    def _product(self, a: int, b: int, result: int) -> int:
        return self._emit("MUL", [a, b], result, schema.MulOptionsT())

    def _emit(self, kind: str, inputs: list[int], result: int, options: Any = None) -> int:
        versions = self.target.computing.get(kind) or self.target.moving.get(kind)
        version = versions.of(self._unit(result)) if versions else 2
        self.builder.emit(kind, version or 1, inputs, [result], options)
        return result
