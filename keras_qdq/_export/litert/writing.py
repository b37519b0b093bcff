"""Converting the marked trace, and giving the result its inputs, outputs and signature."""

from pathlib import Path
from typing import Any, cast

import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.backend import Options
from keras_qdq._export.litert import microcontroller
from keras_qdq._export.litert.auditing import float_ops
from keras_qdq._export.litert.building import LiteRTBuilder
from keras_qdq._export.litert.flags import select_by_products
from keras_qdq._export.litert.flatbuffer import File, short_name
from keras_qdq._export.litert.inputs import integer_input, round_float_inputs
from keras_qdq._export.litert.loops import give_grids, tie_loops
from keras_qdq._export.litert.overflow import check_overflow
from keras_qdq._export.litert.rewriting import LiteRTRewriter
from keras_qdq._export.litert.running import with_true_shapes
from keras_qdq._export.marking import Fence, Marker, MarkingProbe, Product
from keras_qdq._export.program import Program
from keras_qdq._export.quiet import without_native_logs
from keras_qdq._export.result import ConversionError
from keras_qdq._export.trained import Trained, refuse
from keras_qdq._targets.litert import RELEASE_WITH_GROUPS, LiteRTTarget, oldest_runtime
from keras_qdq._targets.target import Target


def write(program: Program, path: Path, options: Options) -> Trained:
    target = cast(LiteRTTarget, program.target)
    probe = MarkingProbe(program, target)
    # The fence takes the name that the converter gives to an output, so its op keeps its own.
    file = _convert(program.trace(probe, probe.spare, lambda y: probe.mark(y, Fence())), program)
    _check_dynamic_formats(probe.markers, target)
    if target.is_microcontroller:
        microcontroller.substitute_ops(file)
    rewriter = LiteRTRewriter(file, probe.markers, program, target)
    builder, graph = rewriter.builder, file.graph
    give_grids(builder, probe.spare)
    rewriter.run()
    check_overflow(builder, program)
    tie_loops(builder, probe.spare, target)
    file.drop_unused_ops(map(builder.current, graph.outputs))
    if target.npu:
        select_by_products(builder, target)
    for name, tensor in reversed(rewriter.activations.items()):
        if builder.grids[tensor].name == name:
            file.tensors[tensor].name = name.encode()
    is_integer = all(program.prepares_input(op.scoped_name) for op in float_ops(file))
    if is_integer if options.integer_io is None else options.integer_io:
        graph.outputs = [builder.current(tensor) for tensor in graph.outputs]
        graph.inputs = [integer_input(builder, tensor) for tensor in graph.inputs]
    else:
        graph.outputs = [builder.as_float(tensor) for tensor in graph.outputs]
    round_float_inputs(builder, program)
    _sign(file, program, builder)
    for tensor, entry in builder.floats.items():
        if entry.values is None and tensor not in graph.outputs:
            file.tensors[tensor].name += f";{entry.name}".encode()
    ops = [(file.kind(op), file.version(op)) for op in file.all_ops()]
    has_groups = any(grid.format.group_size for grid in builder.grids.values())
    at_least = RELEASE_WITH_GROUPS if has_groups else file.runtime_version()
    file.set_runtime_version(oldest_runtime(ops, at_least))
    if not target.is_microcontroller:
        file.drop_unused_ops(graph.outputs)
        microcontroller.lock_out_unless_right(file)
    entries = [(file.tensors[n], entry) for n, entry in (builder.floats | builder.grids).items()]
    path.write_bytes(with_true_shapes(file.to_bytes(), program))
    if target.is_microcontroller:
        microcontroller.check_ops(file, program, target)
    kept = set(map(short_name, file.tensors))
    return {name: entry for tensor, entry in entries if (name := short_name(tensor)) in kept}


def write_plain(function: Any, program: Program, path: Path) -> None:
    path.write_bytes(_convert(function, program).to_bytes())


def _convert(function: tf.types.experimental.ConcreteFunction, program: Program) -> File:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.allow_custom_ops = True
    try:
        with without_native_logs():
            return File(converter.convert())
    except Exception as error:
        failures = [e for e in getattr(error, "errors", []) if e.location.call]
        nodes = " ".join(call.name for e in failures for call in e.location.call)
        reasons = [e.error_message.partition(": %")[0] for e in failures] or [str(error)]
        raise ConversionError(
            f"{program.subject(nodes)} is more than TensorFlow's converter can take: "
            f"{reasons[0][:300]}.",
        ) from error


def _check_dynamic_formats(markers: list[Marker], target: Target) -> None:
    for step in (marker.step for marker in markers if isinstance(marker, Product)):
        if step.dynamic and step.dynamic.element != target.dynamic_activations:
            refuse(
                step.path,
                f"dynamic activations of another format than the 8 bits with a zero point to which "
                f"{target.runtime} rounds them. Use the scheme 'dynamic-int8', or export to ONNX.",
            )


def _sign(file: File, program: Program, builder: LiteRTBuilder) -> None:
    def entries(names: list[str], numbers: list[int]) -> list[schema.TensorMapT]:
        pairs = zip(names, numbers, strict=True)
        return [schema.TensorMapT(name=name, tensorIndex=int(number)) for name, number in pairs]

    graph = file.graph
    signature = schema.SignatureDefT(signatureKey="serving_default", subgraphIndex=0)
    signature.inputs = entries(program.input_names, graph.inputs)
    signature.outputs = entries(program.output_names, graph.outputs)
    file.model.signatureDefs = [signature]
    file.model.description = "keras_qdq"
    for entry in (*signature.outputs, *signature.inputs):
        if entry.tensorIndex not in builder.grids:
            file.tensors[entry.tensorIndex].name = entry.name.encode()
