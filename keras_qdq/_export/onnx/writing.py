"""Writes a lowered graph as an ONNX file.

An op on integer codes is written as its float operator, between DequantizeLinear and
QuantizeLinear. Runtimes fuse that pattern into an integer kernel.
"""

import collections
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from keras_qdq._export.backend import Draft, Options
from keras_qdq._export.onnx import operators, shortcuts
from keras_qdq._export.onnx.building import OnnxBuilder, element_type, nested, splice
from keras_qdq._export.pipeline import captured, example_of, lowered
from keras_qdq._export.program import Program, unused
from keras_qdq._export.result import Port
from keras_qdq._formats import Grid
from keras_qdq._graph import OPS, Graph, Kind, Node, Value
from keras_qdq._graph.passes.input_ranges import input_ranges
from keras_qdq._targets.onnxruntime.support import OPERATORS
from keras_qdq.layers._control import target_holders

_FEWEST_TABLE_ENTRIES = 256
_FEWEST_WEIGHTS_TO_CHOOSE = 512
"""Layers with fewer weights gain nothing from VNNI, so they get no choice of int8 or uint8."""


def write(program: Program, path: Path, options: Options) -> Draft:
    graph, names = captured(program, options)
    graph, float_ops = lowered(graph, program, options)
    # Inputs and outputs share one namespace.
    taken = [*program.input_names, *names]
    names = [unused(n, "_output", taken) if n in program.input_names else n for n in names]
    # The load-time choice of weight type is reliable only in ONNX Runtime, and a file with no
    # target may run elsewhere.
    has_target = any(layer.target_name for layer in target_holders(program.original))
    may_choose = options.int8_weights is None and has_target
    writer = OnnxWriter(program.target, bool(options.int8_weights), may_choose)
    writer.write(graph, program.input_names)
    for y, name in zip(graph.outputs, names, strict=True):
        writer.nodes.append(helper.make_node("Identity", [writer.real(y)], [name], f"{name}:"))
    ends = zip([*program.input_names, *names], [*graph.inputs, *graph.outputs], strict=True)
    ports = [Port(name, x.shape, x.dtype) for name, x in ends]
    inputs, outputs = ports[: len(graph.inputs)], ports[len(graph.inputs) :]
    batched = [value_info(x.name, x.dtype, [x.shape[0] or "batch", *x.shape[1:]]) for x in inputs]
    results = [value_info(y.name, y.dtype, y.shape) for y in outputs]
    writer.save(path, program.model.name, batched, results, apart=False)
    ops = collections.Counter(inner.op_type for node in writer.nodes for inner in nested(node))
    example = list(map(example_of(graph, program).get, graph.inputs))
    facts = dict(ops), float_ops, writer.layers, example, input_ranges(graph)
    return Draft(path, program, options, inputs, outputs, *facts)


def value_info(name: str, dtype: str | int, shape: Any) -> onnx.ValueInfoProto:
    storage = dtype if isinstance(dtype, int) else element_type(dtype)
    return helper.make_tensor_value_info(name, storage, shape)


