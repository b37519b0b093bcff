"""The model that `quantize_model` returns, and the ways in which weights get in and out."""
