"""Writes a lowered graph as a LiteRT file. TensorFlow's converter translates its islands."""

import collections
import copy
import math
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export import quiet
from keras_qdq._export.backend import LARGEST_MESSAGE, Draft, Island, Options
from keras_qdq._export.litert.flatbuffer import NOT_FOR_MICRO, RUNTIME_VERSION, TYPES, File
from keras_qdq._export.litert.operators import arguments
from keras_qdq._export.pipeline import captured, example_of, lowered
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, ExportError
from keras_qdq._formats import pack_codes
from keras_qdq._graph import Graph, Node, Value, constant
from keras_qdq._graph.passes.input_ranges import input_ranges
from keras_qdq._graph.spilling import digest_of, loaded
from keras_qdq._targets import is_misread_elsewhere
from keras_qdq._targets.litert.support import built_in_op
from keras_qdq._targets.litert.versions import late_features, oldest_runtime, op_version

_ALIGNMENT = 16
"""Microcontrollers read weights in place, so each buffer starts at a multiple of this."""


def write(program: Program, path: Path, options: Options) -> Draft:
    graph, output_names = captured(program, options)
    return write_graph(graph, output_names, program, path, options)


def write_graph(
    graph: Graph, output_names: list[str], program: Program, path: Path, options: Options
) -> Draft:
    graph, float_ops = lowered(graph, program, options)
    writer = ModelWriter(program)
    file = writer.add_signature("serving_default", graph, program.input_names, output_names)
    main = file.graph
    if is_misread_elsewhere(graph, program.target):
        writer.lock_out_micro()
    writer.save(path)
    ports = file.ports(main.inputs, program.input_names), file.ports(main.outputs, output_names)
    ops, example = file.count_ops(), list(map(writer.example.get, graph.inputs))
    ranges = input_ranges(graph)
    return Draft(path, program, options, *ports, ops, float_ops, writer.layers, example, ranges)


class _TrailingBuffer(schema.BufferT):
    """A buffer whose bytes follow the rest of the file, so that no second copy is ever made."""

    def __init__(self, values: Any, bits: int | None) -> None:
        super().__init__()
        self.values, self.bits, self.start = values, bits, 0
        self.length = -(-math.prod(values.shape) * (bits or 8 * values.dtype.itemsize) // 8)

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.offset:
            return int(super().Pack(builder))
        schema.BufferStart(builder)
        schema.BufferAddData(builder, 4 - self.start)  # A builder counts offsets from its end.
        return schema.BufferEnd(builder)


class _SharedScales(schema.QuantizationParametersT):
    """The scales of a weight, stored once in the file even if several signatures read them."""

    _packed: tuple[Any, int] = (None, 0)

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self._packed[0] is not builder:
            self._packed = builder, super().Pack(builder)
        return self._packed[1]


class ModelWriter:
    def __init__(self, program: Program) -> None:
        self.model = schema.ModelT(3, [], [], "keras_qdq", [schema.BufferT()], signatureDefs=[])
        self.program, self.target = program, program.target
        self.layers: dict[str, str] = {}
        self.releases: list[str] = []
        """Runtime releases that the file needs, in addition to those its op versions imply."""
        self.example: dict[Value, Any] = {}
        self.scales: dict[Any, _SharedScales] = {}
        self._buffers: dict[Any, int] = {}
        self._op_codes: dict[tuple[str, int], int] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def name(self, layer: str, role: str) -> bytes:
        """Returns a name such as "dense:kernel", or "dense:2" for a tensor with no role."""
        self._names[name := f"{layer}:{role}"] += 1
        name += str(self._names[name]) * (self._names[name] > 1 or not role)
        self.layers[name] = layer
        return name.encode()

    def buffer(self, values: Any, bits: int | None = None) -> int:
        """Returns the number of the buffer for `values`, which may have been spilled to disk.

        Equal contents are stored once, as for a tied embedding table.
        """
        key = digest_of(values), bits
        if self._buffers.setdefault(key, len(self.model.buffers)) == len(self.model.buffers):
            self.model.buffers.append(_TrailingBuffer(values, bits))
        return self._buffers[key]

    def op_code(self, name: str, version: int) -> int:
        if (name, version) not in self._op_codes:
            code, codes = getattr(schema.BuiltinOperator, name), self.model.operatorCodes
            self._op_codes[name, version] = len(codes)
            # The schema has an old op code field, limited to 127, and a new one.
            codes.append(schema.OperatorCodeT(min(code, 127), None, version, code))
        return self._op_codes[name, version]

    def add_signature(
        self, name: str, graph: Graph, input_names: list[str], output_names: list[str]
    ) -> File:
        """Writes a graph that applications call by `name`. The first is the file's main graph."""
        # Interpreters infer shapes again, but microcontrollers and compilers use the stored ones.
        self.example |= example_of(graph, self.program)
        number = _GraphWriter(self, name if self.model.subgraphs else "main").write(graph)
        for feature in late_features(graph):
            self.releases.append(feature.release)
            if feature.guard and self.target.reads_op_versions:
                self.op_code(*feature.guard)
        own = self.model.subgraphs[number]
        inputs = list(map(schema.TensorMapT, input_names, own.inputs))
        outputs = list(map(schema.TensorMapT, output_names, own.outputs))
        self.model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, name, number))
        for entry in (*outputs, *inputs):
            tensor = own.tensors[entry.tensorIndex]
            if entry in inputs or tensor.quantization is None:
                self.layers[entry.name] = self.layers.get(tensor.name.decode(), "")
                tensor.name = entry.name.encode()
        return File(self.model, number)

    def lock_out_micro(self) -> None:
        """Adds a dummy graph with an op that TFLite Micro lacks, so that it refuses the file.

        TFLite Micro looks up the ops of all graphs, even of a graph that is never called.
        """
        graph, zero = _GraphWriter(self, NOT_FOR_MICRO), constant(np.zeros(1, np.int32))
        rank = graph.add(schema.TensorT([], TYPES["int32"], name=b"rank"))
        graph.emit("RANK", 1, [graph.tensor(zero, "")], [rank])
        graph.subgraph.outputs = [rank]

    def save(self, path: Path) -> None:
        release = oldest_runtime(self._op_codes, self.releases).encode().ljust(16, b"\0")
        entry = schema.MetadataT(RUNTIME_VERSION, self.buffer(np.frombuffer(release, np.uint8)))
        self.model.metadata = [entry]
        buffers, end = self.model.buffers[1:], 0
        if is_large := sum(buffer.length for buffer in buffers) > LARGEST_MESSAGE:
            buffers.sort(key=lambda buffer: buffer.length)
        for buffer in buffers:  # Each buffer is preceded by its length, in four bytes.
            buffer.start = end + 4 + -(end + 4) % _ALIGNMENT
            end = buffer.start + buffer.length
        # FlatBuffers offsets have 31 bits. Buffers beyond that use LiteRT's `offset` field instead.
        beyond = [own for own in buffers if is_large and own.start + own.length > LARGEST_MESSAGE]
        head = b""
        for _ in range(1 + is_large):  # The first pass finds the size of the head.
            for buffer in beyond:
                buffer.offset, buffer.size = len(head) + buffer.start, buffer.length
            builder = flatbuffers.Builder()
            builder.Prep(_ALIGNMENT, 0)
            builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
            head = builder.Output()
        with path.open("wb") as file:
            file.write(head)
            for buffer in buffers:
                gap, values = len(head) + buffer.start - file.tell(), loaded(buffer.values)
                file.write((buffer.length % 2**32).to_bytes(4, "little").rjust(gap, b"\0"))
                file.write(pack_codes(values, buffer.bits) if buffer.bits else values.ravel().data)


