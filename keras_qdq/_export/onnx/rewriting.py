"""Turning the marked float graph into a quantized one, node by node.

A runtime fuses an operator into an integer kernel if it sits right between DequantizeLinear and
QuantizeLinear. So each rounding is done as early as gives the same numbers, and is repeated behind
each operator that only moves values. No grid is ever made up.
"""

import collections
import copy
import json

import numpy as np
import onnx

from keras_qdq._export import marking
from keras_qdq._export.onnx import operators
from keras_qdq._export.onnx.building import OnnxBuilder
from keras_qdq._export.onnx.folding import folded_weight, looked_up_rows
from keras_qdq._export.onnx.linear import write_linear
from keras_qdq._export.trained import Constant, NamedGrid, refuse_zero_point
from keras_qdq._internals.tf2onnx_api import AXES_ATTRIBUTE
from keras_qdq._internals.tf_api import MARKER_ATTRIBUTE, MARKER_OP
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.ops._types import NO_CLAMP, Clamp

Node = onnx.NodeProto


class OnnxRewriter:
    def __init__(
        self, graph: onnx.GraphProto, markers: list[marking.Marker], builder: OnnxBuilder
    ) -> None:
        self._graph = graph
        self._markers = markers
        self._builder = builder
        self._replaced: dict[str, str] = {}
        self._tables: dict[str, Constant] = {}
        """The folded weights, any of which may be an embedding's table."""
        self._outputs = {output.name for output in graph.output}
        self._readers: dict[str, list[Node]] = collections.defaultdict(list)
        for node in graph.node:
            for tensor in operators.reads(node) if node.op_type != "Shape" else ():
                self._readers[tensor].append(node)

    def run(self, replaced_inputs: dict[str, str], output_names: list[str]) -> None:
        """Writes the new nodes to `builder`, where some end up unused."""
        self._replaced |= replaced_inputs
        for original in self._graph.node:
            node = copy.deepcopy(original)
            for inner in operators.nested(node):
                inner.input[:] = [self._replaced.get(tensor, tensor) for tensor in inner.input]
            if (marker := self._marker(node)) is not None:
                self._replaced[node.output[0]] = self._write_marker(node, marker)
            elif table := self._table_of(node):
                self._replaced[node.output[0]] = looked_up_rows(self._builder, table, node.input[1])
            else:
                self._write_operator(node)
        for output, name in zip(self._graph.output, output_names, strict=True):
            result, output.name = self._replaced.get(output.name, output.name), name
            self._builder.add(onnx.helper.make_node("Identity", [result], [name], f"{name}:result"))

    def _marker(self, node: Node) -> marking.Marker | None:
        if node.op_type != MARKER_OP:
            return None
        return self._markers[operators.attributes(node)[MARKER_ATTRIBUTE]]

    def _table_of(self, node: Node) -> Constant | None:
        takes_rows = node.op_type == "Gather" and not operators.attributes(node).get("axis")
        table = self._tables.get(node.input[0]) if takes_rows else None
        return None if table is None or table.grid.format.group_size else table

    def _next_grid(self, tensor: str) -> NamedGrid | None:
        """The grid to which `tensor` is about to be rounded, with nothing else reading it."""
        while len(readers := self._readers[tensor]) == 1 and tensor not in self._outputs:
            reader = readers[0]
            if isinstance(marker := self._marker(reader), marking.Rounding):
                return marker.grid
            commutes = reader.op_type in operators.RESHAPING or (
                reader.op_type in operators.CLAMPS and not self._builder.target.fuses_relu
            )
            if not commutes or reader.input[0] != tensor:
                break
            tensor = reader.output[0]
        return None

    def _write_marker(self, node: Node, marker: marking.Marker) -> str:
        builder, source, wanted = self._builder, node.input[0], self._next_grid(node.output[0])
        if isinstance(marker, marking.Rounding) and marker.weight:
            if marker.is_integer or not builder.target.folds_weights:
                return builder.weight(marker.weight)
            self._tables[floats := folded_weight(builder, marker.weight)] = marker.weight
            return floats
        if isinstance(marker, marking.Rounding):
            refuse_zero_point(marker.grid, builder.target)
            rounded = builder.on_grid(source, marker.grid)
            if builder.grids[rounded] is marker.grid:
                builder.producers[rounded].name = marker.grid.name
                self._label(rounded, marker.grid.name, node)
            return rounded
        if isinstance(marker, marking.Function):
            grid = builder.grid(source)
            assert grid is not None and wanted is not None
            return builder.look_up(source, marker.table(grid, wanted))
        if isinstance(marker, marking.Product):
            fused = wanted if marker.step.plan.arithmetic is Arithmetic.INTEGER else None
            source = self._write_product(source, marker, fused)
            source = self._clamp(node, source, marker.step.plan.clamp, fused)
            if marker.result and source in builder.producers:
                builder.checked[source] = marker.result
                self._label(source, marker.result.name, node)
            if fused:
                return source
        # It was computed in float, and must not be taken for an integer kernel's result.
        return builder.barrier(node.name, source) if wanted else source

    def _label(self, tensor: str, name: str, marker: Node) -> None:
        """For `load_activations`."""
        axes = operators.attributes(marker).get(AXES_ATTRIBUTE)
        self._builder.producers[tensor].doc_string = json.dumps(
            {"name": name, AXES_ATTRIBUTE: axes}
        )

    def _write_product(self, tensor: str, marker: marking.Product, wanted: NamedGrid | None) -> str:
        """Writes the product behind `tensor` anew, and then the nodes that rearrange its result."""
        builder = self._builder
        node = builder.producers.get(tensor)
        if node is None:  # It had a constant input, and is folded.
            total = builder.values(tensor) + (0 if marker.bias is None else marker.bias)
            result = builder.constant(f"{marker.step.path}:folded", total)
        elif node.op_type in operators.PRODUCTS:
            result = write_linear(builder, node, marker)
        else:
            inputs = [self._write_product(node.input[0], marker, wanted), *node.input[1:]]
            result = builder.emit(node.op_type, node.name, inputs, **operators.attributes(node))
        if wanted is None or (builder.target.fuses_relu and marker.step.plan.clamp != NO_CLAMP):
            return result
        return builder.on_grid(result, wanted)

    def _clamp(self, node: Node, tensor: str, clamp: Clamp, wanted: NamedGrid | None) -> str:
        builder, (low, high) = self._builder, clamp
        if clamp == NO_CLAMP or _lies_within(builder.grid(tensor), clamp):
            return tensor
        if high == np.inf:
            tensor = builder.emit("Relu", node.name, [tensor])
        else:
            limits = [builder.constant("limit", np.asarray(v, np.float32)) for v in (low, high)]
            tensor = builder.emit("Clip", node.name, [tensor, *limits])
        return builder.on_grid(tensor, wanted) if wanted else tensor

    def _write_operator(self, node: Node) -> None:
        builder, grids = self._builder, [self._result_grid(node, y) for y in node.output]
        source = builder.grid(node.input[0]) if node.input else None
        if (
            source
            and grids[0]
            and source.equals(grids[0])
            and _lies_within(source, self._limits(node))
        ):
            self._replaced[node.output[0]] = node.input[0]
            return
        if node.op_type == "Where" and grids[0]:
            # ONNX Runtime would make up a grid for a constant, such as a mask's -1e9.
            for n in (n for n in (1, 2) if node.input[n] in builder.constants):
                node.input[n] = builder.weight(grids[0].quantize(builder.values(node.input[n])))
        builder.add(node)
        for output, grid in zip(node.output, grids, strict=True):
            if grid:
                self._replaced[output] = builder.on_grid(output, grid)

    def _result_grid(self, node: Node, output: str) -> NamedGrid | None:
        inherited, wanted = self._inherited(node), self._next_grid(output)
        # Equal grids may differ in name, and the file should name the layer that comes now.
        return wanted if wanted and (not inherited or inherited.equals(wanted)) else inherited

    def _inherited(self, node: Node) -> NamedGrid | None:
        """The one grid of all values that `node` passes on. Zero is on every grid."""
        builder = self._builder
        grids = [
            builder.grid(source)
            for source in operators.sources(node)
            if source not in builder.constants or builder.values(source).any()
        ]
        first = grids[0] if grids else None
        return first if first and all(grid and grid.equals(first) for grid in grids) else None

    def _limits(self, node: Node) -> Clamp | None:
        if node.op_type == "Relu":
            return 0.0, np.inf
        limits = node.input[1:]
        if node.op_type == "Clip" and sum(v in self._builder.constants for v in limits) == 2:
            low, high = (float(self._builder.values(limit)) for limit in limits)
            return low, high
        return None


def _lies_within(grid: NamedGrid | None, clamp: Clamp | None) -> bool:
    return grid is not None and clamp is not None and grid.lies_within(clamp)
