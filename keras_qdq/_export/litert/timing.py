"""A bare inference in LiteRT, and the ops that XNNPACK leaves to the built-in kernels."""

from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_qdq._export.backend import Draft
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.litert.running import allocate, encoded_inputs
from keras_qdq._internals.litert_api import delegated_ends

# Each takes several times as long as in XNNPACK. The other built-in ops are cheap or vectorized.
_SLOW = """ADD BATCH_MATMUL CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED MEAN MUL QUANTIZE RELU
    RELU6 SOFTMAX SUB SUM TRANSPOSE_CONV WHILE"""
_UNPACKING = ("DEQUANTIZE", "EMBEDDING_LOOKUP")


def one_inference(draft: Draft, inputs: list[np.ndarray]) -> Callable[[], object]:
    interpreter = allocate(draft, [x.shape for x in inputs], num_threads=1)
    encoded = encoded_inputs(draft, interpreter, inputs)

    def run() -> None:
        for number, x in encoded.items():  # The interpreter may reuse their memory.
            interpreter.set_tensor(number, x)
        interpreter.invoke()

    return run


def slow_ops(draft: Draft, inputs: list[np.ndarray]) -> list[str]:
    file = File.read(draft.path)
    makers = {tensor: op for op in file.graph.operators or () for tensor in op.outputs}
    taken: set[int] = set()
    for starts, ends in delegated_ends(allocate(draft, [x.shape for x in inputs])):
        pending = list(ends)
        for tensor in pending:
            if tensor in makers and tensor not in starts and id(makers[tensor]) not in taken:
                taken.add(id(makers[tensor]))
                pending += list(makers[tensor].inputs)
    varying = {*makers, *file.graph.inputs}

    def is_slow(op: schema.OperatorT) -> bool:
        if (kind := file.kind(op)) in _UNPACKING:
            return varying.isdisjoint(op.inputs)  # Of a weight, on each run.
        is_on_indices = kind != "WHILE" and file.dtype(op.outputs[0]) in ("int32", "int64")
        return kind in _SLOW.split() and not is_on_indices

    left = (op for op in file.graph.operators or () if id(op) not in taken)
    slow = [(file.name(op.outputs[0]), file.kind(op)) for op in filter(is_slow, left)]
    return [f"{draft.layers[name]}: {kind}" for name, kind in slow]
