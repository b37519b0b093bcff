"""Turning the converter's marked float graph into an integer one, op by op.

An op becomes integer when LiteRT has the kernel and both of its ends have a trained grid. Any other
op stays float behind a DEQUANTIZE, where the audit finds it. No grid is ever made up.
"""

import collections
from typing import Any, TypeAlias

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from keras_qdq._export import marking
from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.flatbuffer import FUSED_ACTIVATIONS, File
from keras_qdq._export.litert.functions import write_function
from keras_qdq._export.litert.linear import write_linear
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError
from keras_qdq._export.trained import NamedGrid, refuse_zero_point
from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._internals.tf_api import MARKER_ATTRIBUTE, MARKER_OP
from keras_qdq._targets.arithmetic.reference import has_fine_softmax
from keras_qdq._targets.litert import LiteRTTarget, Versions
from keras_qdq.layers._links import SMALL_INTEGERS

Op: TypeAlias = schema.OperatorT
_MUL_THAT_RESCALES_UP, _KEEPS_AXES = 3, 5  # Op versions.


class LiteRTRewriter:
    def __init__(
        self, file: File, markers: list[marking.Marker], program: Program, target: LiteRTTarget
    ) -> None:
        self.file = file
        self.builder = LiteRTBuilder(file)
        self.activations: dict[str, int] = {}
        """The tensor behind each rounding marker, by the name of its grid."""
        self._markers = markers
        self._program = program
        self._target = target
        self._readers: dict[int, list[Op]] = collections.defaultdict(list)
        self._written_kernels: set[int] = set()
        self._subtrahends: set[int] = set()
        for op in file.graph.operators:
            for tensor in set(op.inputs):
                self._readers[tensor].append(op)

    def run(self) -> None:
        for op in self.file.graph.operators:
            if (marker := self._marker(op)) is not None:
                self._write_marker(op, marker)
            elif not (self._write_special(op) or self._write_integer(self._substitute(op))):
                self._write_float(op)
        self.file.graph.operators = self.builder.ops

    def _marker(self, op: Op) -> marking.Marker | None:
        if self.file.kind(op) != MARKER_OP:
            return None
        return self._markers[flexbuffers.Loads(bytes(op.customOptions))[MARKER_ATTRIBUTE]]

    def _next_marker(self, tensor: int, cls: type) -> tuple[Any, int]:
        """The marker of class `cls` that `tensor` reaches, unseen by others, by being moved."""
        while len(readers := self._readers[tensor]) == 1 and len(readers[0].outputs) == 1:
            marker, tensor = self._marker(readers[0]), readers[0].outputs[0]
            if isinstance(marker, cls):
                return marker, tensor
            if marker is not None or self.file.kind(readers[0]) not in self._target.moving:
                break
        return None, tensor

    def _next_grid(self, tensor: int) -> NamedGrid | None:
        """The grid to which `tensor` is about to be rounded."""
        marker, _ = self._next_marker(tensor, marking.Rounding)
        return marker.grid if marker else None

    def _write_marker(self, op: Op, marker: marking.Marker) -> None:
        builder, source, output = self.builder, op.inputs[0], op.outputs[0]
        if isinstance(marker, marking.Function):
            write_function(builder, self._target, marker, op, self._next_grid(output))
        elif isinstance(marker, marking.Rounding):
            refuse_zero_point(marker.grid, self._target)
            if marker.weight:
                builder.replace(
                    output, builder.new_constant(marker.weight, packed=marker.is_packed)
                )
            else:
                builder.replace(output, builder.on_grid(source, marker.grid))
            self.activations[marker.grid.name] = builder.current(output)
        elif isinstance(marker, marking.Product) and id(marker) not in self._written_kernels:
            self._write_epilogue(source, output, marker)
        else:
            builder.replace(output, builder.current(source))
        if isinstance(marker, marking.Subtrahend):
            self._subtrahends.add(output)
        if isinstance(marker, marking.Product) and marker.result:
            builder.floats[builder.current(output)] = marker.result

    def _write_special(self, op: Op) -> bool:
        writers = self._write_cast, self._write_zero_test, self._write_linear, self._write_lookup
        return any(write(op) for write in writers)

    def _write_cast(self, op: Op) -> bool:
        """Small integers stay as they are, on a grid of scale 1."""
        file, builder = self.file, self.builder
        if file.kind(op) != "CAST" or not file.is_float(op.outputs[0]):
            return False
        source = op.inputs[0]
        if (element := SMALL_INTEGERS.get(np.dtype(file.dtype(source)).name)) is None:
            return False
        name = file.name(op.outputs[0]).replace(";", "/")
        grid = NamedGrid.label(Grid.of(Format(element), 1.0), f"{name}:integers", name)
        file.set_unit_grid(source)
        if element.quant_min == 0:
            builder.emit("QUANTIZE", 1, [source], [signed := builder.new_activation(source, grid)])
            source = signed
        builder.grids[source] = grid
        builder.replace(op.outputs[0], source)
        return True

    def _write_zero_test(self, op: Op) -> bool:
        """On the codes. The 8-bit kernel rescales first, and takes small values for 0."""
        file, builder, kind = self.file, self.builder, self.file.kind(op)
        if kind not in ("EQUAL", "NOT_EQUAL") or (grid := builder.grid(op.inputs[0])) is None:
            return False
        if (other := file.floats(op.inputs[1])) is None or other.shape or other.any():
            return False
        codes = file.add_tensor(op.inputs[0], f"{grid.name}/codes", np.int32)
        zero = file.add_constant("zero_point", grid.zero_point.astype(np.int32))
        builder.emit(
            "CAST", 3 if grid.dtype == np.int8 else 1, [builder.current(op.inputs[0])], [codes]
        )
        builder.emit(kind, 1, [codes, zero], op.outputs)
        return True

    def _write_linear(self, op: Op) -> bool:
        if (kind := self.file.kind(op)) not in (*self._target.linear, "BATCH_MATMUL"):
            return False
        marker, marked = self._next_marker(op.outputs[0], marking.Product)
        if marker is None:
            return False
        if kind == "BATCH_MATMUL":  # The converter has not seen the kernel.
            options = schema.FullyConnectedOptionsT(keepNumDims=True)
            op = self.file.make_op("FULLY_CONNECTED", _KEEPS_AXES, op.inputs, op.outputs, options)
        self._written_kernels.add(id(marker))
        write_linear(self.builder, self._target, op, marker, self._next_grid(marked))
        return True

    def _write_lookup(self, op: Op) -> bool:
        """Of a table with a scale for each row, only the rows in use become floats."""
        file, builder = self.file, self.builder
        if file.kind(op) != "GATHER" or op.builtinOptions.axis or op.builtinOptions.batchDims:
            return False
        table, ids = op.inputs
        grid, is_list = (
            builder.grid(table),
            len(file.shape(ids)) == 1 and file.dtype(ids) == np.int32,
        )
        if not (is_list and grid and grid.format.axis == 0 and grid.dtype == np.int8):
            return False
        if grid.zero_point.any() or len(file.shape(table)) != 2 or file.shape(table)[1] % 2:
            return False
        builder.look_up(builder.current(ids), builder.current(table), op.outputs[0])
        return True

    def _write_epilogue(self, source: int, output: int, marker: marking.Product) -> None:
        """Bias and ReLU in float, behind a product that LiteRT has no integer kernel for."""
        options = schema.AddOptionsT()
        options.fusedActivationFunction = FUSED_ACTIVATIONS[marker.step.plan.relu]
        bias = np.zeros(1, np.float32) if marker.bias is None else marker.bias
        inputs = [self.builder.as_float(source), self.builder.new_bias(marker.step.path, bias)]
        self.builder.emit("ADD", 1, inputs, [output], options)

    def _substitute(self, op: Op) -> Op:
        is_subtracted = self.file.kind(op) == "ADD" and self._subtrahends.intersection(op.inputs)
        return self._as_difference(op) if is_subtracted else self._as_matmul(op)

    def _as_difference(self, op: Op) -> Op:
        builder, (a, b) = self.builder, sorted(op.inputs, key=self._subtrahends.__contains__)
        grid = builder.grids[source := builder.current(b)]
        unit = NamedGrid.label(Grid.of(grid.format, 1.0), f"{grid.name}/minus_one", grid.layer)
        factors = [source, builder.new_constant(unit.from_steps(np.full(1, -1)))]
        builder.replace(b, negated := builder.new_activation(b, grid))
        version = self._target.computing["MUL"].of(grid) or 1
        builder.emit("MUL", version, factors, [negated], schema.MulOptionsT())
        options = schema.SubOptionsT(op.builtinOptions.fusedActivationFunction)
        return self.file.make_op("SUB", 1, [a, b], op.outputs, options)

    def _as_matmul(self, op: Op) -> Op:
        """The converter takes any matrix for a kernel, which as integers may have no zero point."""
        file = self.file
        if file.kind(op) != "FULLY_CONNECTED" or max(op.inputs[2:], default=-1) >= 0:
            return op
        if len(file.tensors[op.inputs[0]].shape) != len(file.tensors[op.outputs[0]].shape):
            return op
        options = schema.BatchMatMulOptionsT(adjY=True)
        return file.make_op("BATCH_MATMUL", 1, op.inputs[:2], op.outputs, options)

    def _write_integer(self, op: Op) -> bool:
        file, builder, kind = self.file, self.builder, self.file.kind(op)
        operands = [tensor for tensor in op.inputs if file.is_float(tensor)]
        grid, versions = self._integer_form(op, operands)
        if grid and kind in ("ARG_MAX", "ARG_MIN") and grid.dtype == np.int16:  # It lacks that.
            dtype = np.float32 if self._target.is_microcontroller else np.int32
            wide = file.add_tensor(op.inputs[0], grid.name + marking.EXACT, dtype)
            builder.emit("CAST", 1, [builder.current(op.inputs[0])], [wide])
            builder.emit(kind, 1, [wide, op.inputs[1]], op.outputs, op.builtinOptions)
            return True
        if grid is None or versions is None or (version := versions.of(grid)) is None:
            return False
        grid = self._writable(op, grid)
        inputs = [builder.current(tensor) for tensor in op.inputs]
        if kind not in self._target.computing or versions is self._target.moving.get(kind):
            inputs = [
                builder.on_grid(old, grid) if old in operands else new
                for old, new in zip(op.inputs, inputs, strict=True)
            ]
        for tensor in filter(file.is_float, op.outputs):
            builder.replace(tensor, builder.new_activation(tensor, self._labelled(grid, tensor)))
        if kind in ("ADD", "SUB"):
            op.builtinOptions.potScaleInt16 = False
        if kind == "MUL" and np.prod([builder.grids[t].scale for t in inputs]) >= grid.scale:
            version = max(version, _MUL_THAT_RESCALES_UP)
        outputs = [builder.current(tensor) for tensor in op.outputs]
        builder.emit(kind, max(version, file.version(op)), inputs, outputs, op.builtinOptions)
        return True

    def _labelled(self, grid: NamedGrid, output: int) -> NamedGrid:
        """An op that keeps its input's grid still goes by its own layer, in errors and reports."""
        wanted = self._next_grid(output)
        if wanted and wanted.layer == grid.layer:
            return grid
        if wanted and wanted.equals(grid):
            return wanted
        layer = self._program.blame(self.file.name(output))[0]
        return NamedGrid.label(grid, f"{layer}:moved", layer)

    def _integer_form(
        self, op: Op, operands: list[int]
    ) -> tuple[NamedGrid | None, Versions | None]:
        """The grid that `op` would work on, and its kernel. Either is None if there is none."""
        kind = self.file.kind(op)
        wanted = self._next_grid(op.outputs[0]) if len(op.outputs) == 1 else None
        values = [self.file.floats(self.builder.current(tensor)) for tensor in operands]
        grids = [self.builder.grid(t) for t, v in zip(operands, values, strict=True) if v is None]
        sources = [grid for grid in grids if grid is not None and not grid.scale.ndim]
        alike = [source for source in sources if wanted and source.dtype == wanted.dtype]
        if kind in ("RELU", "RELU6") and sources:
            return sources[0], self._target.computing[kind]  # It is not to requantize.
        if kind == "SOFTMAX" and wanted and sources and sources[0].dtype == np.int8:
            return wanted, self._target.computing[kind]._replace(int16=2)  # It writes either.
        if kind in self._target.computing and len(alike) == len(operands) > 0:
            return wanted, self._target.computing[kind]
        is_one_grid = len(sources) == len(grids) > 0 and all(map(sources[0].equals, sources))
        if kind in self._target.interpolating:
            return sources[0] if is_one_grid and wanted else None, self._target.interpolating[kind]
        if is_one_grid and not any(v.any() for v in values if v is not None):
            return sources[0], self._target.moving.get(kind) or self._target.inspecting.get(kind)
        # Rounding before values are moved is the same as rounding after.
        return wanted if operands else None, self._target.moving.get(kind)

    def _writable(self, op: Op, wanted: NamedGrid) -> NamedGrid:
        """`wanted` if the kernel can write it, and else a grid that it can, to requantize from."""
        if (kind := self.file.kind(op)) not in self._target.fixed_outputs:
            return wanted

        def fixed(steps: int, zero_point: int, fmt: Format = wanted.format) -> NamedGrid:
            grid = Grid.of(fmt, 1 / steps, zero_point)
            return NamedGrid.label(grid, f"{wanted.name}/{kind}", wanted.layer)

        is_wide = self.file.dtype(self.builder.current(op.inputs[0])) == np.int16
        grid = fixed(2**15, 0) if is_wide else fixed(*self._target.fixed_outputs[kind])
        is_long = kind == "SOFTMAX" and has_fine_softmax(
            wanted.element, self.file.shape(op.outputs[0])[-1]
        )
        if wanted.equals(grid) and not is_long:
            return wanted
        if kind == "SOFTMAX" and not is_wide:  # Rounding twice does no harm if first much finer.
            return fixed(2**16, -(2**15), Format(IntType.of_width(16)))
        return grid

    def _write_float(self, op: Op) -> None:
        if self.file.is_custom(op):
            raise ConversionError(
                f"{self._program.subject(self.file.name(op.outputs[0]))} needs the TensorFlow op "
                f"{self.file.kind(op)}, which LiteRT does not have, not even in float."
            )
        op.inputs = [self.builder.as_float(tensor) for tensor in op.inputs]
        self.builder.ops.append(op)
