"""Files for TFLite Micro: they are written as for LiteRT, and run in Micro's own interpreter."""

from keras_qdq._export.litert import translate
from keras_qdq._export.micro.firmware import write_firmware
from keras_qdq._export.micro.running import RUNTIME, describe, load
from keras_qdq._export.micro.writing import write

__all__ = ["RUNTIME", "describe", "load", "translate", "write", "write_firmware"]
