"""Reads a LiteRT file into the objects of its FlatBuffers schema."""

import collections
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.result import Port

TYPES = {name.lower(): code for name, code in vars(schema.TensorType).items() if name.isupper()}
TYPES["object"] = TYPES.pop("string")
NOT_FOR_MICRO = "not_for_tflite_micro"
"""The name of a dummy graph that never runs, and that stops TFLite Micro from loading the file."""
RUNTIME_VERSION = b"min_runtime_version"
_DTYPES = {code: name for name, code in TYPES.items()}
_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class File:
    """One graph of a LiteRT file, by default the main graph. Tensors are numbered per graph."""

    def __init__(self, model: schema.ModelT, graph: int = 0) -> None:
        self.model, self.graph = model, model.subgraphs[graph]
        self.tensors: list[schema.TensorT] = self.graph.tensors

    @classmethod
    def read(cls, source: Path | bytes) -> "File":
        content = source
        if isinstance(source, Path):  # Only weights lie beyond FlatBuffers' limit of 2 GiB.
            with source.open("rb") as file:
                content = file.read(min(source.stat().st_size, 2**31))
        return cls(schema.ModelT.InitFromPackedBuf(content, 0))

    def kind(self, op: schema.OperatorT) -> str:
        """Returns a built-in op's name, or the TensorFlow name of any other op."""
        code = self.model.operatorCodes[op.opcodeIndex]
        if code.customCode:
            return code.customCode.decode()
        return _OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def version(self, op: schema.OperatorT) -> int:
        return self.model.operatorCodes[op.opcodeIndex].version

    def name(self, tensor: int) -> str:
        return self.tensors[tensor].name.decode()

    def dtype(self, tensor: int) -> str:
        return _DTYPES[self.tensors[tensor].type]

    def shape(self, tensor: int) -> tuple[int, ...]:
        sizes = self.tensors[tensor].shape
        return () if sizes is None else tuple(map(int, sizes))

    def size_bytes(self, tensor: int) -> int:
        return math.prod(self.shape(tensor)) * np.dtype(self.dtype(tensor)).itemsize

    def bytes_in_arena(self, tensor: int) -> int:
        """Returns a tensor's arena bytes. A constant takes none, as it is read from the file."""
        data = self.model.buffers[self.tensors[tensor].buffer].data
        return self.size_bytes(tensor) if data is None or not len(data) else 0

    def graphs(self) -> list["File"]:
        return [File(self.model, number) for number in range(len(self.model.subgraphs))]

    def ops_by_graph(self) -> list[tuple["File", schema.OperatorT]]:
        """Returns the ops that can run, including those in loops, each with its graph."""
        graphs = (own for own in self.graphs() if own.graph.name != NOT_FOR_MICRO.encode())
        return [(own, op) for own in graphs for op in own.graph.operators or ()]

    def count_ops(self) -> dict[str, int]:
        return dict(collections.Counter(self.kind(op) for _, op in self.ops_by_graph()))

    def float_ops(self) -> list[str]:
        """Returns the main graph's ops that read or write floats, and that do not just convert."""
        ops = self.graph.operators or ()
        floats = {n for n in range(len(self.tensors)) if self.dtype(n) == "float32"}
        kinds = (self.kind(op) for op in ops if floats.intersection([*op.inputs, *op.outputs]))
        return [kind for kind in kinds if kind not in ("QUANTIZE", "DEQUANTIZE", "CAST", "SHAPE")]

    def runtime_version(self) -> str:
        """Returns the oldest runtime that the file claims to work with."""
        return self._metadata(RUNTIME_VERSION).rstrip(b"\0").decode()

    def planned_offsets(self) -> list[int]:
        """Returns Vela's arena offset for each tensor, or -1. The list is empty without Vela."""
        return np.frombuffer(self._metadata(b"OfflineMemoryAllocation"), np.int32)[3:].tolist()

    def _metadata(self, name: bytes) -> bytes:
        entries = [entry for entry in self.model.metadata or [] if entry.name == name]
        return bytes(self.model.buffers[entries[0].buffer].data) if entries else b""

    def ports(self, numbers: Any, names: Iterable[str] | None = None) -> list[Port]:
        def port(number: int, name: str) -> Port:
            tensor = self.tensors[number]
            sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
            shape = tuple(None if n < 0 else int(n) for n in (() if sizes is None else sizes))
            grid, dtype = tensor.quantization, np.dtype(self.dtype(number)).name
            if grid is None or grid.scale is None:
                return Port(name, shape, dtype)
            return Port(name, shape, dtype, float(grid.scale[0]), int(grid.zeroPoint[0]))

        return list(map(port, numbers, names or map(self.name, numbers)))
