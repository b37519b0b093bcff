"""The nodes that CMSIS-NN computes wrongly or aborts on, and for each a form that it gets right.

Nearly all Cortex-M firmware replaces TFLite Micro's reference kernels with CMSIS-NN's. The table is
for TFLite Micro 90b983c (August 2026) and the CMSIS-NN that it pins, 4ab83cc. A source that ends in
`.c` is in CMSIS-NN, and one that ends in `.cc` is in Micro's `kernels/cmsis_nn/`.

One fault depends on the data, so no form avoids it: `firmware.py` replaces that runtime kernel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_qdq._formats import Grid
from keras_qdq._graph import OPS, Builder, Kind, Node, Value, constant, ops_of, rule, shapes
from keras_qdq._targets.rules import convolutions, fewer_axes
from keras_qdq._targets.target import Unsupported

_LARGEST_SIZE = 2**16 - 1
"""CMSIS-NN's convolutions and one of its transposes hold sizes in 16 bits."""
_MOST_AXES = 4


class Fault(NamedTuple):
    ops: str
    source: str
    """The file that has the fault, and what goes wrong there."""
    is_met_by: Callable[[Node], Any]
    cure: Callable[[Builder, Node], Value]
    """Rewrites the node with other nodes that give the same codes."""


def is_pointwise(x: Any, kernel: Any, dilations: Any) -> bool:
    """Follows `arm_nn_is_convolve_1x1`. It takes the shapes of the input and the kernel."""
    return tuple(kernel[1:]) == (1, 1, x[3]) and max(dilations) == 1


def is_one_row(x: Any, kernel: Any, strides: Any, dilations: Any) -> bool:
    """Follows `arm_nn_is_convolve_1_x_n`, for a convolution that is not pointwise."""
    is_flat = x[1] == kernel[1] == dilations[1] == 1 and kernel[3] == x[3]
    return is_flat and strides[1] * x[3] % 4 == 0 and not is_pointwise(x, kernel, dilations)


def transposes_directly(channels: int, strides: Any) -> bool:
    """Follows `arm_transpose_conv_wrapper_s8`, which otherwise runs a plain convolution."""
    return channels <= 16 or max(strides) > 2


def _is_int8(node: Node) -> bool:
    return node.inputs[0].dtype == "int8"


def _is_grouped(node: Node) -> bool:
    return node.inputs[1].shape[-1] != node.inputs[0].shape[-1]


def _is_wrong_along_a_row(node: Node) -> bool:
    (x, kernel, *_), strides = node.inputs, node.attrs["strides"]
    is_row = _is_int8(node) and is_one_row(x.shape, kernel.shape, strides, _dilations(node))
    is_short = node.attrs["padding"] == "same" and (x.shape[2] or 0) < (kernel.shape[2] or 0)
    return is_row and (strides[1] > 1 or is_short)


def _spreads_one_row(node: Node) -> bool:
    """Returns whether an int8 depthwise convolution spreads one row of one channel over several.

    With Helium, CMSIS-NN runs a depthwise convolution of one channel as a plain convolution.
    """
    x, kernel, *_ = node.inputs
    is_row = x.shape[1] == kernel.shape[1] == x.shape[3] == 1
    return _is_int8(node) and is_row and 1 not in kernel.shape[2:]


def _dilations(node: Node) -> tuple[int, ...]:
    return node.attrs.get("dilations", (1, 1))


def _has_too_large_a_size(node: Node) -> bool:
    x, kernel, *_ = node.inputs
    if (
        node.op == "conv"
        and _is_int8(node)
        and is_pointwise(x.shape, kernel.shape, _dilations(node))
    ):
        return False
    terms = shapes.product(kernel.shape[1 : 3 if node.op == "depthwise" else 4])
    return max(filter(None, (*x.shape, *node.output.shape, terms))) > _LARGEST_SIZE


def _misses_rows(node: Node) -> bool:
    attrs = node.attrs
    if not (_is_int8(node) and transposes_directly(node.inputs[0].shape[3] or 0, attrs["strides"])):
        return False
    rows = zip(attrs["window"], attrs["strides"], attrs["crops"], strict=True)
    has_gaps = any(taps < stride or end < 0 for taps, stride, (_, end) in rows)
    return has_gaps or attrs["crops"][0][0] % attrs["strides"][0]


def _aborts_on_rows(node: Node) -> bool:
    x, kernel, _ = node.inputs
    has_one_scale = _is_int8(node) and not kernel.is_packed and kernel.grid.scale.size == 1
    is_run_as_convolution = node.output.rank > 2 and (x.shape[-1] or 0) % 4 == 0
    return node.output.rank > _MOST_AXES or (has_one_scale and is_run_as_convolution)


def _swaps_long_axes(node: Node) -> bool:
    (x,), is_matrix = node.inputs, node.attrs["axes"] in ((1, 0), (0, 1, 3, 2))
    if not (is_matrix and _is_int8(node)):
        return False
    rows, columns = (size or 0 for size in x.shape[-2:])
    return max(rows, 7 * columns) > _LARGEST_SIZE  # Helium gathers 8 rows, by 16-bit offsets.


def _has_many_axes(node: Node) -> bool:
    return node.output.rank > _MOST_AXES


def _has_many_axes_of_int8(node: Node) -> bool:
    return _has_many_axes(node) and _is_int8(node)


def _refuse_size(b: Builder, node: Node) -> Value:
    raise Unsupported(
        node,
        f"has an axis or a window of over {_LARGEST_SIZE:,} values, which CMSIS-NN would compute "
        "wrongly. Shorten or reshape its input, or export with `streaming=True`.",
    )


