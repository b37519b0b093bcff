"""Loading weights that were saved when `quantize_model` built other layers for the same source.

A `.keras` file holds its own graph, and needs none of this. A weights file or a checkpoint knows a
layer only by its position. Where the positions have changed, each stored value is matched to a
variable by its names and its shape.
"""
