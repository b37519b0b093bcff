"""LiteRT files: TensorFlow's converter makes the float structure, and we write in the integers."""

from keras_qdq._export.litert.auditing import audit
from keras_qdq._export.litert.ports import describe
from keras_qdq._export.litert.running import load, load_activations
from keras_qdq._export.litert.writing import write

__all__ = ["audit", "describe", "load", "load_activations", "write"]
