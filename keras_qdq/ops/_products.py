"""Exact matrix products and convolutions of integer codes, on the CPU. See `kernels/product.h`.

These functions need the native library. Without it, the same sums come from TensorFlow's products
of whole numbers, in a float type that is wide enough.
"""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from keras_qdq._formats import IntType
from keras_qdq.ops import _library

FLOAT32_WHOLE_NUMBERS = 2**24
"""float32 holds every integer up to this limit, so such sums are exact in any order."""


class Coding(NamedTuple):
    """The grid that a tensor of floats lies on, as its quantizer gives it.

    The scale is 0 while that quantizer passes its input through unrounded.
    """

    element: IntType
    scale: tf.Tensor
    zero_point: tf.Tensor


def pack(matrices: tf.Tensor, coding: Coding) -> tf.Tensor:
    """Packs the right operand of `product`. Symmetric codes may have a scale for each column."""
    packed = _library.usable_ops().keras_qdq_pack(*_operand(matrices, coding), **_limits(coding))
    packed.set_shape([*matrices.shape[:-2], matrices.shape[-1], None])
    return packed


def product(
    x: tf.Tensor, coding: Coding, packed: tf.Tensor, packed_element: IntType, **geometry: Any
) -> tf.Tensor:
    """Returns the matrix product of two operands, each taken as `code - zero_point`.

    With a `window`, `strides`, `dilations` and a `padding`, it computes a convolution. The result
    is float32 if that type holds every possible sum, and otherwise float64.
    """
    window = geometry.get("window", ())
    depth = (x.shape[-1] or math.inf) * math.prod(window)
    fits = sums_fit_float32(depth, coding.element, packed_element)
    sums = _library.usable_ops().keras_qdq_product(
        *_operand(x, coding),
        packed,
        tf.float32 if fits else tf.float64,
        is_right_wide=packed_element.num_bits > 8,
        **_limits(coding),
        **geometry,
    )
    sums.set_shape([*_leading_sizes(x.shape, packed.shape, **geometry), packed.shape[-2]])
    return sums


def _leading_sizes(x: tf.TensorShape, packed: tf.TensorShape, **geometry: Any) -> list[int | None]:
    if not geometry:
        batch = tf.broadcast_static_shape(x[:-2], packed[:-2])
        return [*batch, *x[-2:-1]]
    sizes = [x[0]]
    axes = zip(x[1:-1], *(geometry[key] for key in ("window", "strides", "dilations")), strict=True)
    for size, window, stride, dilation in axes:
        lost = (window - 1) * dilation * (geometry["padding"] == "VALID")
        sizes.append(size and -((lost - size) // stride))
    return sizes


def sums_fit_float32(depth: float, *elements: IntType) -> bool:
    """Returns whether float32 holds any sum of `depth` products of `code - zero_point` values."""

    def reach(element: IntType) -> int:
        if element.symmetric:
            return max(element.quant_max, -element.quant_min)
        return element.quant_max - element.quant_min

    return depth * math.prod(map(reach, elements)) <= FLOAT32_WHOLE_NUMBERS


def _operand(x: tf.Tensor, coding: Coding) -> list[tf.Tensor]:
    return [tf.cast(part, tf.float32) for part in (x, coding.scale, coding.zero_point)]


def _limits(coding: Coding) -> dict[str, int]:
    return {"quant_min": coding.element.quant_min, "quant_max": coding.element.quant_max}
