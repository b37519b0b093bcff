"""Trace with stock ops -> LiteRT, ONNX or SavedModel -> audit the file -> verify it."""
