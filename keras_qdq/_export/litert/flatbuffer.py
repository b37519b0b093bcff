"""A LiteRT file in the objects of its schema."""

import collections
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.result import Port

TYPES = {name.lower(): code for name, code in vars(schema.TensorType).items() if name.isupper()}
TYPES["object"] = TYPES.pop("string")
NOT_FOR_MICRO = "not_for_tflite_micro"
"""The name of a graph that never runs. It keeps TFLite Micro from loading the file."""
RUNTIME_VERSION = b"min_runtime_version"
_DTYPES = {code: name for name, code in TYPES.items()}
_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class File:
    def __init__(self, model: schema.ModelT) -> None:
        self.model, self.graph = model, model.subgraphs[0]
        self.tensors: list[schema.TensorT] = self.graph.tensors

    @classmethod
    def read(cls, source: Path | bytes) -> "File":
        content = source.read_bytes() if isinstance(source, Path) else source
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

    def all_ops(self) -> list[schema.OperatorT]:
        """Returns the ops that can run, also those in loops."""
        graphs = (g for g in self.model.subgraphs if g.name != NOT_FOR_MICRO.encode())
        return [op for graph in graphs for op in graph.operators or ()]

    def count_ops(self) -> dict[str, int]:
        return dict(collections.Counter(map(self.kind, self.all_ops())))

    def float_ops(self) -> list[str]:
        """Returns the main graph's ops that read or write floats, and that do not just convert."""
        ops = self.graph.operators or ()
        floats = {n for n in range(len(self.tensors)) if self.dtype(n) == "float32"}
        kinds = (self.kind(op) for op in ops if floats.intersection([*op.inputs, *op.outputs]))
        return [kind for kind in kinds if kind not in ("QUANTIZE", "DEQUANTIZE", "CAST", "SHAPE")]

    def runtime_version(self) -> str:
        """Returns the oldest runtime that the file claims to work with."""
        entries = [entry for entry in self.model.metadata or [] if entry.name == RUNTIME_VERSION]
        content = bytes(self.model.buffers[entries[0].buffer].data) if entries else b""
        return content.rstrip(b"\0").decode()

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
