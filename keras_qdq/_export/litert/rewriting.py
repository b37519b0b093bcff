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
from keras_qdq._export.litert import kernels
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.litert.linear import write_linear
from keras_qdq._export.litert.tensors import Tensors
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, ExportError
from keras_qdq._export.trained import Grid

Op: TypeAlias = schema.OperatorT


class Rewriter:
    def __init__(self, file: File, markers: list[marking.Marker], program: Program) -> None:
        self.file = file
        self.tensors = Tensors(file)
        self.activations: dict[str, int] = {}
        """The tensor behind each rounding marker, by the name of its grid."""
        self._markers = markers
        self._program = program
        self._readers: dict[int, list[Op]] = collections.defaultdict(list)
        self._written_kernels: set[int] = set()
        for op in file.graph.operators:
            for tensor in set(op.inputs):
                self._readers[tensor].append(op)

    def run(self) -> None:
        for op in self.file.graph.operators:
            if (marker := self._marker(op)) is not None:
                self._write_marker(op, marker)
            elif not (self._write_linear(op) or self._write_integer(self._as_matmul(op))):
                self._write_float(op)
        self.file.graph.operators = self.tensors.ops

    def _marker(self, op: Op) -> marking.Marker | None:
        if self.file.kind(op) != marking.MARKER_OP:
            return None
        return self._markers[flexbuffers.Loads(bytes(op.customOptions))[marking.MARKER_ATTRIBUTE]]

    def _next_marker(self, tensor: int, cls: type) -> tuple[Any, int]:
        """The marker of class `cls` that `tensor` reaches, unseen by others, by being moved."""
        while len(readers := self._readers[tensor]) == 1 and len(readers[0].outputs) == 1:
            marker, tensor = self._marker(readers[0]), readers[0].outputs[0]
            if isinstance(marker, cls):
                return marker, tensor
            if marker is not None or self.file.kind(readers[0]) not in kernels.MOVING:
                break
        return None, tensor

    def _target(self, tensor: int) -> Grid | None:
        """The grid to which `tensor` is about to be rounded."""
        marker, _ = self._next_marker(tensor, marking.Rounding)
        return marker.grid if marker else None

    def _write_marker(self, op: Op, marker: marking.Marker) -> None:
        tensors, source, output = self.tensors, op.inputs[0], op.outputs[0]
        if isinstance(marker, marking.Function):
            self._write_function(source, output, marker)
        elif isinstance(marker, marking.Rounding):
            if marker.grid.dtype == np.int16 and marker.grid.zero_point.any():
                raise ExportError(
                    f"Layer {marker.grid.layer!r} has 16-bit values with a zero point, which "
                    "LiteRT does not have. Make them symmetric, as the scheme 'w8a16' does."
                )
            tensors.replace(output, tensors.on_grid(source, marker.grid, marker.axis))
            self.activations[marker.grid.name] = tensors.current(output)
        elif isinstance(marker, marking.Kernel) and id(marker) not in self._written_kernels:
            self._write_epilogue(source, output, marker)
        else:
            tensors.replace(output, tensors.current(source))
        if isinstance(marker, marking.Kernel) and marker.result:
            tensors.floats[tensors.current(output)] = marker.result

    def _write_linear(self, op: Op) -> bool:
        if self.file.kind(op) not in kernels.LINEAR:
            return False
        marker, marked = self._next_marker(op.outputs[0], marking.Kernel)
        if marker is not None:
            self._written_kernels.add(id(marker))
            write_linear(self.tensors, op, marker, self._target(marked))
        return marker is not None

    def _write_epilogue(self, source: int, output: int, marker: marking.Kernel) -> None:
        """Bias and ReLU in float, behind a product that LiteRT has no integer kernel for."""
        options = schema.AddOptionsT()
        options.fusedActivationFunction = kernels.FUSED_ACTIVATIONS[marker.clamp]
        bias = np.zeros(1, np.float32) if marker.bias is None else marker.bias
        inputs = [self.tensors.as_float(source), self.tensors.new_bias(marker.layer, bias)]
        self.tensors.emit("ADD", 1, inputs, [output], options)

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
        file, tensors, kind = self.file, self.tensors, self.file.kind(op)
        operands = [tensor for tensor in op.inputs if file.is_float(tensor)]
        grid, versions = self._integer_form(op, operands)
        if grid and kind in ("ARG_MAX", "ARG_MIN") and grid.dtype == np.int16:
            wide = file.add_tensor(op.inputs[0], f"{grid.name}/wide", np.int32)  # It lacks int16.
            tensors.emit("CAST", 1, [tensors.current(op.inputs[0])], [wide])
            tensors.emit(kind, 1, [wide, op.inputs[1]], op.outputs, op.builtinOptions)
            return True
        if grid is None or versions is None or (version := versions.of(grid)) is None:
            return False
        grid = kernels.required_output(kind, grid)
        inputs = [tensors.current(tensor) for tensor in op.inputs]
        if versions is not kernels.COMPUTING.get(kind):
            inputs = [
                tensors.on_grid(old, grid) if old in operands else new
                for old, new in zip(op.inputs, inputs, strict=True)
            ]
        for tensor in filter(file.is_float, op.outputs):
            tensors.replace(tensor, tensors.new_activation(tensor, grid))
        if kind in ("ADD", "SUB"):
            op.builtinOptions.potScaleInt16 = False
        if kind == "MUL" and np.prod([tensors.grids[t].scale for t in inputs]) >= grid.scale:
            version = max(version, kernels.MUL_THAT_RESCALES_UP)
        outputs = [tensors.current(tensor) for tensor in op.outputs]
        tensors.emit(kind, max(version, file.version(op)), inputs, outputs, op.builtinOptions)
        return True

    def _integer_form(
        self, op: Op, operands: list[int]
    ) -> tuple[Grid | None, kernels.Versions | None]:
        """The grid that `op` would work on, and its kernel. Either is None if there is none."""
        kind = self.file.kind(op)
        target = self._target(op.outputs[0]) if len(op.outputs) == 1 else None
        values = [self.file.floats(self.tensors.current(tensor)) for tensor in operands]
        grids = [self.tensors.grid(t) for t, v in zip(operands, values, strict=True) if v is None]
        sources = [grid for grid in grids if grid is not None and not grid.scale.ndim]
        alike = [source for source in sources if target and source.dtype == target.dtype]
        if kind in kernels.COMPUTING and len(alike) == len(operands) > 0:
            return target, kernels.COMPUTING[kind]
        is_one_grid = len(sources) == len(grids) > 0 and all(map(sources[0].equals, sources))
        if kind in kernels.INTERPOLATING:
            return sources[0] if is_one_grid and target else None, kernels.INTERPOLATING[kind]
        if is_one_grid and not any(v.any() for v in values if v is not None):
            return sources[0], kernels.MOVING.get(kind) or kernels.INSPECTING.get(kind)
        # Rounding before values are moved is the same as rounding after.
        return target if operands else None, kernels.MOVING.get(kind)

    def _write_float(self, op: Op) -> None:
        if self.file.is_custom(op):
            raise ConversionError(
                f"{self._program.subject(self.file.name(op.outputs[0]))} needs the TensorFlow op "
                f"{self.file.kind(op)}, which LiteRT does not have, not even in float.",
                "Replace the layer, or export with format='saved_model'.",
            )
        op.inputs = [self.tensors.as_float(tensor) for tensor in op.inputs]
        self.tensors.ops.append(op)

    def _write_function(self, source: int, output: int, marker: marking.Function) -> None:
        tensors, file, layer = self.tensors, self.file, marker.layer
        grid, target = tensors.grid(source), self._target(output)
        if grid is None or target is None:  # The layers before it were float after all.
            raise ExportError(
                f"The input of layer {layer.source_path()!r} is not an integer tensor in LiteRT. "
                "Put a FakeQuant before it, or keep it in float with Rule(name, None)."
            )
        result = tensors.new_activation(output, target)
        tensors.replace(output, result)
        kind, versions = kernels.FUNCTIONS.get(layer.row().function or "", ("", None))
        version = versions.of(target) if versions and grid.dtype == target.dtype else None
        if version and kernels.required_output(kind, target) is target:
            options = _function_options(kind, layer.layer)
            tensors.emit(kind, version, [tensors.current(source)], [result], options)
            return
        limits = np.iinfo(grid.dtype)
        points = (np.arange(limits.min, limits.max + 1) - grid.zero_point).astype(np.float32)
        table = target.integers(np.nan_to_num(marker.apply(points * grid.scale)))
        signed, index = (file.add_tensor(source, f"{target.name}/{n}", np.int32) for n in "01")
        offset = file.add_constant("table_offset", np.asarray(-limits.min, np.int32))
        tensors.emit("CAST", 3 if grid.dtype == np.int8 else 1, [tensors.current(source)], [signed])
        tensors.emit("ADD", 1, [signed, offset], [index], schema.AddOptionsT())
        inputs = [tensors.new_constant(table, target), index]
        version = kernels.MOVING["GATHER"].of(target)
        tensors.emit("GATHER", version or 1, inputs, [result], schema.GatherOptionsT())


def _function_options(kind: str, layer: Any) -> Any:
    # An `Activation` layer has neither attribute, and uses its function's default.
    if kind == "GELU":
        return schema.GeluOptionsT(approximate=getattr(layer, "approximate", False))
    if kind == "LEAKY_RELU":
        return schema.LeakyReluOptionsT(alpha=getattr(layer, "negative_slope", 0.2))
    return None
