"""The float and integer forms of each tensor while the graph is being rewritten."""

import collections
import dataclasses
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.trained import Constant, Floats, NamedGrid


class LiteRTBuilder:
    """Collects the new graph's ops. Converts a tensor of the old graph when an op needs that."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.ops: list[schema.OperatorT] = []
        self.grids: dict[int, NamedGrid] = {}
        """For each integer tensor of the new graph."""
        self.floats: dict[int, Floats] = {}
        """For each float tensor that the audit or `verify` looks at."""
        self._current: dict[int, int] = {}
        self._converted: dict[int, list[int]] = collections.defaultdict(list)
        self._names: collections.Counter[str] = collections.Counter()

    def current(self, old: int) -> int:
        """The tensor that stands for `old` in the new graph."""
        return self._current.get(old, old)

    def grid(self, old: int) -> NamedGrid | None:
        return self.grids.get(self.current(old))

    def replace(self, old: int, new: int) -> None:
        self._current[old] = new

    def emit(self, kind: str, version: int, inputs: Any, outputs: Any, options: Any = None) -> None:
        self.ops.append(self.file.make_op(kind, version, inputs, outputs, options))

    def new_activation(self, like: int, grid: NamedGrid) -> int:
        grid = grid if grid.values is None else dataclasses.replace(grid, values=None)
        return self._note(self.file.add_tensor(like, self._name(grid), grid.dtype, grid), grid)

    def new_constant(self, constant: Constant, *, packed: bool = False) -> int:
        codes, grid = np.asarray(constant.codes, order="C"), constant.grid
        tensor = self.file.add_constant(self._name(grid), codes, grid, packed=packed)
        return self._note(tensor, dataclasses.replace(grid, values=codes))

    def new_bias(self, layer: str, values: np.ndarray) -> int:
        """One in float."""
        bias = Floats(f"{layer}:bias", layer, values.astype(np.float32))
        tensor = self.file.add_constant(self._name(bias), values.astype(np.float32))
        self.floats[tensor] = bias
        return tensor

    def as_float(self, old: int) -> int:
        """`old` as an op without an integer kernel reads it."""
        tensor = self.current(old)
        if (grid := self.grids.get(tensor)) is None:
            return tensor
        for other in self._converted[tensor]:
            if other not in self.grids:
                return other
        result = self.file.add_tensor(tensor, f"{self.file.name(tensor)}/float", np.float32)
        self._converted[tensor].append(result)
        if grid.format.group_size:  # DEQUANTIZE has no groups.
            rows = self.file.add_constant("rows", np.arange(len(grid.scale), dtype=np.int32))
            self.look_up(rows, tensor, result)
            return result
        is_int4 = self.file.tensors[tensor].type == schema.TensorType.INT4
        version = 6 if is_int4 else 5 if grid.scale.ndim else 2 if grid.dtype == np.int8 else 3
        self.emit("DEQUANTIZE", version, [tensor], [result])
        return result

    def look_up(self, ids: int, table: int, result: int) -> None:
        """Some rows of an integer table, as floats."""
        self.emit("EMBEDDING_LOOKUP", 4, [ids, table], [result])

    def on_grid(self, old: int, grid: NamedGrid) -> int:
        """`old` in the integers of `grid`, converted if need be."""
        tensor = self.current(old)
        for other in (tensor, *self._converted[tensor]):
            if other in self.grids and self.grids[other].equals(grid):
                return other
        if (values := self.file.floats(tensor)) is not None:
            result = self.new_constant(grid.quantize(values))
        else:
            result = self.new_activation(tensor, grid)
            source = self._readable(tensor) if grid.dtype == np.int16 else tensor
            self.emit("QUANTIZE", 1 if grid.dtype == np.int8 else 2, [source], [result])
        self._converted[tensor].append(result)
        return result

    def _readable(self, tensor: int) -> int:
        """From 16 bits to 16, QUANTIZE takes no zero point. From 32 it does."""
        grid = self.grids.get(tensor)
        if grid is None or grid.dtype != np.int16 or not grid.zero_point.any():
            return tensor
        wide = self.file.add_tensor(tensor, f"{grid.name}/int32", np.int32, grid)
        self.emit("CAST", 1, [tensor], [wide])
        return wide

    def _name(self, grid: NamedGrid | Floats) -> str:
        self._names[grid.name] += 1
        return f"{grid.name}#{self._names[grid.name]}"

    def _note(self, tensor: int, grid: NamedGrid) -> int:
        self.grids[tensor] = grid
        return tensor
