"""Writes and runs LiteRT files."""

from keras_qdq._export.litert.running import RUNTIME, load, one_inference, slow_ops
from keras_qdq._export.litert.writing import translate, write, write_graph

__all__ = ["RUNTIME", "load", "one_inference", "slow_ops", "translate", "write", "write_graph"]
