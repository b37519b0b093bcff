"""Running a quantized language model a few tokens at a time, with a cache of keys and values.

The cached form is derived from the model's own graph, and then tried against it. So it has the
layers and the quantizers that were trained, and it needs no knowledge of any family of models.
"""
