"""LiteRT files: TensorFlow's converter makes the float structure, and we write in the integers."""

from keras_qdq._export.litert.auditing import audit
from keras_qdq._export.litert.ports import describe
from keras_qdq._export.litert.running import load, load_activations
from keras_qdq._export.litert.timing import one_inference, slow_ops
from keras_qdq._export.litert.writing import write, write_plain

__all__ = [
    "audit",
    "describe",
    "load",
    "load_activations",
    "one_inference",
    "slow_ops",
    "write",
    "write_plain",
]
