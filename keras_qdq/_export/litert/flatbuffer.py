"""Reading, editing and writing a LiteRT file."""

import collections
import copy
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._formats import Grid

TYPES = {
    np.float32: schema.TensorType.FLOAT32,
    np.float16: schema.TensorType.FLOAT16,
    np.bool_: schema.TensorType.BOOL,
    np.uint8: schema.TensorType.UINT8,
    np.int8: schema.TensorType.INT8,
    np.int16: schema.TensorType.INT16,
    np.int32: schema.TensorType.INT32,
    np.int64: schema.TensorType.INT64,
}
FUSED_ACTIVATIONS = {
    None: schema.ActivationFunctionType.NONE,
    "relu": schema.ActivationFunctionType.RELU,
    "relu6": schema.ActivationFunctionType.RELU6,
}
NOT_FOR_MICRO = "not_for_tflite_micro"
"""The name of a graph that never runs. See `microcontroller.lock_out_unless_right`."""
_OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_ALIGNMENT = 16
_RUNTIME_VERSION = b"min_runtime_version"


class _AlignedBuffer(schema.BufferT):
    """Microcontrollers read weights in place, and the generated code aligns them to 4 bytes."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class File:
    """All of its graphs number their tensors in the one list `tensors`, the main graph's first."""

    def __init__(self, content: bytes) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        self.graph = self.model.subgraphs[0]
        self._pool_tensors()

    def _pool_tensors(self) -> None:
        self.tensors: list[schema.TensorT] = []
        for graph in self.model.subgraphs:
            graph.operators = graph.operators or []
            _renumber(graph, lambda number: number + len(self.tensors))
            for blocks in filter(None, map(_blocks_of, graph.tensors)):
                blocks.scales += len(self.tensors)
            self.tensors += graph.tensors

    @classmethod
    def read(cls, path: Path) -> "File":
        return cls(path.read_bytes())

    def kind(self, op: schema.OperatorT) -> str:
        """A builtin op's name, or the TensorFlow name of any other."""
        code = self.model.operatorCodes[op.opcodeIndex]
        if code.customCode:
            return code.customCode.decode()
        return _OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def all_ops(self) -> list[schema.OperatorT]:
        """The ops that can run, also those in loops."""
        graphs = (g for g in self.model.subgraphs if g.name != NOT_FOR_MICRO.encode())
        return [op for graph in graphs for op in graph.operators]

    def count_ops(self) -> dict[str, int]:
        return dict(collections.Counter(map(self.kind, self.all_ops())))

    def is_custom(self, op: schema.OperatorT) -> bool:
        return bool(self.model.operatorCodes[op.opcodeIndex].customCode)

    def version(self, op: schema.OperatorT) -> int:
        return self.model.operatorCodes[op.opcodeIndex].version

    def name(self, tensor: int) -> str:
        return self.tensors[tensor].name.decode()

    def is_float(self, tensor: int) -> bool:
        return tensor >= 0 and self.tensors[tensor].type == schema.TensorType.FLOAT32

    def dtype(self, tensor: int) -> Any:
        """`object` for a type that we never write."""
        code = self.tensors[tensor].type
        return next((dtype for dtype in TYPES if TYPES[dtype] == code), object)

    def shape(self, tensor: int) -> list[int]:
        shape = self.tensors[tensor].shape
        return [] if shape is None else list(map(int, shape))

    def values(self, number: int) -> np.ndarray | None:
        """Those of a constant; None for any other tensor."""
        tensor = self.tensors[number]
        if (data := self.model.buffers[tensor.buffer].data) is None:
            return None
        if tensor.type != schema.TensorType.INT4:
            return np.frombuffer(data, self.dtype(number)).reshape(tensor.shape)
        packed = np.frombuffer(data, np.int8)
        nibbles = np.stack([packed << 4, packed], axis=1).ravel() >> 4
        return nibbles[: np.prod(tensor.shape)].reshape(tensor.shape)

    def floats(self, tensor: int) -> np.ndarray | None:
        """The values of a float constant; None for any other tensor."""
        return self.values(tensor) if self.is_float(tensor) else None

    def grid(self, tensor: int) -> tuple[np.ndarray, np.ndarray]:
        """Its scales and its zero points, which are empty if it has none."""
        if blocks := _blocks_of(self.tensors[tensor]):
            return (scales := np.asarray(self.values(blocks.scales))), np.zeros(scales.shape)
        found = self.tensors[tensor].quantization or schema.QuantizationParametersT()
        return np.asarray(found.scale), np.asarray(found.zeroPoint)

    def runtime_version(self) -> str:
        """The oldest runtime that the file claims to work with."""
        entries = [entry for entry in self.model.metadata or [] if entry.name == _RUNTIME_VERSION]
        content = bytes(self.model.buffers[entries[0].buffer].data) if entries else b""
        return content.rstrip(b"\0").decode()

    def set_runtime_version(self, version: str) -> None:
        """Replaces all metadata, since the rest describes the float file."""
        self.model.metadata = [schema.MetadataT(_RUNTIME_VERSION, len(self.model.buffers))]
        self.model.metadataBuffer = None
        padded = version.encode().ljust(16, b"\0")
        self.model.buffers.append(schema.BufferT(np.frombuffer(padded, np.uint8)))

    def add_tensor(self, like: int, name: str, dtype: Any, grid: Grid | None = None) -> int:
        """A new activation with the shape of `like`."""
        tensor = copy.copy(self.tensors[like])
        tensor.name, tensor.type, tensor.buffer = name.encode(), TYPES[dtype], 0
        tensor.quantization = None if grid is None else _parameters(grid, 1)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def signature(self, tensor: int) -> list[int]:
        """Its shape, with -1 for each free size."""
        sizes = self.tensors[tensor].shapeSignature
        return self.shape(tensor) if sizes is None else list(map(int, sizes))

    def add_reshaped(self, like: int, signature: list[int]) -> int:
        """A new activation that is as `like` in all but its shape."""
        tensor = copy.copy(self.tensors[like])
        tensor.shape, tensor.buffer = list(map(abs, signature)), 0
        tensor.shapeSignature = signature if -1 in signature else None
        tensor.name += b"/part"
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def set_unit_grid(self, tensor: int) -> None:
        """Says that each integer of `tensor` stands for itself."""
        self.tensors[tensor].quantization = schema.QuantizationParametersT(scale=[1], zeroPoint=[0])

    def add_constant(
        self,
        name: str,
        values: np.ndarray,
        grid: Grid | None = None,
        *,
        packed: bool = False,
    ) -> int:
        """A new constant. If `packed`, it holds two 4-bit integers in each byte."""
        tensor, buffer = schema.TensorT(), schema.BufferT()
        if grid and grid.format.group_size:
            scales = self.add_constant(f"{name}/scales", grid.scale.astype(np.float16))
            tensor.quantization = _in_blocks(scales, grid.format.group_size)
        elif grid:
            tensor.quantization = _parameters(grid, values.ndim)
        tensor.name, tensor.shape, tensor.hasRank = name.encode(), list(values.shape), True
        tensor.type, tensor.buffer = TYPES[values.dtype.type], len(self.model.buffers)
        buffer.data = values.ravel().view(np.uint8)
        if packed:
            nibbles = np.pad(buffer.data & 0x0F, (0, values.size % 2))
            tensor.type, buffer.data = schema.TensorType.INT4, nibbles[::2] | nibbles[1::2] << 4
        self.model.buffers.append(buffer)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def make_op(
        self, kind: str, version: int, inputs: Any, outputs: Any, options: Any = None
    ) -> schema.OperatorT:
        code, op = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode, code.version = getattr(schema.BuiltinOperator, kind), version
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)  # The old field has 8 bits.
        self.model.operatorCodes.append(code)
        op.opcodeIndex = len(self.model.operatorCodes) - 1
        op.inputs, op.outputs = list(inputs), list(outputs)
        if options is not None:
            op.builtinOptions = options
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        return op

    def add_graph(self, name: str, inputs: Any, outputs: Any, ops: list[schema.OperatorT]) -> int:
        self.model.subgraphs.append(schema.SubGraphT([], inputs, outputs, ops, name.encode()))
        return len(self.model.subgraphs) - 1

    def to_bytes(self) -> bytes:
        """The file, without the ops, tensors and buffers that nothing uses, and with no doubles."""
        self.drop_unused_ops(self.graph.outputs)
        for graph in self.model.subgraphs:
            self._give_tensors(graph)
        self._merge_buffers()
        self._merge_op_codes()
        # With room for the graph, since a builder that has to grow doubles.
        size = sum(len(buffer.data) for buffer in self.model.buffers[1:]) + 1024 * len(self.tensors)
        builder = flatbuffers.Builder(min(size, flatbuffers.Builder.MAX_BUFFER_SIZE))
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        self._pool_tensors()
        return bytes(memoryview(builder.Bytes)[builder.Head() :])

    def drop_unused_ops(self, outputs: Iterable[int]) -> None:
        needed, kept = set(outputs), []
        for op in reversed(self.graph.operators):
            if not len(op.outputs) or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.graph.operators[:] = kept[::-1]

    def _give_tensors(self, graph: schema.SubGraphT) -> None:
        """Those that it uses, under numbers of its own."""
        numbers: dict[int, int] = {}
        _renumber(graph, lambda old: numbers.setdefault(old, len(numbers)))
        tensors = {old: self.tensors[old] for old in numbers}
        for old, blocks in [(old, _blocks_of(tensor)) for old, tensor in tensors.items()]:
            if blocks:
                tensors[blocks.scales] = self.tensors[blocks.scales]
                tensors[old].quantization = _in_blocks(len(tensors) - 1, blocks.blockSize)
        graph.tensors = list(tensors.values())
        if graph is not self.graph:
            graph.tensors = list(map(copy.copy, graph.tensors))
            return
        for signature in self.model.signatureDefs or []:
            for entry in (*signature.inputs, *signature.outputs):
                entry.tensorIndex = numbers[entry.tensorIndex]

    def _merge_buffers(self) -> None:
        buffers = {b"": (0, _AlignedBuffer())}
        tensors = [tensor for graph in self.model.subgraphs for tensor in graph.tensors]
        for user in tensors + (self.model.metadata or []):
            data = self.model.buffers[user.buffer].data
            key = b"" if data is None or not len(data) else hashlib.sha256(data).digest()
            user.buffer, _ = buffers.setdefault(key, (len(buffers), _AlignedBuffer(data)))
        self.model.buffers = [buffer for _, buffer in buffers.values()]

    def _merge_op_codes(self) -> None:
        codes: dict[tuple[str, int], tuple[int, Any]] = {}
        for op in (op for graph in self.model.subgraphs for op in graph.operators):
            entry = len(codes), self.model.operatorCodes[op.opcodeIndex]
            op.opcodeIndex = codes.setdefault((self.kind(op), self.version(op)), entry)[0]
        self.model.operatorCodes = [code for _, code in codes.values()]


