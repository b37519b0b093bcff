"""Number formats, grids and integer tensors. Nothing here knows a layer or a runtime."""

from keras_qdq._formats.formats import Format, IntType
from keras_qdq._formats.tensors import Grid, QuantizedTensor

__all__ = ["Format", "Grid", "IntType", "QuantizedTensor"]
