"""Differentiable quantize-and-dequantize ops."""

from keras_qdq.ops import _gradients  # noqa: F401  (registers the gradients)
from keras_qdq.ops._functions import fake_quantize, quantize_and_dequantize

__all__ = ["fake_quantize", "quantize_and_dequantize"]
