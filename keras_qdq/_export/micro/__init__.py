"""Files for TFLite Micro: they are written as for LiteRT, and run in Micro's own interpreter."""

from keras_qdq._export.litert import audit, write
from keras_qdq._export.micro.running import describe, load, load_activations

__all__ = ["audit", "describe", "load", "load_activations", "write"]