class OnnxWriter(OnnxBuilder):
    def __init__(self, target: Any, int8_weights: bool, may_choose: bool) -> None:
        super().__init__()
        self._may_choose = may_choose
        self.target, self.int8_weights, self._is_in_loop = target, int8_weights, False
        self._stored: dict[Value, str] = {}
        """The name of each value as it is stored: as integers if it has a grid."""

    def write(self, graph: Graph, input_names: list[str]) -> None:
        self._stored.update(zip(graph.inputs, input_names, strict=True))
        for node in (node for node in graph.operations if node.op != "as_codes"):
            self.layer, x = node.origin.layer, (*node.inputs, node.output)[0]
            is_around_loop = node.op == "broadcast" or (node.op, x.op) == ("gather", "loop")
            if node.op == "island":
                results = splice(self, node.attrs["island"], list(map(self.real, node.inputs)))
            elif node.op in ("loop", "table"):
                results = self._loop(node) if node.op == "loop" else [self._table(*node.inputs)]
            elif shorter := shortcuts.in_one_operator(self, node):
                results = [shorter]
            elif node.grid and is_around_loop:  # A loop's tensors are raw integer codes.
                inputs, attrs = operators.arguments(self, node, self.stored(x))
                results = [self.emit(OPERATORS[node.op], *inputs, **attrs)]
            else:
                grids = [type.grid for type in node.types]
                results = list(map(self._quantized, self.compute(node), grids))
            self._stored.update(zip(node.outputs, results, strict=True))

    def real(self, x: Value) -> str:
        """Returns the name of a tensor with the real values of `x`, dequantized if necessary."""
        return self._dequantize(x, self.stored(x), self.storage(x)) if x.grid else self.stored(x)

    def stored(self, x: Value) -> str:
        if x.data is not None:
            role = x.node.attrs.get("role", "constant")
            return self.constant(x.data, role, self.storage(x) if x.grid else None)
        if x.op == "as_codes" and x not in self._stored:
            self._stored[x] = self._quantized(self._as_float(x), x.grid)
        return self._stored[x]

    def sizes(self, x: Value) -> Any:
        """Returns `x` as an int64 vector, as ONNX takes sizes. A scalar becomes a vector."""
        inputs = x.node.inputs
        if x.data is not None:
            return np.int64(x.data).reshape(x.shape or 1)
        if x.op == "concatenate":
            return self.emit("Concat", *map(self.sizes, inputs), axis=0)
        if x.op == "reshape" and not inputs[0].rank:
            return self.sizes(inputs[0])
        is_size = x.op == "gather" and inputs[0].op == "shape" and not x.rank
        if is_size and (axis := inputs[1].data) is not None and axis >= 0:
            source = self.stored(inputs[0].node.inputs[0])
            return self.emit("Shape", source, start=int(axis), end=int(axis) + 1)
        if x.op == "shape":
            return self.emit("Shape", self.stored(inputs[0]))
        wide = self.emit("Cast", self.real(x), to=TensorProto.INT64)
        return wide if x.rank else self.emit("Reshape", wide, [1])

    def signed_codes(self, x: Value) -> str:
        """Returns the name of a constant's signed codes. Packed 4-bit codes are cast to int8."""
        if self.storage(x) != TensorProto.INT4:
            return self.constant(x.data, x.node.attrs.get("role", "constant"))
        return self.emit("Cast", self.stored(x), to=TensorProto.INT8)

    def storage(self, x: Value) -> int:
        return (
            TensorProto.INT4 if x.is_packed and not self.int8_weights else self.storage_of(x.grid)
        )

    def storage_of(self, grid: Grid) -> int:
        """Returns the ONNX element type that stores the codes of `grid`.

        With uint8 weights, ONNX Runtime picks integer kernels that are exact on CPUs without VNNI.
        """
        is_unsigned = not (grid.is_wide or self.target.signed)
        return TensorProto.UINT8 if is_unsigned else element_type(grid.dtype)

    def _as_float(self, x: Value) -> str:
        return self.emit("Cast", self.real(x.node.inputs[0]), to=TensorProto.FLOAT)

    def _quantized(self, name: str, grid: Grid | None) -> str:
        if grid is None:
            return name
        return self.emit("QuantizeLinear", name, *self.parameters(grid, self.storage_of(grid)))

    def _dequantize(self, x: Value, name: str, storage: int) -> str:
        fmt = x.grid.format
        layout = {"axis": fmt.axis % x.rank} if fmt.per_channel else {}
        if fmt.group_size:
            layout = {"axis": int(fmt.axis == 0), "block_size": fmt.group_size}
        return self.emit("DequantizeLinear", name, *self.parameters(x.grid, storage), **layout)

    def compute(self, node: Node) -> list[str]:
        """Returns the node's results in float, or in their own type if they have no grid."""
        x, operator = node.inputs[0], OPERATORS[node.op]
        if node.op in ("quantize", "dequantize"):
            return [self._as_float(x) if x.op == "as_codes" else self.real(x)]
        if node.op == "clamp":
            return [self.clamped(self.real(x), node)]
        if OPS[node.op].kind is Kind.LINEAR:
            return [self.clamped(self._linear(node), node)]
        if node.op == "cast" and x.grid:
            if node.output.dtype == x.dtype:
                return [self.signed_codes(x)]
            return [self.emit("Cast", self.signed_codes(x), to=element_type(node.output.dtype))]
        if node.op == "gather" and x.data is not None and x.rank == 1 and not x.grid:
            return [self._look_up(x.data, self.real(x), self.real(node.inputs[1]))]
        inputs, attrs = operators.arguments(self, node, self.real(x))
        may_saturate = node.grid and self.target.signed and not self.int8_weights
        if node.op == "matmul" and node.inputs[1].data is not None and may_saturate:
            inputs[1] = self.emit("Max", inputs[1])  # This copy keeps ONNX Runtime from fusing.
        results = self.emit(operator, *inputs, count=len(node.types), **attrs)
        if operator in ("Shape", "ArgMax", "ArgMin", "TopK"):  # Their last result is int64.
            return [*results[:-1], self.emit("Cast", results[-1], to=TensorProto.INT32)]
        return [self.clamped(y, node) for y in results]

    def clamped(self, name: str, node: Node) -> str:
        if (clamp := node.attrs.get("clamp")) is None:
            return name
        bounds = map(np.float32, clamp)
        return self.emit("Clip", name, *bounds) if clamp[1] == 6 else self.emit("Relu", name)

    def _linear(self, node: Node) -> str:
        (x, kernel, bias), operator = node.inputs, OPERATORS[node.op]
        if "dynamic" in node.attrs:
            dense = operators.dense_in_groups if kernel.is_grouped else operators.dense_by_rows
            return dense(self, self.real(x), node, self.real(bias))
        attrs = {"transB": 1} if node.op == "dense" else operators.window_attributes(node)
        if node.op in ("conv", "depthwise") and x.shape[1] != kernel.shape[1]:
            attrs["group"] = (x.shape[1] or 0) // (kernel.shape[1] or 1)
        inputs = [self.real(x)]
        if kernel.grid and not kernel.grid.is_wide and (kernel.is_packed or self.int8_weights):
            inputs.append(self._dequantize(kernel, self.signed_codes(kernel), TensorProto.INT8))
        elif self._may_choose_kernels(kernel):
            inputs.append(self._fastest_exact_weights(kernel))
        else:
            inputs.append(self.real(kernel))
        if bias.grid or not node.grid or self.int8_weights:
            return self.emit(operator, *inputs, self.real(bias), **attrs)
        # These forms compute the same sums, but keep ONNX Runtime from choosing its integer kernels
        # that saturate.
        if node.op == "dense":
            return self.emit(operator, *inputs, bias.data * 2, beta=0.5, **attrs)
        per_channel = bias.data.reshape(-1, *[1] * (x.rank - 2))
        return self.emit("Add", self.emit(operator, *inputs, **attrs), per_channel)

    def _may_choose_kernels(self, kernel: Value) -> bool:
        if not self._may_choose or self._is_in_loop or kernel.data is None:
            return False
        is_large = kernel.data.size >= _FEWEST_WEIGHTS_TO_CHOOSE
        return is_large and bool(kernel.grid) and self.storage(kernel) == TensorProto.UINT8

    def _fastest_exact_weights(self, kernel: Value) -> str:
        codes = self.signed_codes(kernel)
        return operators.unless_it_saturates(
            self,
            kernel,
            lambda: self._dequantize(kernel, codes, TensorProto.INT8),
            lambda: self._dequantize(kernel, operators.unsigned(self, codes), TensorProto.UINT8),
            (TensorProto.FLOAT, kernel.shape),
        )

    def _table(self, x: Value, table: Value) -> str:
        is_signed = self.storage(x) != TensorProto.UINT8  # A negative index counts from the end.
        entries = np.roll(table.data, len(table.data) // 2 * is_signed)
        ids = self.emit("Cast", self.stored(x), to=TensorProto.INT32)
        return self._look_up(entries, self.constant(entries, "table", self.storage(table)), ids)

    def _look_up(self, entries: np.ndarray, table: str, ids: str) -> str:
        """Looks `ids` up in a table, with GatherElements where that is faster.

        GatherElements takes a tenth of Gather's time, but the tensors in a loop are too small to
        gain.
        """
        if self._is_in_loop or len(entries) < _FEWEST_TABLE_ENTRIES:
            return self.emit("Gather", table, ids)
        found = self.emit("GatherElements", table, self.emit("Reshape", ids, [-1]))
        return self.emit("Reshape", found, self.emit("Shape", ids), allowzero=1)

    def _loop(self, node: Node) -> list[str]:
        """Writes a loop as a Scan, which has the states first among its inputs and its outputs."""
        attrs, body, count = node.attrs, node.attrs["body"], node.attrs["sequences"]
        inputs = list(map(self.stored, (*node.inputs[count:], *node.inputs[:count])))

        def declared(name: str, x: Value) -> onnx.ValueInfoProto:
            return value_info(name, self.storage_of(x.grid) if x.grid else x.dtype, x.shape)

        def write_body() -> tuple[list[Any], list[Any]]:
            self.write(body, names := [self.name("argument") for _ in body.inputs])
            arguments = list(map(declared, names, body.inputs))
            results = [declared(self.emit("Identity", self.stored(y)), y) for y in body.outputs]
            return arguments[count:] + arguments[:count], results[1:] + results[:1]

        outer = self._stored, self._is_in_loop, self.layer
        self._stored, self._is_in_loop = {}, True
        graph = self.subgraph(self.layer, write_body)
        self._stored, self._is_in_loop, self.layer = outer
        layout = {"scan_input_axes": [1] * count, "scan_output_axes": [1], "num_scan_inputs": count}
        layout["scan_input_directions"] = [int(attrs["go_backwards"])] * count
        *states, y = self.emit("Scan", *inputs, count=len(node.types), body=graph, **layout)
        return [y, *states]
