"""Writing a function of each element: as its own op, as a few others, or as a table."""

import dataclasses
import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._catalog.elementwise import negative_slope
from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.flatbuffer import FUSED_ACTIVATIONS
from keras_qdq._export.marking import Function, live_grid
from keras_qdq._export.result import ExportError
from keras_qdq._export.trained import Constant, NamedGrid
from keras_qdq._formats import Format, Grid, IntType, QuantizedTensor
from keras_qdq._targets import ethos_u
from keras_qdq._targets.arithmetic.reference import three_in
from keras_qdq._targets.litert import LiteRTTarget
from keras_qdq.layers._exact_operations import true_table

_NEAR_A_TIE = 2.0**-13
"""In steps. A table that is filled in float32 is less than this off."""


def write_function(
    builder: LiteRTBuilder,
    target: LiteRTTarget,
    marker: Function,
    op: schema.OperatorT,
    wanted: NamedGrid | None,
) -> None:
    step, source, grid = marker.step, builder.current(op.inputs[0]), builder.grid(op.inputs[0])
    if grid is None or wanted is None:  # The layers before it were float after all.
        raise ExportError(
            f"The input of layer {step.path!r} is not an integer tensor in LiteRT. "
            "Put a FakeQuant before it, or keep it in float with Rule(name, None)."
        )
    result = builder.new_activation(op.outputs[0], wanted)
    builder.replace(op.outputs[0], result)
    writer = _FunctionWriter(builder, target, source, result)
    match kind := _op_for(target, marker, grid, wanted):
        case "HARD_SIGMOID":
            writer.hard_sigmoid(np.float32(6 * np.float64(wanted.scale)), result)
        case "GATED_HARD_SWISH":
            writer.gated_hard_swish()
        case None:
            writer.table(marker.table(grid, wanted))
        case _:
            version = target.functions[step.plan.row.function or ""][1].of(wanted)
            builder.emit(kind, version or 1, [source], [result], _options(kind, step.layer))


def _op_for(target: LiteRTTarget, marker: Function, x: Grid, y: Grid) -> str | None:
    kind = target.function_op(marker.step.plan.row.function or "", x.element, y.element)
    if kind and kind in target.fixed_outputs:
        steps, zero_point = (2**15, 0) if y.dtype == np.int16 else target.fixed_outputs[kind]
        if not y.equals(Grid.of(y.format, 1 / steps, zero_point)):
            return None
    if kind == "HARD_SWISH" and x.scale >= 128 * y.scale:  # The kernel refuses that.
        return None
    if marker.step.target and kind in target.float_tables and y.dtype == np.int8:
        true = np.asarray(true_table(marker.step, live_grid(x), live_grid(y)))
        return None if (np.abs(true % 1 - 0.5) < _NEAR_A_TIE).any() else kind
    return kind


def _options(kind: str, layer: Any) -> Any:
    if kind == "GELU":
        return schema.GeluOptionsT(approximate=getattr(layer, "approximate", False))
    return schema.LeakyReluOptionsT(alpha=negative_slope(layer)) if kind == "LEAKY_RELU" else None


