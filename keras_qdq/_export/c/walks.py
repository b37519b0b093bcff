"""Builds calls of `Traverse` in `kernels/lines.h`, which applies a function to lines of values.

A line is a run of values along the last axis, after axes have been merged where possible.
"""

import math
from typing import Any

import numpy as np

from keras_qdq._export.c.calls import Access, KernelCall, Struct, Tensor, in_step

_LARGEST_BYTE_WEIGHT = 2**21
"""The largest multiplier for which `AddBytes` sums two codes and their zero points in 32 bits."""


def walk(
    layer: str,
    op: str,
    function: str,
    tensors: list[Tensor],
    settings: Struct | None = None,
    *,
    whole_lines: bool = False,
    shape: Any = None,
) -> KernelCall:
    """Returns a call that applies the C `function` to each line of `tensors`.

    `tensors` holds the result and then the operands. They broadcast to `shape`, which defaults to
    the result's shape. With `whole_lines`, each line is exactly the last axis. Otherwise the lines
    are as long as possible.
    """
    shape = tensors[0].places.shape if shape is None else shape
    views = [_stretched(tensor.places, shape, whole_lines) for tensor in tensors]
    sizes, strides = _merged_axes(shape, views, whole_lines)
    are_bytes = all(tensor.buffer.bits == 8 for tensor in tensors)
    if function == "Add" and are_bytes and strides[0][-1] == 1:
        weights = (abs(settings.fields[name]) for name in ("first", "second") if settings)
        function += "Bytes" * (max(weights) <= _LARGEST_BYTE_WEIGHT)
    accesses, described, size = [], [], math.prod(shape)
    grain = shape[-1] if whole_lines else 1
    for tensor, view, own in zip(tensors, views, strides, strict=True):
        is_in_step = tensor.is_whole and view.size == tensor.buffer.size == size
        accesses.append(
            Access(tensor.buffer, in_step, grain) if is_in_step else Access(tensor.buffer)
        )
        described.append(Struct("View", {"layout": tensor, "start": view.flat[0], "strides": own}))
    axes = {"rank": len(sizes), "sizes": sizes, "view_count": len(described), "views": described}
    walked = Struct("Walk", {"function": function, "settings": settings, **axes})
    return KernelCall(layer, op, "Traverse", walked, accesses[0], accesses[1:], size)


def _stretched(places: np.ndarray, shape: Any, whole_lines: bool) -> np.ndarray:
    """Broadcasts `places` to `shape`, but keeps the length of a whole line.

    A function of whole lines may write a line whose length differs from the one that it reads.
    """
    if whole_lines and places.shape[-1] not in (1, shape[-1]):
        return np.broadcast_to(places, (*shape[:-1], places.shape[-1]))
    return np.broadcast_to(places, shape)


def _merged_axes(
    shape: Any, views: list[np.ndarray], whole_lines: bool
) -> tuple[list[int], list[list[int]]]:
    """Returns the fewest axes that visit the same values, and each view's strides along them."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        strides = [view.strides[axis] // view.itemsize for view in views]
        is_line = whole_lines and axis == len(shape) - 1
        if axes and not is_line and axes[-1][1] == [stride * size for stride in strides]:
            axes[-1] = axes[-1][0] * size, strides
        elif size > 1 or is_line:
            axes.append((size, strides))
    sizes, rows = zip(*axes or [(1, [1] * len(views))], strict=True)
    return list(sizes), [list(own) for own in zip(*rows, strict=True)]
