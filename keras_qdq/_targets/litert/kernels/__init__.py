"""LiteRT's integer kernels, to the last bit. Upstream paths start at `tflite/kernels/`."""