@dataclasses.dataclass
class _FunctionWriter:
    builder: LiteRTBuilder
    target: LiteRTTarget
    source: int
    result: int

    def hard_sigmoid(self, sixfold_scale: np.float32, result: int) -> None:
        """`relu6(x + 3) / 6`. The division changes the scale, and no integer."""
        y = self.builder.grids[result]
        raised = self._activation(Grid.of(y.format, sixfold_scale, y.zero_point))
        options = schema.AddOptionsT(FUSED_ACTIVATIONS["relu6"], potScaleInt16=False)
        self._compute("ADD", [self.source, self._number(*three_in(y.element))], raised, options)
        self._compute("MUL", [raised, self._number(1, 1 / 6)], result, schema.MulOptionsT())

    def gated_hard_swish(self) -> None:
        y = self.builder.grids[self.result]
        sixfold_scale = np.float32(6 / y.element.quant_max)
        gate = self._activation(Grid.of(y.format, np.float64(sixfold_scale) / 6))
        self.hard_sigmoid(sixfold_scale, gate)
        self._compute("MUL", [self.source, gate], self.result, schema.MulOptionsT())

    def table(self, table: Constant) -> None:
        builder, file, grid = self.builder, self.builder.file, self.builder.grids[self.source]
        if self.target.npu and grid.dtype == table.grid.dtype == np.int8 and self._staircase(table):
            return
        if (version := self.target.moving["GATHER"].of(table.grid)) is None:
            raise ExportError(
                f"Layer {table.grid.layer!r} needs a table of 16-bit values, which "
                f"{self.target.runtime} can't look up. Give it 8 bits with Rule(name, 'int8')."
            )
        names = (f"{table.grid.name}/{n}" for n in "01")
        signed, index = (file.add_tensor(self.source, name, np.int32) for name in names)
        offset = file.add_constant("table_offset", np.asarray(-np.iinfo(grid.dtype).min, np.int32))
        builder.emit("CAST", 3 if grid.dtype == np.int8 else 1, [self.source], [signed])
        builder.emit("ADD", 1, [signed, offset], [index], schema.AddOptionsT())
        inputs = [builder.new_constant(table), index]
        builder.emit("GATHER", version, inputs, [self.result], schema.GatherOptionsT())

    def _staircase(self, table: Constant) -> bool:
        """The table as two dense layers, since an NPU has no GATHER. False if that is too large.

        Unit `k` of the first is 1 from stair `k` on and 0 below it. The second adds up the heights.
        """
        builder, shape = self.builder, self.builder.file.shape(self.source)
        x, y, steps = builder.grids[self.source], table.grid, table.steps()
        rises = np.diff(steps)
        # A stair is at most as high as a weight.
        parts = [np.clip(rises - np.clip(rises, -127 * n, 127 * n), -127, 127) for n in range(3)]
        is_stair = np.concatenate(parts) != 0
        is_stair[0] = True
        heights = np.concatenate(parts)[is_stair]
        below = np.tile(np.arange(-128, 127) - x.zero_point, 3)[is_stair]
        count, stairs = math.prod(shape), len(heights)
        if count * stairs > ethos_u.LARGEST_STAIRCASE:
            return False
        column = self._activation(x, [count, 1])
        is_above = self._activation(Grid.of(y.format, 1.0, 126), [count, stairs])
        total = self._activation(y, [count, 1])
        self._reshape(self.source, column)
        self._dense(column, np.ones((stairs, 1)), -below, is_above, "relu")
        self._dense(is_above, heights[None], steps[:1], total, None)
        self._reshape(total, self.result)
        return True

    def _dense(
        self, x: int, kernel: np.ndarray, bias: np.ndarray, y: int, relu: str | None
    ) -> None:
        """In steps: the scales cancel."""
        before, after = (self.builder.grids[tensor].scale for tensor in (x, y))
        weights = self._constant(kernel, IntType.of_width(8), after / before)
        inputs = [x, weights, self._constant(bias, self.target.bias, after)]
        options = schema.FullyConnectedOptionsT(FUSED_ACTIVATIONS[relu])
        version = self.target.linear["FULLY_CONNECTED"].integer.int8
        self.builder.emit("FULLY_CONNECTED", version or 1, inputs, [y], options)

    def _reshape(self, x: int, y: int) -> None:
        shape = self.builder.file.add_constant("shape", np.array(self.builder.file.shape(y), "i4"))
        self.builder.emit("RESHAPE", 1, [x, shape], [y])

    def _compute(self, kind: str, inputs: list[int], y: int, options: Any) -> None:
        version = self.target.computing[kind].of(self.builder.grids[y])
        self.builder.emit(kind, version or 1, inputs, [y], options)

    def _number(self, code: int, scale: float) -> int:
        return self._constant(np.full(1, code), self.builder.grids[self.result].element, scale)

    def _constant(self, codes: np.ndarray, element: IntType, scale: Any) -> int:
        grid = self._named(Grid.of(Format(element), scale))
        return self.builder.new_constant(QuantizedTensor(codes.astype(element.dtype), grid))

    def _activation(self, grid: Grid, shape: list[int] | None = None) -> int:
        like = self.result if shape is None else self.builder.file.add_reshaped(self.result, shape)
        return self.builder.new_activation(like, self._named(grid))

    def _named(self, grid: Grid) -> NamedGrid:
        own = self.builder.grids[self.result]
        return NamedGrid.label(grid, f"{own.name}/part", own.layer)
