"""Builds the nodes and constants of an ONNX file, and splices in the islands from tf2onnx."""

import collections
import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import tensorflow as tf
from onnx import TensorProto, helper

from keras_qdq._export.backend import LARGEST_MESSAGE, Island, weights_beside
from keras_qdq._export.quiet import without_native_logs, without_python_logs
from keras_qdq._export.result import ConversionError, require_packages
from keras_qdq._formats import Grid, pack_codes
from keras_qdq._graph.spilling import digest_of, loaded, spilled

OPSET, _OPSET_OF_NEWER_TYPES = 18, 21
UNSIGNED_OFFSET = 128
"""This is added to signed codes, and to their zero point, to store them as uint8."""
_LARGEST_INNER_TENSOR, _PAGE = 1024, 4096
"""The size above which a tensor goes into the external weights file, and its alignment there.

Each external tensor starts on a page boundary, so that a runtime can memory-map it.
"""
_COMPUTE_NOTHING = ("Cast", "Identity", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze")


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def nested(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns `node`, and all nodes in its branches or its loop's body."""
    return [node, *(n for entry in node.attribute for inner in entry.g.node for n in nested(inner))]


def _needed(nodes: list[onnx.NodeProto], outputs: Sequence[Any]) -> list[onnx.NodeProto]:
    names, kept = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(name for inner in nested(node) for name in inner.input)
            kept.append(node)
    return kept[::-1]


class OnnxBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.layer = ""
        """The layer whose nodes are being written."""
        self.layers: dict[str, str] = {}
        self._emitted: dict[str, list[str]] = {}
        self._constants: dict[Any, tuple[str, Any, int]] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def name(self, role: str) -> str:
        self._names[name := f"{self.layer}/{role}"] += 1
        name += f"#{self._names[name]}" * (self._names[name] > 1)
        self.layers[name] = self.layer
        return name

    def emit(self, operator: str, *inputs: Any, count: int | None = None, **attrs: Any) -> Any:
        """Adds a node, and returns its output's name, or a list of names if `count` is given.

        Each input is a name or an array.
        """
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        key = repr((operator, names, attrs))
        if key not in self._emitted or operator == "Identity":
            outputs = self._emitted[key] = [self.name(operator) for _ in range(count or 1)]
            self.nodes.append(helper.make_node(operator, names, outputs, outputs[0], **attrs))
        return self._emitted[key] if count else self._emitted[key][0]

    def constant(self, values: Any, role: str = "constant", storage: int | None = None) -> str:
        """Adds a constant, and returns its name. `storage` can set another ONNX type for codes.

        Equal constants are stored once, as for a tied embedding table.
        """
        values = spilled(np.asarray(values))
        key = digest_of(values), values.dtype, values.shape, storage
        if key not in self._constants:
            self._constants[key] = self.name(role), values, storage or element_type(values.dtype)
        return self._constants[key][0]

    def parameters(self, grid: Grid, storage: int) -> list[str]:
        """Returns the names of the scale and the zero point, for codes of the type `storage`."""
        zero_point = self.constant(grid.zero_point.astype(grid.dtype), "zero_point", storage)
        return [self.constant(grid.scale, "scale"), zero_point]

    def subgraph(self, name: str, write: Any) -> onnx.GraphProto:
        """Builds a branch or loop body. `write` adds its nodes and returns inputs and outputs."""
        outer, self.nodes, self._emitted = (self.nodes, self._emitted), [], {}
        inputs, outputs = write()
        graph = helper.make_graph(_needed(self.nodes, outputs), name, inputs, outputs)
        self.nodes, self._emitted = outer
        return graph

    def save(
        self, path: Path, name: str, inputs: Sequence[Any], outputs: Sequence[Any], apart: bool
    ) -> None:
        """Writes the file one constant at a time, since protobuf would hold two copies of them all.

        The weights go into a second file if `apart` is set, or if they are too large for one file.
        """
        self.nodes = _needed(self.nodes, outputs)
        nodes = [inner for node in self.nodes for inner in nested(node)]
        read = {name for node in nodes for name in node.input}
        constants = [entry for entry in self._constants.values() if entry[0] in read]
        is_newer = any(entry[2] in (TensorProto.INT4, TensorProto.INT16) for entry in constants)
        is_newer |= any(entry.name == "block_size" for node in nodes for entry in node.attribute)
        opset = helper.make_opsetid("", _OPSET_OF_NEWER_TYPES if is_newer else OPSET)
        version = helper.find_min_ir_version_for([opset])
        model = onnx.ModelProto(ir_version=version, opset_import=[opset], producer_name="keras_qdq")
        domains = sorted({node.domain for node in nodes} - {""})
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
        graph = helper.make_graph(self.nodes, name, inputs, outputs)
        if apart or sum(_size_of(*entry[1:]) for entry in constants) > LARGEST_MESSAGE:
            large = [entry for entry in constants if _size_of(*entry[1:]) > _LARGEST_INNER_TENSOR]
            graph.initializer.extend(_write_beside(path, large))
            constants = [own for own in constants if _size_of(*own[1:]) <= _LARGEST_INNER_TENSOR]
        with path.open("wb") as file:
            file.write(model.SerializeToString())
            with _field(file, onnx.ModelProto.GRAPH_FIELD_NUMBER):
                file.write(graph.SerializeToString())
                for entry in constants:
                    with _field(file, onnx.GraphProto.INITIALIZER_FIELD_NUMBER):
                        _write_tensor(file, *entry)


def _size_of(values: Any, storage: int) -> int:
    """Returns a constant's size in bytes. Strings count as 0, as they always stay in the file."""
    widths: dict[int, float] = {TensorProto.INT4: 0.5, TensorProto.STRING: 0}
    return math.ceil(math.prod(values.shape) * widths.get(storage, values.dtype.itemsize))


def _write_beside(path: Path, constants: list[tuple[str, Any, int]]) -> Iterator[TensorProto]:
    with (location := weights_beside(path)).open("wb") as file:
        for name, values, storage in constants:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": location.name, "offset": file.tell()}
            place["length"] = file.write(_bytes_of(values, storage))
            entries = [{"key": key, "value": str(value)} for key, value in place.items()]
            fields: Any = {"data_location": TensorProto.EXTERNAL, "external_data": entries}
            yield TensorProto(name=name, data_type=storage, dims=values.shape, **fields)


@contextlib.contextmanager
def _field(file: BinaryIO, number: int) -> Iterator[None]:
    """Wraps the bytes written inside this block as the protobuf field with the given number."""
    file.write(bytes([number << 3 | 2, 0, 0, 0, 0, 0]))
    start = file.tell()
    yield
    length = file.tell() - start
    file.seek(start - 5)  # The length is a varint: seven bits per byte, lowest first.
    file.write(bytes(length >> 7 * n & 127 | 128 * (n < 4) for n in range(5)))
    file.seek(start + length)


def _write_tensor(file: BinaryIO, name: str, values: Any, storage: int) -> None:
    if storage == TensorProto.STRING:
        file.write(onnx.numpy_helper.from_array(values, name).SerializeToString())
        return
    file.write(TensorProto(name=name, data_type=storage, dims=values.shape).SerializeToString())
    with _field(file, TensorProto.RAW_DATA_FIELD_NUMBER):
        file.write(_bytes_of(values, storage))


def _bytes_of(held: Any, storage: int) -> Any:
    values = loaded(held)
    if storage == TensorProto.UINT8 and values.dtype == np.int8:
        values = values.view(np.uint8) ^ UNSIGNED_OFFSET
    return pack_codes(values) if storage == TensorProto.INT4 else values.ravel().data


def translate(function: Any, specs: list[tf.TensorSpec], layer: str) -> Island:
    require_packages(f"Layer {layer!r} has TensorFlow ops to convert, so its export", "tf2onnx")
    import tf2onnx

    try:
        with without_python_logs(), without_native_logs():
            model = tf2onnx.convert.from_function(function, specs, opset=OPSET)[0]
        ops = [inner.op_type for node in model.graph.node for inner in nested(node)]
        if not (unknown := [op for op in ops if not onnx.defs.has(op)]):
            # The checker catches results with a wrong shape.
            onnx.checker.check_model(model, full_check=True)
    except Exception as error:  # The errors of tf2onnx have no common class.
        cause = f"Layer {layer!r} can't be converted by tf2onnx: {str(error)[-300:]}."
        raise ConversionError(cause) from error
    for op in unknown:
        raise ConversionError(f"Layer {layer!r} needs the op {op}, which tf2onnx cannot convert.")
    ends = [*(graph := model.graph).input, *graph.output]
    has_floats = any(end.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for end in ends)
    floats = [n.op_type for n in graph.node if has_floats and n.op_type not in _COMPUTE_NOTHING]
    return Island((graph, [spec.name for spec in specs]), ops, floats)


def splice(builder: OnnxBuilder, island: Island, inputs: list[str]) -> list[str]:
    """Copies the island's nodes, and returns the names of its outputs.

    Everything is renamed, since the names from tf2onnx vary between runs.
    """
    graph, input_names = island.model
    names = {"": "", **dict(zip(input_names, inputs, strict=True))}

    def renamed(old: str) -> str:
        return names[old] if old in names else names.setdefault(old, builder.name("converted"))

    def rename(graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            names[tensor.name] = builder.constant(onnx.numpy_helper.to_array(tensor))
        for field in ("initializer", "value_info", "doc_string"):
            graph.ClearField(field)
        for node in graph.node:
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
            node.name = builder.name(node.op_type)
            for entry in node.attribute:
                if entry.HasField("t"):
                    entry.t.name = ""
                elif entry.HasField("g"):
                    entry.g.name = entry.name
                    rename(entry.g)
        for end in (*graph.input, *graph.output):
            end.name = renamed(end.name)
            for size in end.type.tensor_type.shape.dim:
                size.ClearField("dim_param")

    rename(graph := copy.deepcopy(graph))
    builder.nodes += graph.node
    return [end.name for end in graph.output]