class _GraphWriter:
    """Writes the main graph, or the condition or the body of a loop."""

    def __init__(self, parent: ModelWriter, name: str) -> None:
        self._parent, self.number = parent, len(parent.model.subgraphs)
        self.subgraph = schema.SubGraphT([], [], [], [], name.encode())
        self._tensors: dict[Any, int] = {}
        parent.model.subgraphs.append(self.subgraph)

    def write(self, graph: Graph) -> int:
        readers = collections.Counter([*graph.outputs, *(x for n in graph.nodes for x in n.inputs)])
        nodes = graph.operations
        for node in [node for node in nodes if node.op == "as_codes"]:
            (x,) = node.inputs
            is_alike = x.dtype.replace("bool", "int8") == node.output.dtype
            # The bytes stay the same, so the input can have the quantized type itself.
            if x.op == "input" and is_alike and readers[x] == 1:
                self._tensors[x] = self.tensor(node.output, node.origin.layer)
                nodes.remove(node)
        # Add the inputs and outputs first. TFLite Micro places the first tensors in its arena last,
        # which suits inputs and outputs.
        self.subgraph.inputs = [self.tensor(x, "") for x in graph.inputs]
        for y in (y for y in graph.outputs if y.op != "island"):
            self.tensor(y, y.node.origin.layer)
        for node in nodes:
            (self._splice if node.op == "island" else self._write_node)(node)
        self.subgraph.outputs = [self.tensor(y, "") for y in graph.outputs]
        return self.number

    def _write_node(self, node: Node) -> None:
        parent, name, layer = self._parent, built_in_op(node) or "", node.origin.layer
        values, options = arguments(name, node)
        if node.op == "while":
            graphs = [(_GraphWriter(parent, f"{layer}/{k}"), g) for k, g in node.attrs.items()]
            options = schema.WhileOptionsT(*(writer.write(graph) for writer, graph in graphs))
        inputs = [self.tensor(x, layer) for x in values]
        if node.op == "as_codes" and name == "QUANTIZE":
            unit = schema.QuantizationParametersT(scale=[1], zeroPoint=[0])
            self.subgraph.tensors[inputs[0]].quantization = unit
        outputs = [self.tensor(y, layer) for y in node.outputs]
        self.emit(name, op_version(node, parent.target.reads_op_versions), inputs, outputs, options)

    def emit(self, name: str, version: int, inputs: Any, outputs: Any, options: Any = None) -> None:
        kind = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        op = schema.OperatorT(self._parent.op_code(name, version), inputs, outputs, kind, options)
        self.subgraph.operators.append(op)

    def add(self, tensor: schema.TensorT) -> int:
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def tensor(self, value: Value, layer: str) -> int:
        """Returns the number of the value's tensor, which is added if it is new."""
        is_plain = value.data is not None and not value.grid
        key = (value.node.digest, value.type) if is_plain else value
        if key not in self._tensors:
            self._tensors[key] = self.add(self._new_tensor(value, layer))
        return self._tensors[key]

    def _new_tensor(self, value: Value, layer: str) -> schema.TensorT:
        parent, grid = self._parent, value.grid
        sizes = zip(value.shape, parent.example.get(value, value.shape), strict=False)
        shape = [next(n for n in (*own, 1) if n is not None) for own in sizes]
        role = value.node.attrs.get("role", "")
        dtype = f"int{value.packed_bits}" if value.is_packed else value.dtype
        tensor = schema.TensorT(shape, TYPES[dtype], 0, parent.name(layer, role), hasRank=not shape)
        if None in value.shape:
            tensor.shapeSignature = [-1 if n is None else n for n in value.shape]
        if value.data is not None and value.data.size:
            tensor.buffer = parent.buffer(value.node.attrs["data"], value.packed_bits)
        if value.is_grouped:  # Scales per group are stored in a separate tensor.
            scales = self.tensor(constant(grid.scale.astype(np.float16), role="scales"), layer)
            blocks = schema.BlockwiseQuantizationT(scales, -1, grid.format.group_size)
            kind = schema.QuantizationDetails.BlockwiseQuantization
            tensor.quantization = schema.QuantizationParametersT(detailsType=kind, details=blocks)
        elif grid:
            axis = grid.format.axis % value.rank if grid.format.per_channel else 0
            scales, zeros = grid.scale.ravel(), grid.zero_point.ravel()
            own = _SharedScales(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
            key = (grid.key, axis) if grid.format.per_channel else value
            tensor.quantization = parent.scales.setdefault(key, own)
        return tensor

    def _splice(self, node: Node) -> None:
        """Copies an island's ops into this graph, along with the graphs that those ops call."""
        parent, file, layer = self._parent, node.attrs["island"].model, node.origin.layer
        writers = [self, *(_GraphWriter(parent, layer) for _ in file.model.subgraphs[1:])]
        parent.releases.append(file.runtime_version())
        for writer, graph in zip(writers, file.model.subgraphs, strict=True):
            given = [self.tensor(x, layer) for x in node.inputs] if writer is self else []
            numbers = {-1: -1, **dict(zip(graph.inputs, given, strict=False))}
            for number, tensor in enumerate(map(copy.copy, graph.tensors)):
                if number not in numbers:
                    data = file.model.buffers[tensor.buffer].data
                    tensor.buffer = 0 if data is None or not len(data) else parent.buffer(data)
                    tensor.name = parent.name(layer, "")
                    numbers[number] = writer.add(tensor)
            for op in graph.operators or ():
                options = copy.copy(op.builtinOptions)
                for key in (key for key in vars(options or self) if key.endswith("SubgraphIndex")):
                    setattr(options, key, writers[getattr(options, key)].number)
                inputs, outputs = ([numbers[n] for n in own] for own in (op.inputs, op.outputs))
                writer.emit(file.kind(op), file.version(op), inputs, outputs, options)
            inputs, outputs = ([numbers[n] for n in own] for own in (graph.inputs, graph.outputs))
            if writer is self:
                self._tensors.update(zip(node.outputs, outputs, strict=True))
            else:
                writer.subgraph.inputs, writer.subgraph.outputs = inputs, outputs


def translate(function: Any, specs: list[tf.TensorSpec], layer: str) -> Island:
    try:
        with quiet.without_python_logs(), quiet.without_native_logs():
            concrete = function.get_concrete_function(*specs)
            converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
            converter.allow_custom_ops = True  # Then the message below can name the op.
            file = File.read(converter.convert())
    except Exception as error:  # The converter's errors have no public class.
        raise ConversionError(
            f"Layer {layer!r} can't be converted by TensorFlow's converter: {str(error)[:300]}."
        ) from error
    for code in (code for code in file.model.operatorCodes or () if code.customCode):
        cause = f"Layer {layer!r} needs the TensorFlow op {code.customCode.decode()}"
        if code.customCode.startswith(b"TensorList") and [None] in (x.shape[:1] for x in specs):
            raise ExportError(
                f"{cause} unless the batch size is fixed. Export with `batch_size=1`."
            )
        raise ConversionError(f"{cause}, which LiteRT does not have, not even in float.")
    return Island(file, list(file.count_ops()), file.float_ops())
