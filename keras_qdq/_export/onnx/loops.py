"""Tying a loop's body into a Scan, which takes, keeps and returns integers."""

import numpy as np
import onnx
from onnx import helper

from keras_qdq._export.loops import Loop, SpareEnds
from keras_qdq._export.onnx.building import OnnxBuilder
from keras_qdq._rewrite.graph import nodes_behind


def spare_names(role: str, tensors: list[object]) -> list[str]:
    return [f"loop/{role}_{number}" for number in range(len(tensors))]


def give_grids(graph: onnx.GraphProto, builder: OnnxBuilder, spare: SpareEnds) -> dict[str, str]:
    """Before the rewrite: makes the spare inputs integer. Returns the float form of each."""
    grids = dict(zip(spare_names("input", spare.inputs), spare.grids, strict=True))
    for value in graph.input:
        if grid := grids.get(value.name):
            value.type.tensor_type.elem_type = builder.activation_type(grid)
    return {name: builder.read_integers(name, grid) for name, grid in grids.items() if grid}


def tie_loops(graph: onnx.GraphProto, builder: OnnxBuilder, spare: SpareEnds) -> None:
    if not spare.loops:
        return
    types = {value.name: value for value in graph.input}
    outputs = [_integers_behind(builder, name) for name in spare_names("output", spare.outputs)]
    for loop in spare.resolved(spare_names("input", spare.inputs), outputs):
        _write_scan(builder, loop, types)
    del graph.input[-len(spare.inputs) :], graph.output[-len(outputs) :]
    builder.nodes = _behind(builder, [value.name for value in graph.output])


def _integers_behind(builder: OnnxBuilder, output: str) -> str:
    tensor = builder.producers[output].input[0]
    return builder.producers[tensor].input[0] if tensor in builder.grids else tensor


def _behind(builder: OnnxBuilder, outputs: list[str]) -> list[onnx.NodeProto]:
    return nodes_behind(outputs, builder.producers.get, lambda node: node.input)


def _write_scan(builder: OnnxBuilder, loop: Loop, types: dict[str, onnx.ValueInfoProto]) -> None:
    step, sequences, initial, arguments, returns, results = loop
    scope, count = step.path, len(sequences)
    # In a Scan the states come first. Each end of its body must be a tensor of its own.
    ends = [builder.emit("Identity", scope, [y]) for y in (*returns[1:], returns[0])]
    kinds = [types[y].type.tensor_type.elem_type for y in (*results[1:], results[0])]
    body = helper.make_graph(
        _behind(builder, ends),
        scope,
        [types[x] for x in (*arguments[count:], *arguments[:count])],
        list(map(helper.make_tensor_value_info, ends, kinds, [None] * len(ends))),
    )
    batch = builder.emit("Shape", scope, sequences[:1], end=1)

    def spread(state: str, like: str) -> str:
        rank = len(types[like].type.tensor_type.shape.dim)
        ones = builder.constant(f"{scope}/ones", np.ones(rank - 1, np.int64))
        shape = builder.emit("Concat", scope, [batch, ones], axis=0)
        return builder.emit("Expand", scope, [state, shape])

    collected = results[0] if step.return_sequences else f"{results[0]}/steps"
    builder.add(
        helper.make_node(
            "Scan",
            [*map(spread, initial, results[1:]), *sequences],
            [*results[1:], collected],
            f"{scope}/Scan_{results[0]}",
            body=body,
            num_scan_inputs=count,
            scan_input_axes=[1] * count,
            scan_input_directions=[int(step.go_backwards)] * count,
            scan_output_axes=[1],
        )
    )
    if not step.return_sequences:
        last = builder.constant(f"{scope}/last", np.array(-1))
        builder.add(helper.make_node("Gather", [collected, last], results[:1], collected, axis=1))
