"""LiteRT files."""

from keras_qdq._export.litert.islands import translate
from keras_qdq._export.litert.running import describe, load
from keras_qdq._export.litert.timing import one_inference, slow_ops
from keras_qdq._export.litert.writing import write

__all__ = ["describe", "load", "one_inference", "slow_ops", "translate", "write"]
