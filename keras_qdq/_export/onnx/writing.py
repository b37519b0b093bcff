"""Converting the marked trace, and making a complete and valid model of the result."""

import dataclasses
from pathlib import Path
from typing import Any, cast

import onnx
import tensorflow as tf

from keras_qdq._export.backend import Options
from keras_qdq._export.onnx import operators
from keras_qdq._export.onnx.building import SCALE_SUFFIX, OnnxBuilder
from keras_qdq._export.onnx.loops import give_grids, spare_names, tie_loops
from keras_qdq._export.onnx.rewriting import OnnxRewriter
from keras_qdq._export.onnx.tables import flatten_look_ups
from keras_qdq._export.onnx.tracing import OnnxProbe
from keras_qdq._export.program import Program
from keras_qdq._export.quiet import without_native_logs
from keras_qdq._export.result import ConversionError
from keras_qdq._export.trained import Trained
from keras_qdq._internals import tf2onnx_api
from keras_qdq._internals.tf_api import MARKER_OP
from keras_qdq._targets.onnxruntime import OnnxTarget

_NEWER_TYPES = {onnx.TensorProto.INT4, onnx.TensorProto.INT16}
_OPSET_OF_NEWER_TYPES = 21  # None of the operators that tf2onnx writes has changed since its opset.


def write(program: Program, path: Path, options: Options) -> Trained:
    probe = OnnxProbe(program, target := cast(OnnxTarget, program.target))
    function = program.trace(probe, spare := probe.spare)
    inputs = program.input_names
    # Inputs and outputs share one namespace.
    outputs = [f"{name}_output" if name in inputs else name for name in program.output_names]
    outputs += spare_names("output", spare.outputs)
    graph = _convert(function, program, inputs + spare_names("input", spare.inputs))
    _give_scopes(graph)
    builder = OnnxBuilder(graph, target, int8_weights=options.int8_weights)
    OnnxRewriter(graph, probe.markers, builder).run(give_grids(graph, builder, spare), outputs)
    _fence(_needed(builder.nodes, outputs), builder)
    tie_loops(graph, builder, spare)
    flatten_look_ups(builder)  # Not inside loops, whose tensors are too small to gain.
    nodes = builder.nodes
    _check_operators(nodes, program)
    used = {tensor for node in nodes for tensor in operators.reads(node)}
    constants = [constant for name, constant in builder.constants.items() if name in used]
    _name_the_batch(graph)
    name = program.model.name
    _save(onnx.helper.make_graph(nodes, name, graph.input, graph.output, constants), path, program)
    written = *builder.grids.values(), *builder.folded.values()
    grids = [grid for grid in written if grid.name + SCALE_SUFFIX in used]
    trained: Trained = {grid.name: dataclasses.replace(grid, values=None) for grid in grids}
    for tensor, entry in builder.checked.items():
        if tensor in used:
            trained[entry.name if entry.values is None else tensor] = entry
    return trained


def write_plain(function: Any, program: Program, path: Path) -> None:
    _save(_convert(function, program, program.input_names), path, program)


def _convert(
    function: tf.types.experimental.ConcreteFunction, program: Program, inputs: list[str]
) -> onnx.GraphProto:
    try:
        with without_native_logs():
            return tf2onnx_api.convert(function, inputs)
    except Exception as error:
        subject = program.subject(f"{error} {tf2onnx_api.failed_node(error)}")
        cause = f"{subject} is more than tf2onnx can take: {str(error)[-300:]}."
        raise ConversionError(cause) from error


def _give_scopes(graph: onnx.GraphProto) -> None:
    """Puts each node that tf2onnx added in the scope of one that reads it, for the audit."""
    scopes: dict[str, str] = {}
    for node in reversed(graph.node):
        if "/" not in node.name and node.output[0] in scopes:
            node.name = f"{scopes[node.output[0]]}/{node.name}"
        scopes.update(dict.fromkeys(node.input, node.name.rpartition("/")[0]))


def _needed(nodes: list[onnx.NodeProto], outputs: list[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(operators.reads(node))
            kept.append(node)
    return kept[::-1]


def _fence(nodes: list[onnx.NodeProto], builder: OnnxBuilder) -> None:
    """Puts a barrier before each product that ONNX Runtime would compute with other numbers."""
    builder.nodes = []
    for node in nodes:
        if node.op_type in operators.PRODUCTS and not operators.is_dynamic(node):
            data, kernel = node.input[:2]
            weights = builder.grids.get(kernel) if node.op_type == "MatMul" else None
            if data in builder.grids and kernel in builder.constants:  # It would round the kernel,
                node.input[0] = builder.barrier(node.name, data)
            elif weights and data not in builder.grids:  # or round the data,
                node.input[1] = builder.barrier(node.name, kernel)
            elif weights in builder.saturating:  # or saturate on a CPU without VNNI.
                node.input[1] = builder.emit(operators.INTEGER_BARRIER, node.name, [kernel])
        builder.add(node)


def _check_operators(nodes: list[onnx.NodeProto], program: Program) -> None:
    for node in (inner for outer in nodes for inner in operators.nested(outer)):
        if not onnx.defs.has(node.op_type):
            is_marker = node.op_type == MARKER_OP
            need = "a quantizer inside a loop" if is_marker else f"the op {node.op_type}"
            raise ConversionError(
                f"{program.subject(node.name)} needs {need}, which tf2onnx cannot convert.",
            )


def _name_the_batch(graph: onnx.GraphProto) -> None:
    for value in graph.input:
        for dimension in value.type.tensor_type.shape.dim[:1]:
            if dimension.dim_param:
                dimension.dim_param = "batch"


def _save(graph: onnx.GraphProto, path: Path, program: Program) -> None:
    is_newer = any(constant.data_type in _NEWER_TYPES for constant in graph.initializer)
    is_newer |= any("block_size" in operators.attributes(node) for node in graph.node)
    opset = onnx.helper.make_opsetid("", _OPSET_OF_NEWER_TYPES if is_newer else tf2onnx_api.OPSET)
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[opset], producer_name="keras_qdq"
    )
    path.write_bytes(model.SerializeToString())
    try:
        onnx.checker.check_model(path, full_check=True)  # From the file, which spares a copy.
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ConversionError(
            f"{program.subject(str(error))} came out of tf2onnx as invalid ONNX: {error}",
        ) from error
