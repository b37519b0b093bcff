"""Layers for quantized models that are built by hand."""

from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantized import Quantized

__all__ = ["FakeQuant", "Quantized"]
