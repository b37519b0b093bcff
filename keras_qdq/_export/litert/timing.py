"""A bare inference in LiteRT, and the ops that XNNPACK leaves to the built-in kernels."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.litert.running import allocate, encoded_inputs, layer_of
from keras_qdq._export.program import Program
from keras_qdq._internals.litert_api import delegated_ends
from keras_qdq._targets.litert import TARGET

# Each takes several times as long as in XNNPACK. The other built-in ops are cheap or vectorized.
_SLOW = {*TARGET.linear, *TARGET.computing, "CONV_3D", "QUANTIZE", "WHILE"}
_UNPACKING = ("DEQUANTIZE", "EMBEDDING_LOOKUP")


def one_inference(path: Path, inputs: list[np.ndarray]) -> Callable[[], object]:
    interpreter = allocate(path.read_bytes(), [x.shape for x in inputs], num_threads=1)
    encoded = encoded_inputs(interpreter, inputs)

    def run() -> None:
        for number, x in encoded.items():  # The interpreter may reuse their memory.
            interpreter.set_tensor(number, x)
        interpreter.invoke()

    return run


def slow_ops(path: Path, program: Program, inputs: list[np.ndarray]) -> list[str]:
    file = File(content := path.read_bytes())
    makers = {tensor: op for op in file.graph.operators for tensor in op.outputs}
    taken: set[int] = set()
    for starts, ends in delegated_ends(allocate(content, [x.shape for x in inputs])):
        pending = list(ends)
        for tensor in pending:
            if tensor in makers and tensor not in starts and id(makers[tensor]) not in taken:
                taken.add(id(makers[tensor]))
                pending += list(makers[tensor].inputs)
    varying = {*makers, *file.graph.inputs}

    def is_slow(op: schema.OperatorT) -> bool:
        if (kind := file.kind(op)) in _UNPACKING:
            return varying.isdisjoint(op.inputs)  # Of a weight, on each run.
        is_on_indices = kind != "WHILE" and file.dtype(op.outputs[0]) in (np.int32, np.int64)
        return kind in _SLOW and not is_on_indices

    left = (op for op in file.graph.operators if id(op) not in taken)
    return [f"{layer_of(file, op, program)}: {file.kind(op)}" for op in filter(is_slow, left)]
