"""A graph under construction, which knows the grid that each of its float tensors lies on."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from keras_qdq._export.onnx.operators import BARRIER, DEQUANTIZE, QUANTIZE
from keras_qdq._export.trained import Constant, Floats, NamedGrid
from keras_qdq._targets.onnxruntime import OnnxTarget

SCALE_SUFFIX, FLOAT_ZERO_SUFFIX = "/scale", "/zero_float32"
UNSIGNED_OFFSET = 128
"""Added to a grid's signed integers, and to its zero point, to store them as uint8."""


class OnnxBuilder:
    def __init__(self, graph: onnx.GraphProto, target: OnnxTarget, *, int8_weights: bool) -> None:
        self.target = target
        self.int8_weights = int8_weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants = {constant.name: constant for constant in graph.initializer}
        self.producers: dict[str, onnx.NodeProto] = {}
        self.grids: dict[str, NamedGrid] = {}
        """The grid behind each output of a DequantizeLinear."""
        self.checked: dict[str, NamedGrid | Floats] = {}
        """The constants that the audit reads back, and the float results that `verify` does."""
        self.saturating: set[NamedGrid] = set()
        """Those of weights that had to be int8, although the user did not ask for it."""
        self.folded: dict[str, NamedGrid] = {}
        """By name, the grids of weights that no DequantizeLinear reads."""
        self._tables: dict[bytes, str] = {}
        self._shared: dict[Any, str] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def add(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.output, node))

    def emit(self, kind: str, scope: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Adds a node, and returns its output."""
        name = self._unique(f"{scope}/{kind}")
        self.add(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, values: np.ndarray) -> str:
        name = self._unique(name)
        self.constants[name] = numpy_helper.from_array(np.asarray(values), name)
        return name

    def bias(self, layer: str, values: np.ndarray) -> str:
        """One in float."""
        name = self.constant(f"{layer}:bias", values)
        self.checked[name] = Floats(name, layer, values)
        return name

    def values(self, tensor: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[tensor])

    def grid(self, tensor: str) -> NamedGrid | None:
        """The grid of `tensor`, if it has one for all of its values."""
        grid = self.grids.get(tensor)
        return None if grid is None or grid.format.per_channel else grid

    def barrier(self, scope: str, tensor: str) -> str:
        return self.emit(BARRIER, scope, [tensor])

    def on_grid(self, tensor: str, grid: NamedGrid) -> str:
        """`tensor` behind a QuantizeLinear and a DequantizeLinear, unless already on `grid`."""
        if (source := self.grid(tensor)) and source.equals(grid):
            return tensor
        if source:  # ONNX Runtime would merge the two pairs into one, with a scale of its own.
            tensor = self.barrier(grid.name, tensor)
        parameters = self._parameters(grid, self.activation_type(grid))
        integers = self.emit(QUANTIZE, grid.name, [tensor, *parameters])
        return self._dequantize(integers, grid, parameters)

    def read_integers(self, tensor: str, grid: NamedGrid) -> str:
        """The floats for a tensor that holds the integers of `grid` already."""
        return self._dequantize(tensor, grid, self._parameters(grid, self.activation_type(grid)))

    def look_up(self, tensor: str, table: Constant) -> str:
        """The table's entry for each code of `tensor`, which lies on a grid."""
        grid, storage = table.grid, self.activation_type(table.grid)
        codes = self.emit(QUANTIZE, grid.name, [tensor, *self.producers[tensor].input[1:]])
        index = self.emit("Cast", grid.name, [codes], to=TensorProto.INT32)
        is_signed = self.activation_type(self.grids[tensor]) != TensorProto.UINT8
        # A negative index counts from the end.
        rolled = np.roll(table.codes, len(table.codes) // 2 * is_signed)
        if (key := rolled.tobytes()) not in self._tables:  # At 16 bits each takes 128 kB.
            self._tables[key] = self.constant(f"{grid.name}/table", _stored(rolled, storage))
            self.checked[self._tables[key]] = dataclasses.replace(grid, values=rolled)
        entries = self._tables[key]
        return self.read_integers(self.emit("Gather", grid.name, [entries, index]), grid)

    def weight(self, weight: Constant, *, is_kernel: bool = False) -> str:
        """An integer constant behind a DequantizeLinear, in the type that suits the target."""
        storage, num_bits = self.activation_type(weight.grid), weight.grid.element.num_bits
        if num_bits <= 4 and not self.int8_weights:
            storage = TensorProto.INT4
        elif num_bits <= 8 and self.int8_weights and is_kernel:
            storage = TensorProto.INT8
        if storage == TensorProto.INT8 and not self.int8_weights:
            self.saturating.add(weight.grid)
        return self.integers(weight, storage)

    def fusable_kernel(self, kernel: Constant) -> str:
        """As `weight`, for a layer that has to run in an integer kernel. Those take no int4."""
        if kernel.grid.element.num_bits > 4 or self.int8_weights:
            return self.weight(kernel, is_kernel=True)
        packed = TensorProto.INT8 if self.target.signed else TensorProto.INT4
        return self.integers(kernel, packed, TensorProto.INT8)

    def reshape(self, scope: str, tensor: str, shape: Sequence[int]) -> str:
        sizes = self.constant(f"{scope}/shape", np.array(shape, np.int64))
        return self.emit("Reshape", scope, [tensor, sizes])

    def codes(self, weight: Constant) -> str:
        """Its integers in their signed type. The file has them packed if they fit."""
        plain = helper.np_dtype_to_tensor_dtype(np.dtype(weight.grid.dtype))
        if weight.grid.element.num_bits > 4 or self.int8_weights:
            return self._store(weight, plain)
        return self.emit(
            "Cast", weight.grid.name, [self._store(weight, TensorProto.INT4)], to=plain
        )

    def float_parameters(self, grid: NamedGrid) -> list[str]:
        """The scale for `codes`, and the zero point unless that is 0."""
        self.folded[grid.name] = grid
        zero_point = {grid.name + FLOAT_ZERO_SUFFIX: grid.zero_point.astype(np.float32)}
        return self._named(
            {grid.name + SCALE_SUFFIX: grid.scale} | (zero_point if grid.zero_point.any() else {})
        )

    def _store(self, tensor: Constant, storage: int) -> str:
        stored = _stored(tensor.codes, storage)
        key = storage, stored.shape, hashlib.sha256(stored.tobytes()).digest()
        if key not in self._shared:  # A tied table is stored once.
            self._shared[key] = self.constant(tensor.grid.name, stored)
            self.checked[self._shared[key]] = dataclasses.replace(tensor.grid, values=tensor.codes)
        return self._shared[key]

    def integers(self, tensor: Constant, storage: int, read_as: int | None = None) -> str:
        codes, grid, axis = tensor.codes, tensor.grid, tensor.grid.format.axis
        constant = self._store(tensor, storage)
        if read_as not in (None, storage):  # The runtime does this once, as it loads the file.
            constant, storage = self.emit("Cast", grid.name, [constant], to=read_as), read_as
        layout = {} if axis is None else {"axis": axis % codes.ndim}
        if grid.format.group_size:
            layout = {"axis": int(axis == 0), "block_size": grid.format.group_size}
        return self._dequantize(constant, grid, self._parameters(grid, storage), **layout)

    def activation_type(self, grid: NamedGrid) -> int:
        if grid.element.num_bits > 8:
            return TensorProto.INT16
        return TensorProto.INT8 if self.target.signed else TensorProto.UINT8

    def _parameters(self, grid: NamedGrid, storage: int) -> list[str]:
        zero_point = _stored(grid.zero_point, storage)
        zero_name = f"{grid.name}/zero_{zero_point.dtype.name}"
        return self._named({grid.name + SCALE_SUFFIX: grid.scale, zero_name: zero_point})

    def _named(self, parameters: dict[str, np.ndarray]) -> list[str]:
        for name, values in parameters.items():
            self.constants[name] = numpy_helper.from_array(values, name)
        return list(parameters)

    def _dequantize(
        self, integers: str, grid: NamedGrid, parameters: list[str], **axis: int
    ) -> str:
        tensor = self.emit(DEQUANTIZE, grid.name, [integers, *parameters], **axis)
        self.grids[tensor] = grid
        return tensor

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"


def _stored(integers: np.ndarray, storage: int) -> np.ndarray:
    offset = UNSIGNED_OFFSET if storage == TensorProto.UINT8 else 0
    shifted = np.asarray(integers.astype(np.int16) + offset if offset else integers)
    return shifted.astype(helper.tensor_dtype_to_np_dtype(storage))