def _renumber(graph: schema.SubGraphT, number_for: Callable[[int], int]) -> None:
    for owner in (graph, *graph.operators):
        owner.inputs, owner.outputs = (
            [number_for(int(n)) if n >= 0 else -1 for n in (() if tensors is None else tensors)]
            for tensors in (owner.inputs, owner.outputs)
        )


def short_name(tensor: schema.TensorT) -> str:
    """The last of a tensor's names. The converter joins several with semicolons."""
    return tensor.name.decode().rpartition(";")[2]


def _in_blocks(scales: int, size: int) -> schema.QuantizationParametersT:
    """The scales of groups are a tensor of their own."""
    kind = schema.QuantizationDetails.BlockwiseQuantization
    details = schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=size)
    return schema.QuantizationParametersT(detailsType=kind, details=details)


def _blocks_of(tensor: schema.TensorT) -> schema.BlockwiseQuantizationT | None:
    return getattr(tensor.quantization, "details", None)


def _parameters(grid: Grid, rank: int) -> schema.QuantizationParametersT:
    parameters = schema.QuantizationParametersT()
    parameters.scale, parameters.zeroPoint = grid.scale.ravel(), grid.zero_point.ravel()
    parameters.quantizedDimension = 0 if grid.format.axis is None else grid.format.axis % rank
    return parameters
