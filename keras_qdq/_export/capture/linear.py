"""Dense layers and convolutions as nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_qdq._graph import Builder, Value, constant, shapes
from keras_qdq.layers._linear_step import LinearStep


def builder_of(
    step: LinearStep, kernel: Any, bias: np.ndarray | None, is_packed: bool, attrs: dict[str, Any]
) -> Callable[[Builder, Value], Value]:
    """Returns a function that makes the step's node, from what `LinearStep.deployed` returns."""
    op, layer = step.device_product(), step.layer
    codes, grid = getattr(kernel, "codes", kernel), getattr(kernel, "grid", None)
    if op != "scaling":
        codes, grid = np.moveaxis(codes, -1, 0), grid and grid.along(0)
    shape = (len(codes), -1) if op == "dense" else codes.shape
    size = codes.size // len(codes)
    missing = -size % ((grid and grid.format.group_size) or 1)
    if grid and grid.format.group_size:  # LiteRT has no short last group.
        codes = codes.reshape(len(codes), size)
        codes = np.hstack([codes, grid.zero_point[:, [-1] * missing]]) if missing else codes
    else:
        codes = codes.reshape(shape)
    weights = constant(codes, grid, role="kernel", is_packed=is_packed)
    offsets = constant(np.float32(np.zeros(step.channels) if bias is None else bias), role="bias")

    def build(b: Builder, x: Value) -> Value:
        if op in ("dense", "scaling"):
            return b.op(op, x, weights, offsets, **attrs)
        own = weights
        if own.shape != shape:  # Neither format has groups in a convolution.
            own = b.reshape(b.index(b.dequantize(own), 1, np.s_[:size]), shape)
        extra = getattr(layer, "output_padding", None)
        geometry = layer.strides, layer.dilation_rate, layer.padding, extra
        return _convolve(b, op, [x, own, offsets], geometry, **attrs)

    return build


def convolve_floats(b: Builder, op: str, x: Value, kernel: Value, *geometry: Any) -> Value:
    """Takes a kernel as Keras holds it, and the strides, dilations, padding and output padding."""
    if op == "depthwise":
        kernel = b.reshape(kernel, [*kernel.shape[:-2], -1])
    outputs = kernel.rank - (2 if op == "transposed" else 1)
    kernel = b.transpose(kernel, axes=(outputs, *(n for n in range(kernel.rank) if n != outputs)))
    bias = constant(np.zeros(kernel.shape[:1], np.float32), role="bias")
    return _convolve(b, op, [x, kernel, bias], geometry)


def _convolve(b: Builder, op: str, inputs: list[Value], geometry: Any, **attrs: Any) -> Value:
    """Takes an image with its channels last, and a kernel with its outputs first."""
    (x, kernel, bias), (strides, dilations, padding, output_padding) = inputs, geometry
    rank = x.rank - 2
    strides, dilations = (tuple(np.broadcast_to(v, rank).tolist()) for v in (strides, dilations))
    attrs |= {"window": kernel.shape[1 : 1 + rank], "strides": strides, "dilations": dilations}
    attrs["padding"] = "same" if padding == "same" else ((0, 0),) * rank
    if op == "depthwise":
        columns = b.transpose(b.reshape(kernel, [kernel.shape[0], -1]), axes=(1, 0))
        kernel = b.rearranged(b.reshape(columns, [1, *attrs["window"], -1]))
    if op == "transposed":
        extras = np.broadcast_to(output_padding, rank).tolist()
        rows = zip(shapes.reaches(**attrs), strides, extras, strict=True)
        attrs["crops"] = tuple(_crops(*row, padding == "same") for row in rows)
    return b.op(op, x, kernel, bias, **attrs)


def _crops(reach: int, stride: int, extra: int | None, is_same: bool) -> Sequence[int]:
    """Returns what each end of the full product loses, so that the result has Keras's size."""
    if extra is None:
        size_from_one = stride if is_same else max(reach, stride)
    else:
        size_from_one = (reach % 2 if is_same else reach) + extra
    before = max(reach - size_from_one, 0) // 2 * is_same
    return before, reach - size_from_one - before
