"""Converting the marked trace, and giving the result its inputs, outputs and signature."""

from pathlib import Path

import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.backend import Options
from keras_qdq._export.litert.auditing import float_ops
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.litert.rewriting import Rewriter
from keras_qdq._export.litert.tensors import Tensors
from keras_qdq._export.marking import MarkingProbe
from keras_qdq._export.program import Grid, Program
from keras_qdq._export.result import ExportError


def write(program: Program, path: Path, options: Options) -> dict[str, Grid]:
    probe = MarkingProbe(program, "LiteRT")
    # The fence takes the name that the converter gives to an output, so its op keeps its own.
    file = _convert(program.trace(probe, finish=probe.fence))
    rewriter = Rewriter(file, probe.markers, program)
    rewriter.run()
    tensors, graph = rewriter.tensors, file.graph
    for name, tensor in reversed(rewriter.activations.items()):
        if tensors.grids[tensor].name == name:
            file.tensors[tensor].name = name.encode()
    if not float_ops(file) if options.integer_io is None else options.integer_io:
        graph.inputs = [_integer_input(tensors, tensor) for tensor in graph.inputs]
        graph.outputs = [tensors.current(tensor) for tensor in graph.outputs]
    else:
        graph.outputs = [tensors.as_float(tensor) for tensor in graph.outputs]
    _sign(file, program, tensors)
    grids = [(file.tensors[tensor], grid) for tensor, grid in tensors.grids.items()]
    path.write_bytes(file.to_bytes())
    kept = set(map(id, file.tensors))
    return {tensor.name.decode(): grid for tensor, grid in grids if id(tensor) in kept}


def _convert(function: tf.types.experimental.ConcreteFunction) -> File:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.allow_custom_ops = True
    try:
        return File(converter.convert())
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if "error:" in line), str(error))
        raise ExportError(
            f"TensorFlow's converter could not take the model: {cause[-500:]}\nLayers that loop "
            "over a sequence need `batch_size=1`, or inputs of a fixed length."
        ) from error


def _integer_input(tensors: Tensors, tensor: int) -> int:
    """The integer form of an input, if quantizing it is all that the graph does with it."""
    file = tensors.file
    readers = [op for op in tensors.ops if tensor in op.inputs]
    quantizers = [op for op in readers if file.kind(op) == "QUANTIZE"]
    others = [op for op in readers if file.kind(op) not in ("QUANTIZE", "SHAPE")]
    if len(quantizers) != 1 or others:
        return tensor
    tensors.ops.remove(quantizers[0])
    integer = quantizers[0].outputs[0]
    for op in readers:
        op.inputs = [integer if other == tensor else other for other in op.inputs]
    return integer


def _sign(file: File, program: Program, tensors: Tensors) -> None:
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
        if entry.tensorIndex not in tensors.grids:
            file.tensors[entry.tensorIndex].name = entry.name.encode()