def _one_convolution_per_group(b: Builder, node: Node) -> Value:
    x, kernel, _ = node.inputs
    width = kernel.shape[-1] or 1
    groups = (x.shape[-1] or 0) // width
    return convolutions.by_channels(b, node, b.split(x, axis=3, sizes=(width,) * groups))


def _whole_product_and_crop(b: Builder, node: Node) -> Value:
    """Pads the weights with zeros to reach every output position, and crops in a separate op."""
    (x, kernel, bias), attrs = node.inputs, node.attrs
    rows = zip(attrs["window"], attrs["strides"], attrs["crops"], strict=True)
    zeros = [max(stride - taps, -end, 0) for taps, stride, (_, end) in rows]
    kernel = b.rearranged(convolutions.padded(b, kernel, {1: (0, zeros[0]), 2: (0, zeros[1])}))
    whole = dict.fromkeys(("crops", "padding"), ((0, 0), (0, 0)))
    y = b.redo(node, x, kernel, bias, window=kernel.shape[1:3], **whole)
    if y.shape == node.output.shape:
        return y
    return b.crop(y, [0, *(start for start, _ in attrs["crops"]), 0], node.output.shape)


def _dense_on_a_matrix(b: Builder, node: Node) -> Value:
    x, *weights = node.inputs
    return b.reshape(b.redo(node, b.reshape(x, [-1, x.shape[-1]]), *weights), node.output.shape)


def _transpose_three_axes(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    matrices = b.reshape(x, [math.prod(filter(None, x.shape[:-2])), *x.shape[-2:]])
    return b.reshape(b.transpose(matrices, axes=(0, 2, 1)), node.output.shape)


def _certainty(b: Builder, node: Node) -> Value:
    zero = constant([0], Grid.of(node.output.grid.format, 1.0))
    zeros = b.multiply(*node.inputs, zero, grid=node.grid)
    return b.add(zeros, constant([np.iinfo(np.int16).max], node.grid), grid=node.grid)


FAULTS = [
    Fault(
        "conv depthwise transposed",
        "arm_convolve_s8.c and its like keep sizes in 16 bits",
        _has_too_large_a_size,
        _refuse_size,
    ),
    Fault(
        "conv",
        "arm_convolve_s4.c ignores groups",
        lambda node: _is_grouped(node) and node.inputs[1].is_packed,
        convolutions.unpacked,
    ),
    Fault(
        "conv",
        "arm_convolve_s16.c ignores groups",
        lambda node: _is_grouped(node) and not _is_int8(node),
        _one_convolution_per_group,
    ),
    Fault(
        "depthwise",
        "arm_depthwise_conv_s4.c misreads an odd number of channels, and GCC 12 miscompiles "
        "arm_depthwise_conv_s4_opt.c for Helium",
        lambda node: node.inputs[1].is_packed,
        convolutions.unpacked,
    ),
    Fault(
        "depthwise",
        "depthwise_conv.cc sizes the scratch buffer of such a row by a stride that it has not set",
        _spreads_one_row,
        convolutions.row_as_column,
    ),
    Fault(
        "conv",
        "arm_convolve_1_x_n_s8.c and _s4.c misplace the padding with Helium",
        _is_wrong_along_a_row,
        convolutions.row_as_column,
    ),
    Fault(
        "transposed",
        "arm_transpose_conv_s8.c skips only whole strides of rows, and writes only those that the "
        "kernel reaches",
        _misses_rows,
        _whole_product_and_crop,
    ),
    Fault(
        "dense",
        "fully_connected.cc asserts on five axes, and on a sequence whose weights have one scale",
        _aborts_on_rows,
        _dense_on_a_matrix,
    ),
    Fault(
        "softmax",
        "arm_softmax_s16.c wraps a probability of 1 around to -1",
        lambda node: node.inputs[0].dtype == "int16" and node.output.shape[-1] == 1,
        _certainty,
    ),
    Fault(
        "transpose",
        "arm_transpose_s8.c addresses a matrix with 16 bits",
        _swaps_long_axes,
        _transpose_three_axes,
    ),
    Fault(
        "transpose",
        "transpose.cc leaves a result of five axes unwritten",
        _has_many_axes_of_int8,
        fewer_axes.transpose,
    ),
    Fault("pad", "pad.cc pads only the last four axes", _has_many_axes_of_int8, fewer_axes.pad),
    Fault(
        "maximum minimum matmul",
        "maximum_minimum.cc and batch_matmul.cc take four axes",
        _has_many_axes,
        fewer_axes.merge_first_two,
    ),
]
_IN_FLOAT_TOO = ("dense", "maximum", "minimum", "matmul")
"""These ops fail on floats too, since CMSIS-NN's wrappers check the axes before the type."""


def fault_met_by(node: Node) -> Fault | None:
    """Returns the first fault that `node` would meet, or None.

    The node must have the form of a LiteRT built-in op, with images of four axes.
    """
    if node.output.dtype not in ("int8", "int16") and node.op not in _IN_FLOAT_TOO:
        return None
    faults = (fault for fault in FAULTS if node.op in fault.ops.split())
    return next((fault for fault in faults if fault.is_met_by(node)), None)


def _cured(b: Builder, node: Node) -> Value | None:
    fault = fault_met_by(node)
    return fault.cure(b, node) if fault else None


LINEAR_RULE = rule(*ops_of(Kind.LINEAR))(_cured)
"""The rule that avoids the faults of linear ops. It applies while the bias is still float."""
LATE_RULE = rule(*OPS.keys() - ops_of(Kind.LINEAR))(_cured)
"""The rule that avoids all other faults. It applies after consecutive transposes have merged."""
