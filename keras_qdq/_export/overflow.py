"""Sums that would wrap around in a runtime's 32 bits, for some input that the file takes."""

import math
from typing import Any

import numpy as np

from keras_qdq._catalog.attention import softmax_axis, summed_size
from keras_qdq._catalog.pooling import reduced_axes
from keras_qdq._export.result import ExportError
from keras_qdq._formats import QuantizedTensor
from keras_qdq._targets.arithmetic.kernels import Kernel
from keras_qdq.layers._exactness import exact_kernels
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._steps import OperationStep

_LARGEST_SUM = 2**31 - 1
_MOST_PRODUCTS = _LARGEST_SUM // 255**2
_WIDEN = "give it 16-bit activations, whose sums have 64 bits, with Rule(name, 'w8a16')"
_NARROW = "give the layer 8 bits with Rule(name, 'int8')"


def check_operation(step: OperationStep) -> None:
    _refuse(step.path, _in_operation(step))


def check_linear_layer(step: LinearStep, kernel: Any, bias: np.ndarray | None) -> None:
    _refuse(step.path, _in_linear_layer(step, kernel, bias))


def _refuse(layer: str, problem: str | None) -> None:
    if problem:
        raise ExportError(f"Layer {layer!r} {problem}")


def _in_linear_layer(step: LinearStep, kernel: Any, bias: np.ndarray | None) -> str | None:
    """The worst input has its highest value at each positive weight, and its lowest elsewhere."""
    source = step.link.source if exact_kernels(step) else None
    is_8_bit = source.format.element.num_bits <= 8 if source else step.dynamic is not None
    if not (is_8_bit and isinstance(kernel, QuantizedTensor)) or kernel.grid.format.group_size:
        return None
    taps = kernel.codes.size // step.channels
    if taps * 255**2 < 2**30:  # The bias takes at most the other half.
        return None
    steps = kernel.steps().reshape(taps, -1)
    rising, falling = (np.maximum(s, 0).sum(axis=0, dtype=np.float64) for s in (steps, -steps))
    low, high, offset = -255.0, 255.0, 0.0
    if source:
        low, high = map(float, (grid := source.grid()).ends())
        offset = 0.0 if bias is None else bias / (float(grid.scale) * kernel.grid.scale)
    ends = rising * high - falling * low + offset, rising * low - falling * high + offset
    if np.abs(ends).max() <= _LARGEST_SUM:
        return None
    return (
        f"adds up {taps:,} products, which can overflow the runtime's 32 bits. Split its input "
        f"among several layers and add their results, or {_WIDEN}."
    )


def _in_operation(step: OperationStep) -> str | None:
    if not exact_kernels(step) or not step.link.source or not step.target:
        return None
    kernel, shapes = step.link.kernel, step.link.shapes
    is_wide = step.link.source.format.element.num_bits > 8
    if kernel is Kernel.MATMUL:
        return None if is_wide else _in_product(step)
    most = 2**16 if is_wide else 2**23
    is_wide_softmax = kernel is Kernel.SOFTMAX and is_wide and step.target.format == "litert"
    # With a second free axis, as in attention, so long a row would not fit in memory.
    has_one_free_axis = shapes[0][1:].count(None) == 1
    if is_wide_softmax and has_one_free_axis and shapes[0][softmax_axis(step.layer) or 0] is None:
        return (
            f"is a softmax over a free size, whose sum can overflow past {most:,} values. Give "
            f"that axis a fixed size, or {_NARROW}."
        )
    if (terms := _terms(step)) <= most:
        return None
    return (
        f"adds up {terms:,} values, and its kernel can overflow past {most:,}. Pool in two "
        f"steps{f', or {_NARROW}' * is_wide}."
    )


def _terms(step: OperationStep) -> int:
    """How many values go into one sum. Over a free size, a mean or a sum takes 64 bits."""
    shape, layer = step.link.shapes[0], step.layer
    match step.link.kernel:
        case Kernel.MEAN | Kernel.SUM:
            return math.prod(shape[axis] or 0 for axis in reduced_axes(layer, len(shape)))
        case Kernel.AVERAGE:
            return math.prod(np.broadcast_to(layer.pool_size, len(shape) - 2).tolist())
        case Kernel.SOFTMAX:
            return shape[softmax_axis(layer) or 0] or 0
    return 0


def _in_product(step: OperationStep) -> str | None:
    if (terms := summed_size(step.layer, step.link.shapes)) is None:
        return (
            "is a product over a free size, whose 8-bit sums can overflow past "
            f"{_MOST_PRODUCTS:,} values. Give that axis a fixed size, or {_WIDEN}."
        )
    if terms > _MOST_PRODUCTS:
        return (
            f"adds up {terms:,} products, which can overflow past {_MOST_PRODUCTS:,}. So {_WIDEN}."
        )
    return None
