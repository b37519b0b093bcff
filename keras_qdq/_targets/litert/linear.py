"""The rules that give a linear op its weights and bias in the form that LiteRT takes."""

import dataclasses

import numpy as np

from keras_qdq._formats import Format, Grid, IntType
from keras_qdq._graph import Builder, Kind, Node, Value, constant, ops_of, rule
from keras_qdq._targets.rules import convolutions
from keras_qdq._targets.target import Unsupported

_LINEAR = ops_of(Kind.LINEAR)


def _on_grid(codes: Value, grid: Grid) -> Value:
    return constant(codes.data, grid, **{k: v for k, v in codes.node.attrs.items() if k != "data"})


@rule(*_LINEAR)
def check_formats(b: Builder, node: Node) -> None:
    (x, kernel, *_), target = node.inputs, b.target
    dynamic = node.attrs.get("dynamic")
    if dynamic and dynamic.element != target.dynamic_activations:
        raise Unsupported(
            node,
            f"has dynamic activations in a format that {target.runtime} does not have: it always "
            "rounds them to 8 bits with a zero point. Use the scheme 'dynamic-int8', or export to "
            "ONNX.",
        )
    if kernel.grid and kernel.data is not None:
        lowest = 0 if kernel.grid.is_blank else int(kernel.data.min())
        if objection := target.objection_to_kernel(kernel.grid.element, lowest):
            raise Unsupported(node, f"has {objection}")
    if x.grid and x.dtype != node.output.dtype:
        raise Unsupported(
            node,
            f"reads {x.grid.element.num_bits}-bit activations and writes "
            f"{node.output.grid.element.num_bits}-bit ones. Put a FakeQuant of the output's width "
            "before it.",
        )


@rule("conv", "transposed")
def put_window_first(b: Builder, node: Node) -> Value | None:
    """Moves the window axes of 3-D weights to the front, as the float-only 3-D ops require."""
    x, kernel, *others = node.inputs
    if x.rank != 5 or node.attrs.get("has_window_first"):
        return None
    codes = kernel.node.inputs[0] if kernel.op == "dequantize" else kernel
    axes = (1, 2, 3, 4, 0) if node.op == "conv" else (1, 2, 3, 0, 4)
    kernel = b.floats(b.rearranged(b.transpose(codes, axes=axes)))
    return b.redo(node, x, kernel, *others, has_window_first=True, dynamic=None)


@rule("transposed")
def state_output_shape(b: Builder, node: Node) -> Value | None:
    if len(node.inputs) > 3:
        return None
    (batch, *sizes, _), attrs = b.sizes(node.inputs[0]), node.attrs
    rows = zip(sizes, attrs["strides"], attrs["window"], map(sum, attrs["crops"]), strict=True)
    sizes = [b.add(b.multiply(n, stride), taps - stride - lost) for n, stride, taps, lost in rows]
    return b.redo(node, *node.inputs, b.vector(batch, *sizes, node.output.shape[-1]))


# These shared rules apply at this point in the order.
fill_last_group = convolutions.fill_last_group
dequantize_kernel = convolutions.dequantize_kernel


@rule("dense")
def clamp_behind_groups(b: Builder, node: Node) -> Value | None:
    """Moves the ReLU of a dense layer with groups of weights into a separate op.

    Without XNNPACK, LiteRT before 2.2 would ignore the fused ReLU.
    """
    return convolutions.clamp_apart(b, node) if node.inputs[1].is_grouped else None


@rule(*_LINEAR)
def repeat_single_scale(b: Builder, node: Node) -> Value | None:
    """Repeats a single weight scale for each channel, as packed weights and dynamic inputs need."""
    x, kernel, bias, *others = node.inputs
    if not kernel.grid or kernel.grid.format.per_channel:
        return None
    if not (kernel.is_packed or "dynamic" in node.attrs) or node.op in b.target.one_scale_products:
        return None
    fmt = Format(kernel.grid.element, 3 if node.op == "depthwise" else 0)
    kernel = _on_grid(kernel, Grid.of(fmt, np.full(bias.shape, kernel.grid.scale)))
    return b.redo(node, x, kernel, bias, *others)


@rule(*_LINEAR)
def round_bias(b: Builder, node: Node) -> Value | None:
    """Rounds the bias to integers, and lowers any weight scale that the runtime would refuse.

    At such a scale every sum but 0 saturates an 8-bit output, so a lower one changes nothing.
    """
    x, kernel, bias, *others = node.inputs
    if not node.grid or bias.grid:
        return None
    codes = convolutions.integer_bias(b, node).data
    if not (node.grid.is_wide or node.grid.is_blank or x.grid.is_blank):
        largest = np.float32(b.target.largest_rescaling * node.grid.scale / x.grid.scale)
        scale = np.asarray(np.minimum(kernel.grid.scale, largest))
        kernel = _on_grid(kernel, dataclasses.replace(kernel.grid, scale=scale))
    grid = b.target.bias_grid(x.grid, kernel.grid)
    if x.grid.is_wide and not node.attrs.get("has_narrow_sums"):
        grid = Grid.of(Format(IntType.of_width(64, symmetric=True), grid.format.axis), grid.scale)
    return b.redo(node, x, kernel, constant(codes, grid, role="bias"), *others)
