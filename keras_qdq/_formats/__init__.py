"""Number formats, grids and integer tensors. Nothing here knows a layer or a runtime."""
