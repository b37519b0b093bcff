"""Number formats, grids and integer tensors. Nothing here knows a layer or a runtime."""

from keras_qdq._formats.formats import SMALL_INTEGERS, Format, IntType
from keras_qdq._formats.tensors import Grid, QuantizedTensor, pack_nibbles

__all__ = ["SMALL_INTEGERS", "Format", "Grid", "IntType", "QuantizedTensor", "pack_nibbles"]
