"""Showing where a quantized model loses accuracy."""
