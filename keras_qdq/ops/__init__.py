"""Differentiable quantize-and-dequantize ops."""
